"""The operators that make constants or only move elements. None of them leaves any code."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from recurra.base.checks import Array
from recurra.graph.axes import functions
from recurra.loading.onnx.whole.table import NodeCall, operator
from recurra.loading.onnx.whole.tensor import (
    ELEMENT_WORK,
    FLOAT,
    INTEGER,
    MAX_NODES,
    Tensor,
    check_size,
    integers,
    moved,
)

Integers = Tensor | Sequence[int]
_OPEN_ENDS = 2**31 - 1, 2**63 - 1  # to ONNX Runtime, these mean "all the way" backwards too


@operator("Constant")
def constant(
    *,
    node: NodeCall,
    value: Array | None = None,
    value_float: float | None = None,
    value_floats: list[float] | None = None,
    value_int: int | None = None,
    value_ints: list[int] | None = None,
) -> Tensor:
    forms = (value, None), (value_float, FLOAT), (value_floats, FLOAT)
    forms += (value_int, INTEGER), (value_ints, INTEGER)  # type: ignore[assignment]
    ((given, dtype),) = (form for form in forms if form[0] is not None)
    return node.trace.constant(given, dtype)


@operator("ConstantOfShape")
def constant_of_shape(shape: Tensor, *, value: Array | None = None) -> Tensor:
    fill = np.float32(0) if value is None else value.reshape(())
    return shape.trace.constant(np.broadcast_to(fill, integers(shape, "shape")))


@operator("Range")
def range_(start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    first, last, step = (bound.known("range").item() for bound in (start, limit, delta))
    check_size([count := max(math.ceil((last - first) / step), 0)])
    return start.like(first + step * np.arange(count))


@operator("Shape")
def shape_(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return x.trace.constant(x.shape[start:end], INTEGER)


@operator("Size")
def size(x: Tensor) -> Tensor:
    return x.trace.constant(x.size, INTEGER)


@operator("Identity")
def identity(x: Any) -> tuple[Any]:
    return (x,)


@operator("Dropout")
def dropout(
    x: Tensor, ratio: Any = None, training: Tensor | None = None, *, seed: int = 0
) -> tuple[Tensor, Tensor]:
    if training and training.known("training mode"):
        raise ValueError("it is in training mode")
    return x, x.trace.constant(np.broadcast_to(True, x.shape))


@operator("Reshape")
def reshape(x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    sizes = integers(shape, "shape")
    return x.reshape(*(n if n or allowzero else x.shape[k] for k, n in enumerate(sizes)))


@operator("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@operator("Squeeze")
def squeeze(x: Tensor, axes: Integers | None = None) -> Tensor:
    chosen = tuple(integers(axes or (), "axes"))
    return x.moved(lambda a: a.squeeze(chosen or None))


@operator("Unsqueeze")
def unsqueeze(x: Tensor, axes: Integers) -> Tensor:
    return x.moved(lambda a: np.expand_dims(a, integers(axes, "axes")))


@operator("Transpose")
def transpose(x: Tensor, *, perm: list[int] | None = None) -> Tensor:
    return x.moved(lambda a: a.transpose(perm))


@operator("Expand")
def expand(x: Tensor, shape: Integers) -> Tensor:
    both = np.broadcast_shapes(x.shape, tuple(integers(shape, "shape")))
    return x.moved(lambda a: np.broadcast_to(a, both))


@operator("Tile")
def tile(x: Tensor, repeats: Tensor) -> Tensor:
    check_size([x.size, *(counts := integers(repeats, "repeats"))])
    return x.moved(lambda a: np.tile(a, counts))


@operator("Slice")
def slice_(
    x: Tensor,
    starts: Integers,
    ends: Integers,
    axes: Integers | None = None,
    steps: Integers | None = None,
) -> Tensor:
    firsts, index = integers(starts, "start"), [slice(None)] * x.rank
    along = integers(axes or range(len(firsts)), "axes")
    strides = integers(steps or [1] * len(firsts), "step")
    for axis, start, end, step in zip(along, firsts, integers(ends, "end"), strides, strict=True):
        stop = None if end in _OPEN_ENDS else end
        index[x.axis(axis)] = slice(max(start, -x.shape[axis]), stop, step)
    return x[tuple(index)]


@operator("Concat")
def concat(*parts: Tensor, axis: int) -> Tensor:
    check_size([sum(part.size for part in parts)])
    filled = [part for part in parts if part.size] or parts
    return moved(lambda *arrays: np.concatenate(arrays, axis), *filled)


def stack(parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    check_size([sum(part.size for part in parts)])
    return moved(lambda *arrays: np.stack(arrays, axis), *parts)


def pieces(x: Tensor, sizes: Sequence[int], axis: int) -> tuple[Tensor, ...]:
    if sum(sizes) != x.shape[axis := x.axis(axis)] or min(sizes) < 0:
        raise ValueError(f"{list(sizes)} does not divide axis {axis} of shape {x.shape}")
    if len(sizes) > MAX_NODES:
        raise ValueError(f"it cuts a tensor into more than {MAX_NODES:,} pieces")
    edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return tuple(x[(slice(None),) * axis + (slice(*edge),)] for edge in edges)


def chunks(length: int, size: int) -> list[int]:
    return [min(size, length - start) for start in range(0, length, size)]


@operator("Split")
def split_(
    x: Tensor, split: Integers | None = None, *, node: NodeCall, axis: int = 0, num_outputs: int = 0
) -> tuple[Tensor, ...]:
    count, length = len(node.source.outputs), x.shape[x.axis(axis)]
    even = chunks(length, -(-length // count)) if length else [0] * count
    return pieces(x, integers(split or (), "sizes") or even, axis)


@operator("Pad")
def pad(
    x: Tensor,
    pads: Integers,
    value: Tensor | float | None = None,
    axes: Tensor | None = None,
    *,
    mode: str = "constant",
) -> Tensor:
    sizes, widths = integers(pads, "padding"), [(0, 0)] * x.rank
    along = integers(axes or range(x.rank), "axes")
    for axis, before, after in zip(along, sizes[: len(along)], sizes[len(along) :], strict=True):
        widths[x.axis(axis)] = before, after
    if mode not in ("constant", "reflect", "edge", "wrap"):
        raise ValueError(f"its mode is {mode!r}")
    kept = tuple(slice(max(-before, 0), after if after < 0 else None) for before, after in widths)
    widths = [(max(before, 0), max(after, 0)) for before, after in widths]
    if not np.any(widths):
        return x[kept]
    check_size(n + sum(width) for n, width in zip(x.shape, widths, strict=True))
    if mode != "constant":
        return x[kept].moved(lambda a: np.pad(a, widths, mode))  # type: ignore[call-overload]
    fill = value if isinstance(value, Tensor) else x.like(value or 0)
    fill = fill if fill.size else x.like(0)
    return moved(lambda a, c: np.pad(a, widths, constant_values=c.flat[0])[kept], x, fill).stored()


def _from_the_start(index: Tensor, length: int) -> Tensor:
    index.require_within(-length, length - 1)
    position = index.cast(FLOAT)
    position = position.apply("less", 0).where(position + length, position)
    return position.apply("min", length - 1).apply("max", 0)  # only the guard above may fail


@operator("Gather")
def gather(x: Tensor, index: Tensor, *, axis: int = 0) -> Tensor:
    axis = x.axis(axis)
    check_size(shape := (*x.shape[:axis], *index.shape, *x.shape[axis + 1 :]))
    if index.constant is not None or not x.size:
        return x.moved(lambda a: a.take(index.known("index"), axis))
    x.trace.work += ELEMENT_WORK * math.prod(shape)
    position = _from_the_start(index, x.shape[axis])
    return x.trace.computed(functions.take(x.value, position.value, axis), x.dtype)


@operator("GatherElements")
def gather_elements(x: Tensor, index: Tensor, *, axis: int = 0) -> Tensor:
    axis = x.axis(axis)
    x = x[tuple(slice(None if k == axis else n) for k, n in enumerate(index.shape))]
    if index.constant is not None:
        return x.moved(lambda a: np.take_along_axis(a, index.known("index"), axis))
    position = _from_the_start(index, x.shape[axis])
    return x.trace.computed(functions.take_along(x.value, position.value, axis), x.dtype)


@operator("GatherND")
def gather_nd(x: Tensor, index: Tensor, *, batch_dims: int = 0) -> Tensor:
    where = index.known("index")
    check_size((*index.shape[:-1], *x.shape[batch_dims + index.shape[-1] :]))
    batch = np.indices(where.shape[:-1], sparse=True)[:batch_dims]
    return x[(*batch, *np.moveaxis(where, -1, 0))]


def _replaced(where: tuple[Any, ...], array: Array, updates: Array) -> Array:
    array = array.copy()
    array[where] = updates
    return array


def _scattered(x: Tensor, where: tuple[Any, ...], updates: Tensor, reduction: str) -> Tensor:
    if reduction != "none":
        raise ValueError(f"its reduction is {reduction!r}")
    return moved(functools.partial(_replaced, where), x, updates)


@operator("ScatterND")
def scatter_nd(x: Tensor, index: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    return _scattered(x, tuple(np.moveaxis(index.known("index"), -1, 0)), updates, reduction)


@operator("ScatterElements", "Scatter")
def scatter_elements(
    x: Tensor, index: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    where = list(np.indices(index.shape, sparse=True))
    where[x.axis(axis)] = index.known("index")
    return _scattered(x, tuple(where), updates, reduction)


@operator("ReverseSequence")
def reverse_sequence(
    x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0
) -> Tensor:
    times, ends = np.arange(x.shape[time_axis])[:, None], lengths.known("lengths")
    sources = np.where(times < ends, ends - 1 - times, times).transpose(time_axis, batch_axis)
    index = sources.reshape(*sources.shape, *(1,) * (x.rank - 2))
    return x.moved(lambda a: np.take_along_axis(a, index, time_axis))


@operator("OneHot")
def one_hot(index: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1) -> Tensor:
    check_size(counts := integers(depth, "depth"))
    index = unsqueeze(index.cast(INTEGER), [axis])
    classes = index.like(np.arange(counts[0]).reshape(-1, *(1,) * len(index.shape[axis:][1:])))
    hot = index.apply("equal", classes).apply("max", index.apply("equal", classes - counts[0]))
    return hot.where(values[1], values[0])


@operator("Trilu")
def trilu(x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    (diagonal,) = integers(k or [0], "diagonal")
    kept = (np.triu if upper else np.tril)(np.ones(x.shape[-2:], bool), diagonal)
    return x.trace.constant(kept).where(x, 0)


@operator("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    (n, c, h, w), b = x.shape, blocksize
    if mode == "DCR":
        x = x.reshape(n, b, b, c // b**2, h, w).transpose(0, 3, 4, 1, 5, 2)
    else:
        x = x.reshape(n, c // b**2, b, b, h, w).transpose(0, 1, 4, 2, 5, 3)
    return x.reshape(n, c // b**2, h * b, w * b)


@operator("SequenceEmpty")
def sequence_empty(*, dtype: int = 1) -> list[Tensor]:
    return []


@operator("SequenceConstruct")
def sequence_construct(*items: Tensor) -> list[Tensor]:
    return list(items)


@operator("SequenceInsert")
def sequence_insert(items: list[Tensor], item: Tensor, at: Tensor | None = None) -> list[Tensor]:
    (place,) = integers(at or [len(items)], "position")
    return [*items[:place], item, *items[place:]]


@operator("SequenceAt")
def sequence_at(items: list[Tensor], at: Tensor) -> Tensor:
    return items[integers(at, "position")[0]]


@operator("SequenceLength")
def sequence_length(items: list[Tensor], *, node: NodeCall) -> Tensor:
    return node.trace.constant(len(items), INTEGER)


@operator("SplitToSequence")
def split_to_sequence(
    x: Tensor, split: Tensor | None = None, *, axis: int = 0, keepdims: int = 1
) -> list[Tensor]:
    sizes, length = integers(split or [1], "sizes"), x.shape[x.axis(axis)]
    parts = pieces(x, sizes if split and split.rank else chunks(length, sizes[0]), axis)
    return [part if split or keepdims else squeeze(part, [axis]) for part in parts]


@operator("ConcatFromSequence")
def concat_from_sequence(items: list[Tensor], *, axis: int, new_axis: int = 0) -> Tensor:
    return stack(items, axis) if new_axis else concat(*items, axis=axis)
