"""The reference back end's time loop, in NumPy."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from recurra.backends.interface import Buffers, Choice, bound_run
from recurra.backends.reference.evaluate import columns, evaluate
from recurra.base.memory import allocate
from recurra.base.threads import Threads
from recurra.graph import noise
from recurra.graph.nodes import OpNode
from recurra.graph.operations import Op
from recurra.stack.schedule import (
    RESET,
    TAPE,
    Array,
    Extent,
    Pass,
    Schedule,
    Window,
    final_port,
    initial_port,
)


class ReferenceProgram:
    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        passes = sorted(schedule.passes, key=lambda one: one.index)
        starts = list(itertools.accumulate((sum(one.step.tape) for one in passes), initial=0))
        self._tape_start = dict(zip(passes, starts, strict=False))
        self._tape_width = starts[-1]

    def pack(self, weights: Mapping[str, Array]) -> Any:
        return weights

    def tape_size(self, extent: Extent) -> int:
        return extent.total * self._tape_width

    def explain(self, extent: Extent, threads: Threads | None = None) -> Choice:
        return Choice("standard", "it has no other")

    def workspace_size(
        self, extent: Extent, threads: Threads | None = None, packed: bool = True
    ) -> int:
        return 0  # NumPy allocates as it goes

    def run(
        self,
        extent: Extent,
        buffers: Buffers,
        weights: Any,
        gradients: Mapping[str, Array] | None = None,
        threads: Threads | None = None,
    ) -> None:
        if not extent.batch:
            return
        arrays = {name: array for name, array in buffers.items() if array is not None}
        for name, width in self._schedule.spares.items():
            if name not in arrays:
                arrays[name] = allocate(name, extent.shape(width), self._schedule.dtype)
        for one in self._schedule.passes:
            sweep = _PassRun(one, extent, arrays, self._schedule.dtype)
            if one.step.tape:
                sweep.use_tape(self._tape_start[one], self._tape_width)
            with np.errstate(all="ignore"):
                sweep.run(weights, gradients or {})

    def bind(
        self,
        extent: Extent,
        ports: Sequence[str],
        weights: Any = None,
        threads: Threads | None = None,
    ) -> Callable[..., object]:
        return bound_run(self, extent, ports, weights, threads)


class _PassRun:
    """One pass over the steps of one call."""

    def __init__(self, one: Pass, extent: Extent, arrays: dict[str, Array], dtype: str) -> None:
        self.one, self.extent, self.arrays, self.dtype = one, extent, arrays, dtype
        self.steps = range(*(extent.span or (0, extent.steps)))
        lengths = extent.lengths
        self.lengths = np.full(extent.batch, extent.steps) if lengths is None else lengths
        self.state = {}
        for leaf, initial, _ in one.step.carries:
            self.state[leaf] = np.full((extent.batch, leaf.width), initial, dtype)
            if (given := arrays.get(initial_port(leaf.attr.name))) is not None:
                self.state[leaf][:] = columns(given[one.index], leaf.attr.offset, leaf.width)

    def use_tape(self, start: int, width: int) -> None:
        """A row of tape for each live row of each step, in time order."""
        counts = [np.count_nonzero(self.lengths > t) for t in self.steps]
        self.tape = self.arrays[TAPE][: sum(counts) * width].reshape(-1, width)
        self.tape_row = list(itertools.accumulate(counts, initial=0))
        self.tape_column = list(itertools.accumulate(self.one.step.tape, initial=start))

    def run(self, weights: Mapping[str, Array], gradients: Mapping[str, Array]) -> None:
        one, step = self.one, self.one.step
        own = {p.name: weights[p.name + one.suffix] for p in step.parameters}
        for t in reversed(self.steps) if one.descending else self.steps:
            rows = np.flatnonzero(self.lengths > t)
            if not one.descending:
                self._cross_boundary(t, rows)
            read = functools.partial(self._read, t, rows)
            values = evaluate(step, own, len(rows), self.dtype, read)
            for slot, value in step.saves:
                self._slot(t, slot)[:] = values[value]
            for (name, row, column), left, right in step.gradients:
                if right is None:
                    columns(gradients[name + one.suffix], row, left.width)[:] += values[left].sum(0)
                else:
                    block = gradients[name + one.suffix][row : row + left.width]
                    columns(block, column, right.width)[:] += values[left].T @ values[right]
            self._write(t, rows, values)
            if one.descending:
                self._cross_boundary(t, rows)
        for leaf, state in self.state.items():
            if (final := self.arrays.get(final_port(leaf.attr.name))) is not None:
                columns(final[one.index], leaf.attr.offset, leaf.width)[:] = state

    def _at(self, buffer: str, t: int) -> Array:
        offsets = self.extent.offsets
        return self.arrays[buffer][t] if offsets is None else self.arrays[buffer][offsets[t] :]

    def _place(self, window: Window, t: int, rows: Array) -> tuple[Array, Any]:
        """Which of `rows` have step `t` in the window's buffer, and the index of those there."""
        steps = np.full(len(rows), t)
        if window.keep:
            steps -= np.maximum(self.lengths[rows] - window.keep, 0)
        held, offsets = steps >= 0, self.extent.offsets
        steps, rows = steps[held], rows[held]
        return held, (steps, rows) if offsets is None else offsets[steps] + rows

    def _slot(self, t: int, slot: int) -> Array:
        k = t - self.steps.start
        return self.tape[slice(*self.tape_row[k : k + 2]), slice(*self.tape_column[slot:][:2])]

    def _cross_boundary(self, t: int, rows: Array) -> None:
        if RESET in self.arrays and (t or not self.one.reverse):
            for leaf, initial, _ in self.one.step.carries:
                self.state[leaf][rows[self._at(RESET, t)[rows, 0]]] = initial

    def _read(self, t: int, rows: Array, node: OpNode) -> Array:
        if node.op is Op.STATE:
            return self.state[node][rows]
        if node.op is Op.SCALAR:
            return np.asarray(self.one.scalars[node.attr])
        if node.op is Op.SAVED:
            return self._slot(t, node.attr)
        if node.op is Op.INPUT:
            window = self.one.windows[node.attr.name]
            source = columns(
                self.arrays[window.buffer], window.offset + node.attr.offset, node.width
            )
            held, where = self._place(window, t, rows)
            value = np.zeros((len(rows), node.width), self.dtype)
            value[held] = source[where]
            return value
        seed = np.array([[self.extent.seed & 0xFFFFFFFF], [self.extent.seed >> 32]], np.uint32)
        row = rows.astype(np.uint32)[:, None]
        key = noise.row_key(node.attr, list(seed), self.one.layer, self.one.index, row, t)
        units = np.arange(node.width, dtype=np.uint32) + node.attr.offset
        return np.asarray(noise.random_integer(key, units) / 2**noise.RANDOM_BITS)

    def _write(self, t: int, rows: Array, values: dict[OpNode, Array]) -> None:
        for (port, offset), value in self.one.step.outputs:
            window = self.one.windows[port]
            target = columns(self.arrays[window.buffer], window.offset + offset, value.width)
            held, where = self._place(window, t, rows)
            target[where] = (
                values[value][held] + target[where] if window.add else values[value][held]
            )
            if window.pad and self.extent.offsets is None and t < len(target):
                target[t, self.lengths <= t] = window.fill
        for leaf, _, new in self.one.step.carries:
            self.state[leaf][rows] = values[new]
