"""Sequences with a beam axis, in any order of axes: cuDNN's sequence-data descriptor."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from recurra.base.checks import (
    MAX_COUNT,
    Array,
    as_array,
    checked_array,
    checked_packed_lengths,
    conjugate,
)
from recurra.base.limits import checked_choice, checked_size, dtype_named
from recurra.base.memory import allocate
from recurra.stack.spec import CHOICES, checked_fill

AXES = ("time", "batch", "beam", "vector")


class Packed(NamedTuple):
    """What `layout="packed"` takes: step 0 of all rows, then step 1 of those that have one, ..."""

    data: Array  # [total, vector]
    lengths: Array  # longest first
    order: Array  # for each of those, its row: `batch index * beam + beam index`


class SeqData:
    """An array of four axes, and what they mean. It does not copy an array, and cannot change.

    axes     "time", "batch" and "beam" in any order, then "vector"
    lengths  `[batch, beam]`, or the same numbers flat; by default all the steps
    fill     what the padding of a net's output gets; None leaves that to its spec
    dtype    what a list is converted to; an array must have it already
    """

    __slots__ = ("_axes", "_data", "_fill", "_lengths")

    def __init__(
        self,
        data: ArrayLike,
        axes: Sequence[str] = AXES,
        *,
        lengths: ArrayLike | None = None,
        fill: float | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self._axes, self._data = _checked_axes(axes), _checked_data(data, dtype)
        if self._data.ndim != len(AXES):
            raise ValueError(f"data has shape {self._data.shape}; expected the axes {self._axes}")
        self._fill = None if fill is None else checked_fill(fill, self.dtype.name)
        steps, batch, beam, _ = self._time_first().shape
        self._lengths = _checked_lengths(lengths, steps, batch, beam)

    @property
    def data(self) -> Array:
        return self._data

    @property
    def axes(self) -> tuple[str, ...]:
        return self._axes

    @property
    def sizes(self) -> dict[str, int]:
        """The size of each axis, by name."""
        return dict(zip(self._axes, self._data.shape, strict=True))

    @property
    def lengths(self) -> Array:
        """`[batch, beam]`, whatever the order of the axes."""
        return self._lengths

    @property
    def fill(self) -> float | None:
        return self._fill

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._data.dtype

    def transposed(self, axes: Sequence[str] = AXES) -> SeqData:
        """A view of the same memory with another order of axes."""
        data = self._data.transpose([*map(self._axes.index, _checked_axes(axes))])
        return unchecked(data, tuple(axes), self._lengths, self._fill)

    def to_packed(self) -> Packed:
        """A copy without the padding. Empty rows come last."""
        order = np.argsort(-self._lengths.ravel(), kind="stable")
        lengths = self._lengths.ravel()[order]
        return Packed(self._time_first()[self._places(lengths, order)], lengths, order)

    @classmethod
    def from_packed(
        cls,
        data: ArrayLike,
        lengths: ArrayLike,
        order: ArrayLike | None = None,
        *,
        beam: int = 1,
        steps: int | None = None,
        axes: Sequence[str] = AXES,
        fill: float | None = None,
    ) -> SeqData:
        """The inverse of `to_packed`: `steps` steps, by default the longest row's, with padding."""
        rows, axes = _checked_data(data, None), _checked_axes(axes)
        if rows.ndim != 2:
            raise ValueError(f"data has shape {rows.shape}; expected (total, vector)")
        lengths, live = checked_packed_lengths(lengths, "data", len(rows))
        count, beam = len(lengths), checked_size("beam", beam, MAX_COUNT)
        if count % beam:
            raise ValueError(f"lengths has {count} rows; expected a multiple of beam, {beam}")
        order = np.arange(count) if order is None else _checked_order(order, count)
        steps = len(live) if steps is None else checked_size("steps", steps, MAX_COUNT, len(live))
        sizes = dict(zip(AXES, (steps, count // beam, beam, rows.shape[1]), strict=True))
        padded = allocate("the padded data", tuple(sizes[axis] for axis in axes), rows.dtype)
        result = cls(padded, axes, lengths=lengths[np.argsort(order)], fill=fill)
        padded.fill(result.fill or 0)
        result._time_first()[result._places(lengths, order)] = rows
        return result

    def to_packed_sequence(self) -> Any:
        """A copy as PyTorch's `PackedSequence`, with rows numbered as in `Packed.order`."""
        import torch

        if not (self._lengths.size and self._lengths.all()):
            raise ValueError("a PackedSequence cannot hold an empty row or none; use to_packed()")
        data, lengths, order = self.to_packed()
        live = conjugate(lengths)
        bits = torch.from_numpy(data.view(f"int{8 * data.itemsize}"))  # it takes no bfloat16 array
        values = bits.view(getattr(torch, data.dtype.name))
        return torch.nn.utils.rnn.PackedSequence(values, *map(torch.from_numpy, (live, order)))

    @classmethod
    def from_packed_sequence(cls, sequence: Any, **options: Any) -> SeqData:
        """A copy of a `PackedSequence`, with the options of `from_packed`."""
        if not hasattr(sequence, "batch_sizes"):
            raise TypeError(f"sequence must be a PackedSequence, got {type(sequence).__name__}")
        live, order = np.asarray(sequence.batch_sizes), sequence.sorted_indices
        lengths = conjugate(live)
        order = None if order is None else order.cpu()
        return cls.from_packed(sequence.data.detach().cpu(), lengths, order, **options)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(SeqData, lengths=self._lengths, fill=self._fill), (self._data, self._axes)

    def __repr__(self) -> str:
        sizes = ", ".join(f"{axis}={size}" for axis, size in self.sizes.items())
        return f"SeqData({sizes}, dtype={self.dtype}, fill={self._fill})"

    def _time_first(self) -> Array:
        return self._data.transpose([*map(self._axes.index, AXES)])

    def _places(self, lengths: Array, order: Array) -> tuple[Array, ...]:
        """The step, the batch index and the beam index of each packed vector."""
        live = conjugate(lengths)
        steps = np.repeat(np.arange(len(live)), live)
        rows = order[np.arange(len(steps)) - (live.cumsum() - live)[steps]]
        return steps, *np.divmod(rows, self._lengths.shape[1] or 1)


def unchecked(data: Array, axes: tuple[str, ...], lengths: Array, fill: float | None) -> SeqData:
    """From parts that have been checked."""
    result = SeqData.__new__(SeqData)
    result._data, result._axes, result._lengths, result._fill = data, axes, lengths, fill
    lengths.flags.writeable = False
    return result


def _checked_axes(axes: Any) -> tuple[str, ...]:
    given = tuple(axes) if isinstance(axes, tuple | list) else ()
    if sorted(given, key=str) != sorted(AXES) or given[-1] != "vector":
        raise ValueError(
            f"axes must be 'time', 'batch' and 'beam' in any order, then 'vector'; got {axes!r}"
        )
    return given


def _checked_data(data: Any, dtype: DTypeLike | None) -> Array:
    if dtype is None:
        dtype = np.float32 if isinstance(data, list | tuple) else as_array("data", data).dtype
    chosen = dtype_named(dtype) if isinstance(dtype, str) else np.dtype(dtype)
    checked_choice("the data's dtype", str(chosen), CHOICES["dtype"])
    return checked_array("data", data, chosen)


def _checked_lengths(lengths: Any, steps: int, batch: int, beam: int) -> Array:
    if lengths is None:
        return np.broadcast_to(np.int64(steps), (batch, beam))
    array = as_array("lengths", lengths)
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"lengths has dtype {array.dtype}; expected integers")
    if array.shape not in ((batch, beam), (batch * beam,)):
        raise ValueError(
            f"lengths has shape {array.shape}; expected {(batch, beam)} or ({batch * beam},)"
        )
    array = array.reshape(batch, beam)
    for row, column in np.argwhere((array < 0) | (array > steps))[:1]:
        raise ValueError(
            f"lengths[{row}, {column}] is {array[row, column]}; "
            f"expected 0 to {steps}, the size of the time axis"
        )
    (array := array.astype(np.int64)).flags.writeable = False
    return array


def _checked_order(order: Any, count: int) -> Array:
    array = as_array("order", order)
    integers = array.ndim == 1 and (array.dtype.kind in "iu" or not array.size)
    if not integers or not np.array_equal(np.sort(array), np.arange(count)):
        raise ValueError(f"order must hold each integer from 0 to {count - 1} once; got {array}")
    return array.astype(np.intp)
