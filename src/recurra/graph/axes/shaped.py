"""`Shaped`: a node with the shape that a front end sees, and NumPy's operations on it.

The cell language, traced PyTorch and ONNX all build their graphs with this class. The node's own
shape has no axis of length 1, and may have several axes for one of the front end's: reshaping
`[heads, n]` to `[heads * n]` changes no node. So the heads stay an axis that the planner can see.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from recurra.graph.axes import views
from recurra.graph.axes.index_maps import IndexMap, row_major
from recurra.graph.nodes import OpNode, Shape, constant
from recurra.graph.operations import Op


class Shaped(NamedTuple):
    """Axes count from 0, or back from -1. No axis is empty."""

    node: OpNode
    shape: Shape

    @classmethod
    def full(cls, shape: Shape, number: float) -> Shaped:
        return cls(constant(number, shape), shape)

    @classmethod
    def positions(cls, count: int) -> Shaped:
        """0, 1, ... count - 1."""
        return cls(OpNode(Op.POSITION, count) if count > 1 else constant(0), (count,))

    def axis(self, axis: int) -> int:
        if not -len(self.shape) <= axis < len(self.shape):
            raise ValueError(f"a value of shape {self.shape} has no axis {axis}")
        return axis % len(self.shape)

    @property
    def factors(self) -> list[Shape]:
        """For each axis, the lengths of the node's axes that make it up."""
        own, result = iter(self.node.shape), []
        for length in self.shape:
            group: Shape = ()
            while math.prod(group) < length:
                group += (next(own),)
            result.append(group)
        return result

    def node_axes(self, axes: Iterable[int]) -> list[int]:
        starts = list(itertools.accumulate(map(len, self.factors), initial=0))
        return [k for a in map(self.axis, axes) for k in range(starts[a], starts[a + 1])]

    def strided(self, shape: Shape, strides: Sequence[int], offset: int = 0) -> Shaped:
        """`as_strided` on the elements in row-major order. Every other view is a case of it."""
        spans = [(n - 1) * stride for n, stride in zip(shape, strides, strict=True)]
        low, high = (offset + sum(f(s, 0) for s in spans) for f in (min, max))
        if min(shape, default=1) < 1 or low < 0 or high >= self.node.width:
            raise ValueError(f"a view of shape {shape} is empty, or lies outside {self.shape}")
        node = self.node
        while True:
            axes = [f for n, s in zip(shape, strides, strict=True) for f in _cut(node.shape, n, s)]
            sizes = tuple(n for n, _ in axes)
            steps = tuple(_digits(node.shape, stride) for _, stride in axes)
            index = IndexMap(_digits(node.shape, offset), steps)
            bounds = zip(index.bounds(sizes), node.shape, strict=True)
            if not (over := [k for k, ((a, b), n) in enumerate(bounds) if a < 0 or b >= n]):
                return Shaped(views.view(node, sizes, index), shape)
            k = max(over[-1], 1)  # the view runs over this axis's end, into the one before
            both = node.shape[k - 1] * node.shape[k]
            node = _merged(node, (*node.shape[: k - 1], both, *node.shape[k + 1 :]))

    def reshape(self, shape: Shape) -> Shaped:
        if math.prod(shape) != self.node.width:
            raise ValueError(f"cannot reshape a value of shape {self.shape} to {shape}")
        return self.strided(shape, row_major(shape))

    def as_node(self, shape: Shape) -> OpNode:
        """A node of the same elements with just the axes of `shape`."""
        own = tuple(n for n in shape if n != 1)
        return self.node if own == self.node.shape else _merged(self.reshape(shape).node, own)

    def permute(self, axes: Sequence[int]) -> Shaped:
        axes, strides = [*map(self.axis, axes)], row_major(self.shape)
        if sorted(axes) != [*range(len(self.shape))]:
            raise ValueError(f"{tuple(axes)} is no order of the axes of shape {self.shape}")
        return self.strided(tuple(self.shape[k] for k in axes), [strides[k] for k in axes])

    def broadcast_to(self, shape: Shape) -> Shaped:
        own = (1,) * (len(shape) - len(self.shape)) + self.shape
        if len(own) > len(shape) or any(a not in (1, b) for a, b in zip(own, shape, strict=True)):
            raise ValueError(f"cannot broadcast a value of shape {self.shape} to {shape}")
        strides = [s * (n > 1) for n, s in zip(own, row_major(own), strict=True)]
        return self if shape == self.shape else self.strided(shape, strides)

    def slice(self, axis: int, indices: range) -> Shaped:
        axis, strides = self.axis(axis), list(row_major(self.shape))
        if not indices or not all(0 <= indices[k] < self.shape[axis] for k in (0, -1)):
            raise ValueError(f"{indices} is empty, or outside axis {axis} of shape {self.shape}")
        offset, strides[axis] = indices.start * strides[axis], indices.step * strides[axis]
        return self.strided(with_length(self.shape, axis, len(indices)), strides, offset)

    def reduce(self, op: Op, axes: Iterable[int], keep: bool = False) -> Shaped:
        """`op` is AXIS_SUM or AXIS_MAX. With `keep`, the axes stay, at length 1."""
        axes = {*map(self.axis, axes)}
        lengths = [None if k in axes else n for k, n in enumerate(self.shape)]
        shape = tuple(n or 1 for n in lengths if n or keep)
        return Shaped(views.reduce(op, self.node, self.node_axes(axes)), shape)

    def detach(self) -> Shaped:
        base, index = views.seen_through(self.node)
        if base.op not in (Op.CONSTANT, Op.DETACH):
            base = OpNode(Op.DETACH, base.shape, (base,))
        return Shaped(views.view(base, self.node.shape, index), self.shape)

    def apply(self, name: str, *others: Shaped | float) -> Shaped:
        """The named element-wise operation, with this value as its first operand."""
        return pointwise(Op(name), self, *others)

    def __rtruediv__(self, other: float) -> Shaped:
        return pointwise(Op.DIV, other, self)


def with_length(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])


def _digits(shape: Shape, offset: int) -> tuple[int, ...]:
    """An offset among row-major elements, as a step along each axis."""
    sign, rest, digits = -1 if offset < 0 else 1, abs(offset), []
    for stride in row_major(shape):
        digits.append(sign * (rest // stride))
        rest %= stride
    return tuple(digits)


def _cut(shape: Shape, length: int, stride: int) -> list[tuple[int, int]]:
    """A view's axis as (length, stride) pairs, outermost first, cut where `shape`'s axes meet."""
    for edge in sorted(row_major(shape)[:-1]) if stride else ():
        inner, rest = divmod(edge, abs(stride))
        if not rest and 1 < inner < length and length % inner == 0:
            return [*_cut(shape, length // inner, stride * inner), (inner, stride)]
    return [(length, stride)] if length > 1 else []


def _merged(node: OpNode, shape: Shape) -> OpNode:
    """The same elements with adjacent axes joined, so that the node has `shape`."""
    if node.shape == shape:
        return node
    if node.op is Op.CONSTANT:
        return constant(node.attr, shape)
    steps = tuple(_digits(shape, stride) for stride in row_major(node.shape))
    joining = IndexMap((0,) * len(shape), steps)
    base, index = views.seen_through(node)
    # If the joined axes are evenly spaced in what is viewed, a view will do, and nothing is copied.
    inner = [row_major(node.shape).index(stride) for stride in row_major(shape)]
    if joining.then(direct := index.keeping(inner)) == index:
        return views.view(base, shape, direct)
    return views.place(shape, [(node, joining)])


def _shared_factors(options: Iterable[Shape], length: int) -> Shape:
    """The coarsest cut of an axis that has all of the given cuts, or else the whole axis."""
    edges = sorted({1, length, *(edge for cut in options for edge in row_major(cut))})
    if any(b % a for a, b in itertools.pairwise(edges)):
        return (length,)
    return tuple(b // a for a, b in itertools.pairwise(edges))[::-1]


def aligned(*values: Shaped, apart: int | None = None) -> list[Shaped]:
    """Values of one shape, as nodes of one shape. Their lengths may differ along `apart`."""
    cuts = [value.factors for value in values]
    result = []
    for value in values:
        fine = (
            (n,) if k == apart else _shared_factors((cut[k] for cut in cuts), n)
            for k, n in enumerate(value.shape)
        )
        result.append(Shaped(value.as_node(tuple(itertools.chain(*fine))), value.shape))
    return result


def broadcast_shape(*shapes: Shape) -> Shape:
    columns = itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)
    lengths = [{*column} - {1} or {1} for column in columns]
    if any(len(options) > 1 for options in lengths):
        raise ValueError(f"cannot combine values of shapes {' and '.join(map(str, shapes))}")
    return tuple(n for (n,) in lengths)[::-1]


def pointwise(op: Op, *operands: Shaped | float) -> Shaped:
    """An element-wise operation, with NumPy's broadcasting."""
    values = [a if isinstance(a, Shaped) else Shaped.full((), a) for a in operands]
    shape = broadcast_shape(*(value.shape for value in values))
    nodes = [value.node for value in aligned(*(v.broadcast_to(shape) for v in values))]
    return Shaped(views.pointwise(op, *nodes), shape)


def concat(values: Sequence[Shaped], axis: int) -> Shaped:
    axis = values[0].axis(axis)
    if len({(len(v.shape), with_length(v.shape, axis, 1)) for v in values}) > 1:
        shapes = ", ".join(str(value.shape) for value in values)
        raise ValueError(f"cannot join values of shapes {shapes} along axis {axis}")
    if len(values) == 1:
        return values[0]
    starts = list(itertools.accumulate((value.shape[axis] for value in values), initial=0))
    values, shape = aligned(*values, apart=axis), with_length(values[0].shape, axis, starts[-1])
    factors = values[0].factors
    at = sum(map(len, factors[:axis]))
    whole = tuple(itertools.chain(*factors[:axis], [starts[-1]], *factors[axis + 1 :]))
    parts = []
    for value, start in zip(values, starts, strict=False):
        own = [k for k in range(len(whole)) if k != at or value.shape[axis] > 1]
        to = IndexMap.of_axes(own, len(whole))
        parts.append((value.node, to._replace(origin=with_length(to.origin, at, start))))
    return Shaped(views.place(whole, parts), shape)


def scattered(value: Shaped, shape: Shape, strides: Sequence[int], offset: int = 0) -> Shaped:
    """Zeros of `shape`, plus `value` where `strided` would read it. Overlapping elements add up."""
    seen = Shaped(OpNode(Op.COTANGENT, shape), shape).strided(value.shape, strides, offset).node
    whole, index = views.seen_through(seen)
    if whole.op is Op.COTANGENT:
        return Shaped(views.place(whole.shape, [(value.as_node(seen.shape), index)]), shape)
    return scattered(value, (math.prod(shape),), strides, offset).reshape(shape)  # it crosses axes
