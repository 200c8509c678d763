"""Products, look-ups and the other functions along axes, in terms of the graph's few operations."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence

from recurra.graph.axes import einsum, views
from recurra.graph.axes.einsum import Labels, Subscripts
from recurra.graph.axes.index_maps import IndexMap, row_major
from recurra.graph.axes.shaped import Shaped, aligned, broadcast_shape, with_length
from recurra.graph.nodes import OpNode
from recurra.graph.operations import Op


def contract(a: Shaped, b: Shaped, subscripts: Subscripts) -> Shaped:
    """`einsum` of two values. Back ends find the matrix products."""
    left, right, result = subscripts
    lengths: dict[Hashable, int] = {}
    for value, labels in (a, left), (b, right):
        for label, n in zip(labels, value.shape, strict=True):
            if n != lengths.setdefault(label, n) and 1 not in (n, lengths[label]):
                raise ValueError(f"cannot multiply values of shapes {a.shape} and {b.shape}")
            lengths[label] = max(lengths[label], n)
    order = [*result, *(label for label in lengths if label not in result)]
    shape = tuple(lengths[label] for label in order)

    def spread(value: Shaped, labels: Labels) -> Shaped:
        own = list(zip(labels, value.shape, row_major(value.shape), strict=True))
        return value.strided(
            shape, [sum(s for k, n, s in own if k == at and n > 1) for at in order]
        )

    terms = spread(a, left).apply("mul", spread(b, right))
    return terms.reduce(Op.AXIS_SUM, range(len(result), len(order)))


def matmul(a: Shaped, b: Shaped) -> Shaped:
    return contract(a, b, einsum.of_matmul(a.shape, b.shape))


def positions_along(x: Shaped, axis: int) -> Shaped:
    """Each element's index along an axis, in a shape that broadcasts to `x`'s."""
    axis = x.axis(axis)
    return Shaped.positions(x.shape[axis]).reshape(
        (x.shape[axis], *(1,) * len(x.shape[axis + 1 :]))
    )


def argmax(x: Shaped, axis: int, keep: bool = False) -> Shaped:
    """The first index of the largest element, or of a NaN."""
    x = x.detach()
    is_top = x.apply("equal", x.reduce(Op.AXIS_MAX, [axis], True))
    wins = x.apply("equal", x).apply("where", is_top, 1)
    marks = wins.apply("where", positions_along(x, axis).apply("neg"), -math.inf)
    return marks.reduce(Op.AXIS_MAX, [axis], keep).apply("abs")


def take_along(table: Shaped, index: Shaped, axis: int) -> Shaped:
    """NumPy's `take_along_axis`. A run reports an index that is not one of 0, 1, ... length - 1."""
    axis = table.axis(axis)
    if len(index.shape) != len(table.shape):
        raise ValueError(f"an index of shape {index.shape} does not fit a table of {table.shape}")
    length = table.shape[axis]
    shape = broadcast_shape(with_length(table.shape, axis, 1), index.shape)
    (table,) = aligned(table, apart=axis)  # any copy is made once, and not for every index
    whole = table.broadcast_to(with_length(shape, axis, length))
    if length == 1:  # no node has such an axis: the index picks from a pair, and 1 is out of range
        twice = whole.broadcast_to(with_length(shape, axis, 2))
        return take_along(twice, index.apply("mul", 2), axis)
    whole, index = aligned(whole, index.broadcast_to(shape), apart=axis)
    (at,), rank = whole.node_axes([axis]), len(whole.node.shape)
    node = whole.node
    if views.seen_through(node)[1].axis_of(at) is None or node.op is Op.CONSTANT:
        node = OpNode(Op.COPY, node.shape, (node,))
    base, inner = views.seen_through(node)
    target = inner.axis_of(at)
    assert target is not None
    if base.shape[target] != length:  # the index is checked against the whole axis
        base, inner, target = OpNode(Op.COPY, node.shape, (node,)), IndexMap.identity(rank), at
    own = [None if k == at else k for k in range(rank) if k != at or shape[axis] > 1]
    lookup = views.Lookup(IndexMap.of_axes(own, rank).then(inner), target)
    return Shaped(OpNode(Op.TAKE, index.node.shape, (base, index.node), lookup), shape)


def take(table: Shaped, index: Shaped, axis: int = 0) -> Shaped:
    """NumPy's `take`: the index's axes stand in place of `axis`."""
    axis, ones = table.axis(axis), (1,) * len(index.shape)
    before, after = table.shape[:axis], table.shape[axis + 1 :]
    wide = table.reshape((*before, *ones, *table.shape[axis:]))
    index = index.reshape((*(1,) * axis, *index.shape, 1, *(1,) * len(after)))
    taken = take_along(wide, index, axis + len(ones))
    return taken.reshape((*taken.shape[: axis + len(ones)], *after))


def cotangent(value: Shaped, number: int) -> Shaped:
    """Stands for `value`'s gradient, in the rules of the `surrogate` with the same `number`."""
    return Shaped(OpNode(Op.COTANGENT, value.node.shape, attr=number), value.shape)


def surrogate(value: Shaped, number: int, rules: Sequence[tuple[Shaped, Shaped]]) -> Shaped:
    """`value`, with a custom derivative. A rule is an operand, and the gradient that it gets."""
    pairs = [node for x, gradient in rules for node in (x.node, gradient.as_node(x.node.shape))]
    return Shaped(OpNode(Op.SURROGATE, value.node.shape, (value.node, *pairs), number), value.shape)
