"""Moves per-step data between a schedule's buffers and the padded arrays of a `ScanProgram`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from recurra.backends.scan_interface import Sweep
from recurra.base.caching import cached_property
from recurra.base.memory import allocate
from recurra.graph import noise
from recurra.graph.nodes import OpNode
from recurra.stack.schedule import RESET, Array, Extent, Pass, Window

_DRAWS = 1 << 15  # at a time, so that the hash's temporaries stay in the cache


class Sequences:
    """The buffers of one run, over the steps of its span."""

    def __init__(self, extent: Extent, buffers: Mapping[str, Array], dtype: np.dtype[Any]) -> None:
        self._extent, self._buffers, self._dtype = extent, buffers, dtype
        self._start, self._stop = extent.span or (0, extent.steps)
        self.size = self._stop - self._start, extent.batch
        self._lengths = extent.lengths
        if extent.span and extent.lengths is not None:
            self._lengths = extent.lengths.clip(*extent.span) - self._start

    def sweep(self, one: Pass) -> Sweep:
        return Sweep(*self.size, self._lengths, one.reverse)

    def read(self, window: Window, width: int) -> Array:
        """`[steps, rows, width]`. Steps past a row's length may hold anything."""
        buffer = self._buffers[window.buffer][..., window.offset : window.offset + width]
        if self._extent.offsets is None and not window.keep:
            return buffer[self._start : self._stop]
        result = self._zeros(window.buffer, (*self.size, width))
        ours, theirs = self._places(window.keep)
        result[ours] = buffer[theirs]
        return result

    def write(self, window: Window, values: Array) -> None:
        """`values` is zero past each row's length."""
        buffer = self._buffers[window.buffer][..., window.offset : window.offset + values.shape[2]]
        padded = self._extent.offsets is None
        is_slice = padded and not window.keep
        ours, theirs = (
            (..., np.s_[self._start : self._stop]) if is_slice else self._places(window.keep)
        )
        if window.add:
            buffer[theirs] += values[ours]
        else:
            buffer[theirs] = values[ours]
        if window.pad and padded and self._lengths is not None and (window.fill or not is_slice):
            own = buffer[self._start : self._stop]
            own[~self._live[: len(own)]] = window.fill

    def resets(self, reverse: bool) -> Array:
        """1 where a state starts again just ahead of a step, in the order in which they run."""
        flags = self._zeros(RESET, (*self.size, 1))
        steps, rows = self._live.nonzero()
        boundaries = steps + self._start + reverse  # a flag lies between its step and the last
        inside = boundaries < self._whole_lengths[rows]
        steps, rows, boundaries = steps[inside], rows[inside], boundaries[inside]
        flags[steps, rows] = self._buffers[RESET][self._index(boundaries, rows)]
        return flags

    def draws(self, node: OpNode, one: Pass) -> Array:
        """The very numbers that the kernels of vector cells draw."""
        whole = self._extent.seed
        seed = list(np.array([[whole & 0xFFFFFFFF], [whole >> 32]], np.uint32))
        steps = np.arange(self._start, self._stop, dtype=np.uint32)[:, None]
        rows, units = (np.arange(n, dtype=np.uint32) for n in (self.size[1], node.width))
        keys = noise.row_key(node.attr, seed, one.layer, one.index, rows, steps)
        result = allocate("the masks of dropout", (*keys.shape, node.width), self._dtype)
        keys, flat = keys.reshape(-1, 1), result.reshape(-1, node.width)
        count = _DRAWS // node.width + 1
        for k in range(0, len(keys), count):
            flat[k : k + count] = noise.random_integer(keys[k : k + count], units).view(np.int32)
        result *= 2.0**-noise.RANDOM_BITS
        return result

    @cached_property
    def _whole_lengths(self) -> Array:
        steps, batch, lengths = self._extent[:3]
        return np.full(batch, steps) if lengths is None else lengths

    @cached_property
    def _live(self) -> Array:
        return np.arange(self._start, self._stop)[:, None] < self._whole_lengths

    def _places(self, keep: int) -> tuple[Any, Any]:
        """The index of the steps that a buffer holds: in a padded array, and in the buffer."""
        steps, rows = self._live.nonzero()
        there = steps + self._start
        if keep:
            there -= np.maximum(self._whole_lengths[rows] - keep, 0)
            steps, rows, there = (each[there >= 0] for each in (steps, rows, there))
        return (steps, rows), self._index(there, rows)

    def _index(self, steps: Array, rows: Array) -> Any:
        offsets = self._extent.offsets
        return (steps, rows) if offsets is None else offsets[steps] + rows

    def _zeros(self, name: str, shape: tuple[int, ...]) -> Array:
        array = allocate(f"a padded copy of {name}", shape, self._dtype)
        array.fill(0)
        return array
