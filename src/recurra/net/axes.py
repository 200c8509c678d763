"""Converts between the caller's layout and the kernels' `[steps, batch, width]`."""

from __future__ import annotations

from typing import Any

import numpy as np

from recurra.base.checks import Array
from recurra.base.limits import require_memory
from recurra.net.seqdata import SeqData, unchecked
from recurra.stack.schedule import Extent

_LEAST_PART = 16  # rows; with fewer, a run of its own costs more than a copy


class Axes:
    """Time-major data, whose axes are the schedule's."""

    __slots__ = ("extent", "leading")
    time = 0  # the caller's axis of steps
    parts = 1  # equal ranges of rows that are better run one by one than copied together

    def __init__(self, leading: tuple[int, ...], extent: Extent) -> None:
        self.leading, self.extent = leading, extent  # the first: x's shape without its last axis

    def part(self, number: int) -> Extent:
        if self.parts == 1 or self.extent.lengths is None:
            return self.extent
        lengths = self.extent.lengths.reshape(self.parts, -1)[number]
        return Extent(self.extent.steps, len(lengths), lengths)

    def kept(self, keep: int) -> tuple[int, ...]:
        """`leading`, for an array that holds only each row's last `keep` steps."""
        return tuple(min(n, keep) if k == self.time else n for k, n in enumerate(self.leading))

    def rows(self) -> tuple[int, ...]:
        """The axes of a state between its passes and its width."""
        return (self.extent.batch,)

    def sequence(self, array: Array) -> Array:
        """A view that starts with the steps. It may have two axes of rows, for `folded`."""
        return array

    def state(self, array: Array) -> Array:
        return array

    def unwrapped(self, name: str, value: Any, keep: int | None) -> Any:
        """The array in a per-step argument."""
        return value

    def wrapped(self, array: Array, keep: int | None, padding: float, own: bool, out: Any) -> Any:
        """A per-step result in the form that x had.

        Its padding holds `padding`. With `own`, x may ask for another.
        """
        return array if out is None else out


class BatchMajorAxes(Axes):
    __slots__ = ()
    time = 1

    def sequence(self, array: Array) -> Array:
        return array.swapaxes(0, 1)


class UnbatchedAxes(Axes):
    __slots__ = ()

    def rows(self) -> tuple[int, ...]:
        return ()

    def sequence(self, array: Array) -> Array:
        return array[:, None]

    state = sequence


class PackedAxes(Axes):
    __slots__ = ()

    def kept(self, keep: int) -> tuple[int, ...]:
        assert self.extent.lengths is not None
        return (int(np.minimum(self.extent.lengths, keep).sum()),)


class SeqDataAxes(Axes):
    """A `SeqData`. Its rows go batch by batch or beam by beam, whichever suits x's strides."""

    __slots__ = ("_by_beam", "_fill", "_names", "_order", "_own_lengths", "parts", "time")

    def __init__(self, x: SeqData) -> None:
        time, batch, beam = map(x.axes.index, ("time", "batch", "beam"))
        by_batch, by_beam = (time, batch, beam, 3), (time, beam, batch, 3)
        free = [folded(x.data.transpose(order)) is not None for order in (by_batch, by_beam)]
        self._names, self._own_lengths, self._fill = x.axes, x.lengths, x.fill
        fewer, more = sorted((x.data.shape[batch], x.data.shape[beam]))
        self._by_beam = not free[0] and (free[1] or x.data.shape[beam] == fewer)
        self.time, self.parts = time, 1 if any(free) or more < _LEAST_PART else fewer
        self._order = by_beam if self._by_beam else by_batch
        steps, rows = x.data.shape[time], x.data.shape[batch] * x.data.shape[beam]
        require_memory("lengths, with their order,", 24 * x.lengths.size)  # they may be broadcast
        lengths = (x.lengths.T if self._by_beam else x.lengths).flatten()
        super().__init__(x.data.shape[:-1], Extent(steps, rows, lengths))

    def sequence(self, array: Array) -> Array:
        return array.transpose(self._order)

    def state(self, array: Array) -> Array:
        if not self._by_beam:
            return array
        return array.reshape(len(array), *self._own_lengths.shape, array.shape[-1]).swapaxes(1, 2)

    def unwrapped(self, name: str, value: Any, keep: int | None) -> Any:
        if not isinstance(value, SeqData):
            return value
        if not np.array_equal(value.lengths, expected := self._lengths(keep)):
            raise ValueError(f"{name} has lengths {value.lengths}; expected {expected}, from x")
        return value.transposed(self._names).data

    def wrapped(self, array: Array, keep: int | None, padding: float, own: bool, out: Any) -> Any:
        fills = out.fill if isinstance(out, SeqData) else None, self._fill if own else None
        fill = next((fill for fill in fills if fill is not None), padding)
        result = unchecked(array, self._names, self._lengths(keep), fill)
        if fill is not padding and fill != padding:
            view = result.transposed().data
            view[np.arange(len(view))[:, None, None] >= result.lengths] = fill
        return out if isinstance(out, SeqData) else result

    def _lengths(self, keep: int | None) -> Array:
        return np.minimum(self._own_lengths, keep) if keep else self._own_lengths


def folded(view: Array) -> Array | None:
    """A view with one axis of rows in place of two, if the strides allow."""
    if view.ndim < 4:
        return view
    first, outer, inner, width = view.shape
    if view.size and min(outer, inner) > 1 and view.strides[1] != inner * view.strides[2]:
        return None
    return view.reshape(first, outer * inner, width)
