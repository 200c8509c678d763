"""Operators that move elements: joining, padding, and reading or writing at indices."""

import math
from collections.abc import Sequence
from typing import Any

from recurra.graph.axes import functions
from recurra.graph.axes.index_maps import row_major
from recurra.graph.axes.shaped import Shaped, broadcast_shape, with_length
from recurra.graph.nodes import Shape
from recurra.torch.scanning.rules.reductions import MOST_UNROLLED, unrolled
from recurra.torch.scanning.rules.table import Context, rule
from recurra.torch.scanning.values import Operand, Value, concat, lifted, where

rule("cat")(lambda values, dim=0: concat([v for v in values if v is not None], dim))
rule("stack")(lambda values, dim=0: concat([v.unsqueeze(dim) for v in values], dim))
rule("tril")(lambda x, diagonal=0: where(x.positions(-1) - x.positions(-2) <= diagonal, x, 0))
rule("triu")(lambda x, diagonal=0: where(x.positions(-1) - x.positions(-2) >= diagonal, x, 0))
rule("trace")(lambda x: where(x.positions(0).eq(x.positions(1)), x, 0).sum())


@rule("arange", context=True)
def _arange(at: Context, *bounds: Operand, **_: Any) -> Value:
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    result = Value(Shaped.positions(at.shape[0])) * step + start
    return Value(result.shaped, is_whole=not at.is_float, counts=(start, step) == (0, 1))


@rule("flip")
def _flip(x: Value, dims: Sequence[int]) -> Value:
    for dim in dims if x.ndim else ():
        x = x.slice(dim, x.shape[dim] - 1, -1, -1)
    return x


@rule("roll")
def _roll(x: Value, shifts: Sequence[int], dims: Sequence[int] = ()) -> Value:
    x = x if dims else x.reshape([x.size])
    for shift, dim in zip(shifts, dims or [0], strict=True):
        if cut := -shift % x.shape[dim]:
            x = concat([x.slice(dim, cut, x.shape[dim]), x.slice(dim, 0, cut)], dim)
    return x


@rule("repeat")
def _repeat(x: Value, repeats: Sequence[int]) -> Value:
    shape = (*[1] * (len(repeats) - x.ndim), *x.shape)
    spaced = x.reshape(n for length in shape for n in (1, length))
    return spaced.expand(n for pair in zip(repeats, shape, strict=True) for n in pair)


@rule("constant_pad_nd", grows=True)
def padded(x: Value, pad: Sequence[int], value: Operand = 0) -> Value:
    for k, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True)):
        dim = x.ndim - 1 - k
        x = x.slice(dim, max(-before, 0), x.shape[dim] + min(after, 0))
        left, right = (
            [lifted(value).expand(with_length(x.shape, dim, n))] if n > 0 else []
            for n in (before, after)
        )
        x = concat([*left, x, *right], dim)
    return x


@rule("index_select")
def _index_select(x: Value, dim: int, index: Value) -> Value:
    return Value(functions.take((x if x.ndim else x.reshape([1])).shaped, index.shaped, dim))


@rule("embedding", context=True)
def _embedding(
    at: Context, table: Value, index: Value, padding: int = -1, scaled: Any = 0, sparse: Any = 0
) -> Value:
    if at.training and (scaled or sparse):
        raise NotImplementedError("with sparse or scaled gradients")
    rows = _index_select(table, 0, index)
    if padding < 0 or not at.training:
        return rows
    return where(index.unsqueeze(-1).eq(padding), rows.detach(), rows)


def _check_comparisons(indices: int, positions: int) -> None:
    if min(indices, positions) > MOST_UNROLLED:  # PyTorch's own would be faster
        raise NotImplementedError(f"with more than {MOST_UNROLLED} indices and positions")


def _cropped(x: Value, shape: Shape, apart: int | None = None) -> Value:
    for axis, length in enumerate(shape):
        x = x if axis == apart else x.slice(axis, 0, length)
    return x


@rule("gather")
def gather(x: Value, dim: int, index: Value, sparse_grad: bool = False) -> Value:
    x, index = (v if v.ndim else v.reshape([1]) for v in (x, index))
    x = _cropped(x, index.shape, x.shaped.axis(dim))
    return Value(functions.take_along(x.shaped, index.shaped, dim))


@rule("scatter", context=True, grows=True)
def _scatter(
    at: Context, x: Value, dim: int, index: Value, source: Operand, reduce: str | None = None
) -> Value:
    """Compares every position with every index. Of equal indices the last wins."""
    dim, source = x.shaped.axis(dim), lifted(source)
    is_partial = with_length(index.shape, dim, 1) != with_length(x.shape, dim, 1)
    if is_partial or reduce not in (None, "add"):
        raise NotImplementedError("on part of a tensor, or with a product")
    at.require((index >= 0) & (index < x.shape[dim]))
    source = _cropped(source, index.shape) if source.ndim else source.expand(index.shape)
    if reduce:
        _check_comparisons(index.shape[dim], x.shape[dim])
        hits = x.unsqueeze(dim).positions(dim + 1).eq(index.unsqueeze(dim + 1))
        return x + where(hits, source.unsqueeze(dim + 1), 0).sum(dim).reshape(x.shape)
    for place, value in zip(unrolled(index, dim), source.slices(dim), strict=True):
        x = where(x.positions(dim).eq(place), value, x)
    return x


rule("scatter_add", True, True)(lambda at, x, dim, i, v: _scatter(at, x, dim, i, v, "add"))


class _Indices:
    """The integer tensors of an advanced index, by the axes that they index."""

    def __init__(self, at: Context, x: Value, given: Sequence[Value | None]) -> None:
        indices = {axis: index for axis, index in enumerate(given) if index is not None}
        if any(index.is_bool for index in indices.values()):
            raise NotImplementedError("with a mask, so that a shape depends on values,")
        self.shape = broadcast_shape(*(index.shape for index in indices.values()))
        self.rest = [axis for axis in range(x.ndim) if axis not in indices]
        # NumPy's rule: the index's axes stand in place of adjacent indexed axes, or else first.
        self.start = min(indices) if max(indices) - min(indices) < len(indices) else 0
        self.aligned: dict[int, int] = {}  # an axis that is just counted through: the index's axis
        self.chosen: dict[int, Value] = {}
        for axis, index in indices.items():
            length, shape = x.shape[axis], (*[1] * (len(self.shape) - index.ndim), *index.shape)
            whole = index.counts and length == index.size > 1 and length in shape
            if whole and shape.index(length) not in self.aligned.values():
                self.aligned[axis] = shape.index(length)
            else:
                self.chosen[axis] = where(index < 0, index + length, index).reshape(shape)
                at.require((index >= -length) & (index < length))

    def order(self) -> list[int]:
        """The result's axes, among the index's followed by the other axes of the tensor."""
        count = len(self.shape)
        rest = [*range(count, count + len(self.rest))]
        return [*rest[: self.start], *range(count), *rest[self.start :]]


@rule("index _unsafe_index", context=True)
def _index(at: Context, x: Value, given: Sequence[Value | None]) -> Value:
    indices, strides = _Indices(at, x, given), row_major(x.shape)
    along = {k: axis for axis, k in indices.aligned.items()}
    axes = [*map(along.get, range(len(indices.shape))), *indices.rest, *indices.chosen]
    table = x.strided(
        [1 if axis is None else x.shape[axis] for axis in axes],
        [0 if axis is None else strides[axis] for axis in axes],
    )
    for index in reversed(indices.chosen.values()):
        index = index.reshape((*index.shape, *[1] * (table.ndim - index.ndim)))
        taken = functions.take_along(table.shaped, index.shaped, -1)
        table = Value(taken).reshape(taken.shape[:-1])
    return table.permute(indices.order())


@rule("index_put _index_put_impl _unsafe_index_put", context=True, grows=True)
def _index_put(
    at: Context, x: Value, given: Sequence[Any], value: Value, add: bool = False, _: bool = False
) -> Value:
    masks = [(axis, index) for axis, index in enumerate(given) if index is not None]
    if len(masks) == 1 and masks[0][1].is_bool:
        ((axis, mask),) = masks
        trailing = x.ndim - axis - mask.ndim
        if math.prod(value.shape[: value.ndim - trailing]) > 1 and value.ndim > trailing:
            raise NotImplementedError("with a mask, so that a shape depends on values,")
        value = value.reshape(value.shape[max(value.ndim - trailing, 0) :])
        return where(mask.reshape((*mask.shape, *[1] * trailing)), x + value if add else value, x)
    indices = _Indices(at, x, given)
    order, count = indices.order(), len(indices.shape)
    shape = (*indices.shape, *(x.shape[axis] for axis in indices.rest))
    value = value.reshape(value.shape[max(value.ndim - len(shape), 0) :])
    value = value.expand(shape[k] for k in order).permute([*map(order.index, range(len(order)))])
    # Everything is spread over one axis for the indices that are not aligned, and those of x.
    free = [k for k in range(count) if k not in indices.aligned.values()]
    own = indices.aligned | {axis: count + k for k, axis in enumerate(indices.rest)}

    def spread(v: Value) -> Value:
        v = v.reshape((*v.shape, *[1] * (len(shape) - v.ndim)))
        v = v.expand(shape[k] if k in free else n for k, n in enumerate(v.shape))
        v = v.permute([*free, *(own[axis] for axis in sorted(own))])
        lengths = iter(v.shape[len(free) :])
        tail = [next(lengths) if axis in own else 1 for axis in range(x.ndim)]
        return v.reshape((math.prod(shape[k] for k in free), *tail))

    hits = lifted(1).truth().expand(spread(lifted(0).reshape([1] * count)).shape)
    for axis, index in indices.chosen.items():
        hits = hits & x.positions(axis).eq(spread(index))
    if add:
        _check_comparisons(hits.shape[0], math.prod(x.shape[axis] for axis in indices.chosen))
        return x + where(hits, spread(value), 0).sum(0)
    for hit, part in zip(unrolled(hits, 0), spread(value).slices(0), strict=True):
        x = where(hit, part, x)
    return x
