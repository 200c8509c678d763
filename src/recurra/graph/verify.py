"""The verifier: checks that each node of a graph keeps to the table, and within its arrays.

Code generators trust their graphs, so traces, derived steps and graphs from files all pass here.
"""

from collections.abc import Container, Iterable, Mapping
from typing import NamedTuple

from recurra.base.limits import MAX_AXES, MAX_ELEMENTS, MAX_PIECES
from recurra.graph.nodes import OpNode, Shape, WeightBlock, squeezed
from recurra.graph.operations import Op

MAX_NODE_AXES = 3 * MAX_AXES  # a node may have several for one of its value's
MAX_TOTAL_ELEMENTS = 1 << 30  # of all the values of a step with axes
MAX_INDEX = 1 << 24  # an index is held as a float, and float32 has no gaps up to here
_ALONG_AXES = Op.VIEW, Op.PLACE, Op.TAKE, Op.AXIS_SUM, Op.AXIS_MAX, Op.DETACH, Op.POSITION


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


def needs_axes(node: OpNode, shapes: Mapping[str, Shape]) -> bool:
    """Whether a valid node of a trace is more than an operation on vectors."""
    if node.op is Op.VECTOR:
        return len(shapes[node.attr.name]) > 1
    if node.op is Op.PRODUCT and shapes[node.attr.blocks[0].name][1] != node.args[0].width:
        return True
    return len(node.shape) > 1 or node.op in (*_ALONG_AXES, Op.FIXED, Op.COPY)


def check_sizes(nodes: Iterable[OpNode]) -> None:
    """The limits of a step with axes. The terms of a product count as a value."""
    total = 0
    for node in nodes:
        total += node.width
        if node.width > MAX_ELEMENTS or len(node.shape) > MAX_NODE_AXES:
            raise ValueError(
                f"a value, or the terms of a product, has shape {node.shape}, and the limit is "
                f"{MAX_ELEMENTS} elements along {MAX_NODE_AXES} axes"
            )
        if total > MAX_TOTAL_ELEMENTS:
            raise ValueError(f"its values have over {MAX_TOTAL_ELEMENTS} elements in all")
        if node.op is Op.PLACE:
            check_pieces(len(node.args))
        looked_up = node.args[0].shape[node.attr.axis] if node.op is Op.TAKE else 0
        if (length := node.width if node.op is Op.POSITION else looked_up) > MAX_INDEX:
            raise ValueError(f"it indexes an axis of {length}, and the limit is {MAX_INDEX}")


def check_pieces(count: int) -> None:
    if count > MAX_PIECES:
        raise ValueError(f"a value is joined from {count} pieces, and the limit is {MAX_PIECES}")


def is_valid(node: OpNode, scope: Scope) -> bool:
    op, width, widths = node.op, node.width, [a.width for a in node.args]
    if width < 1 or (not widths if op.arity is None else len(widths) != op.arity):
        return False
    if op.is_elementwise or op is Op.COPY:
        return all(a.shape == node.shape for a in node.args)
    if op in _ALONG_AXES:
        return not scope.lowered and _is_valid_along_axes(node)
    if op in (Op.SUM, Op.BROADCAST, Op.SLICE, Op.CONCAT) and any(
        len(each.shape) > 1 for each in (node, *node.args)
    ):
        return False
    match op:
        case Op.CONSTANT:
            return isinstance(node.attr, float)
        case Op.VECTOR if not scope.lowered:
            name, offset = node.attr
            return name in scope.shapes and (squeezed(scope.shapes[name]), 0) == (
                node.shape,
                offset,
            )
        case Op.PRODUCT if not scope.lowered:
            return _is_whole_product(node, scope)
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


def _is_valid_along_axes(node: OpNode) -> bool:
    shape, shapes = node.shape, [a.shape for a in node.args]
    match node.op:
        case Op.POSITION:
            return len(shape) == 1
        case Op.VIEW:
            return bool(node.attr.fits(shape, shapes[0]))
        case Op.PLACE:
            pairs = zip(node.attr, shapes, strict=False)
            return len(node.attr) == len(shapes) and all(to.fits(a, shape) for to, a in pairs)
        case Op.AXIS_SUM | Op.AXIS_MAX:
            gone = tuple(k for k in range(len(shapes[0])) if k in node.attr)
            kept = tuple(n for k, n in enumerate(shapes[0]) if k not in gone)
            return bool(gone) and (gone, kept) == (node.attr, shape)
        case Op.TAKE:  # only the index, which a run checks, moves along the axis
            (index, axis), (table, indices) = node.attr, shapes
            fits = indices == shape and index.fits(shape, table) and 0 <= axis < len(table)
            return bool(fits and index.bounds(shape)[axis] == (0, 0))
    return shapes == [shape]


def _is_whole_product(node: OpNode, scope: Scope) -> bool:
    """In a trace, the matrix meets each run of as many elements as it has columns."""
    blocks, bias, transposed = node.attr
    matrix = scope.shapes.get(blocks[0].name, ())
    if len(matrix) != 2 or transposed or len(node.args) != 1 or blocks != ((blocks[0].name, 0, 0),):
        return False
    runs, rest = divmod(node.args[0].width, matrix[1])
    fits = not rest and node.width == runs * matrix[0]
    return fits and (bias is None or (scope.shapes.get(bias.name), bias.offset) == (matrix[:1], 0))


def _is_block(scope: Scope, block: WeightBlock, size: tuple[int, int]) -> bool:
    return _lies_in(scope, block.name, (block.row, block.column), size)


def _lies_in(scope: Scope, name: str, corner: tuple[int, ...], size: tuple[int, ...]) -> bool:
    shape = scope.shapes.get(name, ())
    if len(shape) != len(size):
        return False
    return all(0 <= k <= whole - part for k, part, whole in zip(corner, size, shape, strict=True))
