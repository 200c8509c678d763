"""Runs a recomputing schedule (see `stack.recompute`) as many runs of a back end's programs."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from recurra.backends.interface import Buffers, Choice, NumpyProgram, bound_run
from recurra.base import memory
from recurra.base.threads import Threads
from recurra.graph.derive import gradient_port
from recurra.stack.recompute import Shapes, checkpoint_port
from recurra.stack.schedule import (
    TAPE,
    WORKSPACE,
    Array,
    Extent,
    Pass,
    Schedule,
    final_port,
    initial_port,
)


class RecomputingProgram:
    """`compile` makes the program of a single pass, on a back end that takes NumPy arrays.

    Unless the weights' gradients are deferred, the backward run only reads the tape.
    """

    def __init__(self, schedule: Schedule, compile: Callable[[Schedule], NumpyProgram]) -> None:
        assert schedule.recomputation
        self._schedule, self._dtype = schedule, np.dtype(schedule.dtype)
        self._role, self._checkpoints, replays = schedule.recomputation
        self._programs = {one: compile(schedule.running(one)) for one in schedule.passes}
        self._replays = {
            one: compile(schedule.running(replays[one.index]))
            for one in (schedule.passes if self._role == "backward" else ())
        }

    def pack(self, weights: Mapping[str, Array]) -> Any:
        return weights  # each run packs those of one pass at a time

    def tape_size(self, extent: Extent) -> int:
        return sum(map(math.prod, self._checkpoints.shapes(extent).values()))

    def workspace_size(
        self, extent: Extent, threads: Threads | None = None, packed: bool = True
    ) -> int:
        sizes = [math.prod(shape) for shape in self._temporaries(extent).values()]
        programs = *self._programs.values(), *self._replays.values()
        inner = max((program.workspace_size(extent, threads) for program in programs), default=0)
        return inner + sum(size * self._dtype.itemsize + memory.ALIGNMENT for size in sizes)

    def explain(self, extent: Extent, threads: Threads | None = None) -> Choice:
        span = Extent(min(extent.steps, self._checkpoints.interval), extent.batch)
        choices = (program.explain(span, threads) for program in self._programs.values())
        return next(choices, Choice("standard", "it only adds up"))

    def run(
        self,
        extent: Extent,
        buffers: Buffers,
        weights: Any,
        gradients: Mapping[str, Array] | None = None,
        threads: Threads | None = None,
    ) -> None:
        arrays = {name: array for name, array in buffers.items() if array is not None}
        kept, _ = memory.carved(arrays.pop(TAPE), self._checkpoints.shapes(extent))
        sums = {name: kept[gradient_port(name)] for name in self._checkpoints.gradients}
        if self._role == "forward":
            self._forward(extent, arrays, kept, weights, threads)
        elif self._role == "backward":
            for total in sums.values():
                total.fill(0)
            self._backward(extent, arrays | kept, weights, sums or gradients, threads)
        elif gradients:
            for name, total in sums.items():
                np.add(gradients[name], total, out=gradients[name])

    def bind(
        self,
        extent: Extent,
        ports: Sequence[str],
        weights: Any = None,
        threads: Threads | None = None,
    ) -> Callable[..., object]:
        return bound_run(self, extent, ports, weights, threads)

    def _forward(
        self,
        extent: Extent,
        arrays: dict[str, Array],
        kept: dict[str, Array],
        weights: Any,
        threads: Threads | None,
    ) -> None:
        checkpoints = self._checkpoints
        for name in *checkpoints.inputs, *checkpoints.fixed:
            kept[name][...] = arrays[name]
        if extent.lengths is not None and extent.offsets is None:
            padding = np.arange(extent.steps)[:, None] >= extent.lengths
            for name in (*checkpoints.inputs, *checkpoints.layers):
                kept[name][padding] = 0  # a tape holds no uninitialised memory
        arrays |= {name: kept[name] for name in checkpoints.layers}
        declared = self._schedule.passes[0].step.initial
        states = {
            name: self._carried(arrays, extent, name, width, declared[name])
            for name, width in checkpoints.states.items()
        }
        for one, program in self._programs.items():
            packed = program.pack(weights)
            for k, span in self._spans(extent, one):
                for name, state in states.items():
                    kept[checkpoint_port(name)][k, one.index] = state[one.index]
                program.run(span, arrays, packed, None, threads)

    def _backward(
        self,
        extent: Extent,
        arrays: dict[str, Array],
        weights: Any,
        gradients: Mapping[str, Array] | None,
        threads: Threads | None,
    ) -> None:
        arena = memory.Arena(arrays[WORKSPACE]) if WORKSPACE in arrays else None
        allocate = arena.allocate if arena else memory.lease
        for name, shape in self._temporaries(extent).items():
            arrays[name] = allocate(f"the backward run's {name}", shape, self._dtype)
        if arena:
            arrays[WORKSPACE] = arena.rest
        for name, width in self._checkpoints.states.items():
            self._carried(arrays, extent, gradient_port(name), width, 0)
            arrays.pop(final_port(name), None)  # a replay has no results
        for one, program in self._programs.items():
            replay = self._replays[one]
            for_replay, packed = replay.pack(weights), program.pack(weights)
            for k, span in self._spans(extent, one):
                for name in self._checkpoints.states:
                    arrays[initial_port(name)] = arrays[checkpoint_port(name)][k]
                replay.run(span, arrays, for_replay, None, threads)
                program.run(span, arrays, packed, gradients, threads)

    def _carried(
        self,
        arrays: dict[str, Array],
        extent: Extent,
        name: str,
        width: int,
        default: float | Array,
    ) -> Array:
        """Makes one array the initial and the final state, so that each span resumes the last."""
        if (state := arrays.get(final_port(name))) is None:
            shape = self._checkpoints.passes, extent.batch, width
            state = memory.allocate("the state", shape, self._dtype)
        state[...] = arrays.get(initial_port(name), default)
        arrays[initial_port(name)] = arrays[final_port(name)] = state
        return state

    def _temporaries(self, extent: Extent) -> Shapes:
        """The gradients that layers hand down, and the largest tape of a span."""
        shapes = {name: extent.shape(width) for name, width in self._schedule.spares.items()}
        if self._schedule.has_axes:  # a span's tape then grows with the rows that end in it
            pairs = (
                (r, s) for one, r in self._replays.items() for _, s in self._spans(extent, one)
            )
            shapes[TAPE] = (max((replay.tape_size(span) for replay, span in pairs), default=0),)
        elif self._replays:
            steps, lengths = min(self._checkpoints.interval, extent.steps), extent.lengths
            span = Extent(steps, extent.batch, None if lengths is None else lengths.clip(0, steps))
            shapes[TAPE] = (max(replay.tape_size(span) for replay in self._replays.values()),)
        return shapes

    def _spans(self, extent: Extent, one: Pass) -> list[tuple[int, Extent]]:
        """Each span with its number, in the order in which the pass takes them."""
        interval = self._checkpoints.interval
        spans = [
            (k, extent._replace(span=(start, min(start + interval, extent.steps))))
            for k, start in enumerate(range(0, extent.steps if extent.batch else 0, interval))
        ]
        return spans[::-1] if one.descending else spans
