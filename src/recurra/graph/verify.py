"""The verifier: checks that each node of a graph keeps to the table, and within its arrays.

Code generators trust their graphs, so traces, derived steps and graphs from files all pass here.
"""

from collections.abc import Container, Iterable, Mapping
from typing import NamedTuple

from recurra.graph.nodes import OpNode, WeightBlock
from recurra.graph.operations import Op


class Scope(NamedTuple):
    """What a graph may read."""

    shapes: Mapping[str, tuple[int, ...]]  # of the parameters
    leaves: Container[OpNode]  # inputs, states, noise, scalars and slots of the tape
    lowered: bool = False  # it may read parts of parameters, and has no slice or concat


def verify(nodes: Iterable[OpNode], scope: Scope) -> None:
    for node in nodes:
        if not is_valid(node, scope):
            widths = [a.width for a in node.args]
            raise ValueError(f"{node!r} is no valid operation here, on operands of widths {widths}")


def is_valid(node: OpNode, scope: Scope) -> bool:
    op, width, widths = node.op, node.width, [a.width for a in node.args]
    if width < 1 or (not widths if op.arity is None else len(widths) != op.arity):
        return False
    if op.is_elementwise or op is Op.COPY:
        return set(widths) == {width}
    match op:
        case Op.CONSTANT:
            return isinstance(node.attr, float)
        case Op.VECTOR:
            return _lies_in(scope, node.attr.name, (node.attr.offset,), (width,))
        case Op.PRODUCT:
            blocks, bias, transposed = node.attr
            sizes = [(depth, width) if transposed else (width, depth) for depth in widths]
            return (
                len(blocks) == len(sizes)
                and all(_is_block(scope, *pair) for pair in zip(blocks, sizes, strict=True))
                and (bias is None or _lies_in(scope, bias.name, (bias.offset,), (width,)))
            )
        case Op.SUM:
            return width == 1
        case Op.BROADCAST:
            return widths == [1]
        case Op.SLICE:
            return not scope.lowered and bool(0 <= node.attr <= widths[0] - width)
        case Op.CONCAT:
            return not scope.lowered and width == sum(widths)
    return node in scope.leaves


def _is_block(scope: Scope, block: WeightBlock, size: tuple[int, int]) -> bool:
    return _lies_in(scope, block.name, (block.row, block.column), size)


def _lies_in(scope: Scope, name: str, corner: tuple[int, ...], size: tuple[int, ...]) -> bool:
    shape = scope.shapes.get(name, ())
    if len(shape) != len(size) or (shape != size and not scope.lowered):
        return False
    return all(0 <= k <= whole - part for k, part, whole in zip(corner, size, shape, strict=True))
