"""Rewrites a trace's operations on vectors as operations along axes, for a cell that has both."""

from collections.abc import Callable, Mapping, Sequence

from recurra.base.limits import MAX_NODES
from recurra.graph.axes import functions, views
from recurra.graph.axes.einsum import Subscripts
from recurra.graph.axes.recurrence import leaf
from recurra.graph.axes.shaped import Shaped, concat
from recurra.graph.nodes import OpNode, Shape, ordered
from recurra.graph.operations import Kind, Op
from recurra.graph.verify import check_pieces

_MOST_USES = 16 * MAX_NODES  # operands of all the rewritten operations, added up


def weight_port(name: str) -> str:
    return f"weight:{name}"


def joined(parts: Sequence[Shaped], axis: int) -> Shaped:
    """`concat`, within the limit. Joins of joins are flattened, so pieces can double at each."""
    check_pieces(sum(_pieces(part.node) for part in parts))
    return concat(parts, axis)


def along_axes(
    roots: Sequence[OpNode], shapes: Mapping[str, Shape], read: Callable[[OpNode], OpNode]
) -> list[OpNode]:
    """The counterparts of `roots`, in the simplest forms, which the back ends rely on.

    `shapes` are the parameters'. `read` gives what stands for an input, a state, noise or a scalar.
    """
    new: dict[OpNode, OpNode] = {}
    uses = 0
    for node in ordered(roots):
        if node.op is Op.VECTOR:
            new[node] = _weight(node.attr.name, shapes).node
        elif node.op.kind is Kind.LEAF:
            new[node] = node if node.op in (Op.CONSTANT, Op.POSITION) else read(node)
        else:
            new[node] = _rewritten(node, [new[a] for a in node.args], shapes)
        if (uses := uses + len(new[node].args)) > _MOST_USES:
            raise ValueError(f"its operations have over {_MOST_USES} operands in all")
    return [new[root] for root in roots]


def _rewritten(node: OpNode, args: list[OpNode], shapes: Mapping[str, Shape]) -> OpNode:
    first = Shaped(args[0], args[0].shape)
    match node.op:
        case Op.PRODUCT:
            matrix = _weight(node.attr.blocks[0].name, shapes)
            runs = first.reshape((first.node.width // matrix.shape[1], matrix.shape[1]))
            # With one axis to sum over, the product and its derivatives are plain matrix products.
            runs = Shaped(runs.as_node((*runs.factors[0], matrix.shape[1])), runs.shape)
            product = functions.contract(runs, matrix, Subscripts("ik", "jk", "ij"))
            if node.attr.bias:
                product = product.apply("add", _weight(node.attr.bias.name, shapes))
            return product.as_node(node.shape)
        case Op.SLICE:
            return first.strided((node.width,), [1], node.attr).node
        case Op.CONCAT:
            return joined([Shaped(a, (a.width,)) for a in args], 0).node
        case Op.BROADCAST:
            return views.spread(args[0], node.shape, ())
        case Op.SUM:
            return views.reduce(Op.AXIS_SUM, args[0], range(len(first.shape)))
        case Op.DETACH:
            return first.detach().node
        case Op.PLACE:
            check_pieces(sum(map(_pieces, args)))
        case Op.TAKE if args[0].op in (Op.VIEW, Op.CONSTANT):  # a table lies in memory
            args[0] = OpNode(Op.COPY, first.shape, (args[0],))
    return views.rebuilt(node, args)


def _weight(name: str, shapes: Mapping[str, Shape]) -> Shaped:
    return Shaped(leaf(Op.VECTOR, weight_port(name), shapes[name]), shapes[name])


def _pieces(node: OpNode) -> int:
    return len(node.args) if node.op is Op.PLACE else 1
