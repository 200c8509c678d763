"""The `Program` of a schedule whose steps have axes.

A backward run is given only the tape. So that holds, for each pass in turn: the inputs and initial
states that it read, its `ScanProgram`'s own tape, and the weights' gradients if they are deferred.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from recurra.backends.axes.sequences import Sequences
from recurra.backends.interface import Buffers, CannotRun, Choice, bound_run
from recurra.backends.scan_interface import ScanProgram
from recurra.base.caching import cached_property
from recurra.base.memory import allocate, carved
from recurra.base.threads import Threads
from recurra.graph.axes_rewrite import weight_port
from recurra.graph.axes_step import AxesStep, noise_port, state_port
from recurra.graph.derive import gradient_port
from recurra.graph.nodes import Shape
from recurra.graph.operations import Op
from recurra.graph.trace import X
from recurra.stack.schedule import (
    RESET,
    TAPE,
    Array,
    Extent,
    Pass,
    Schedule,
    final_port,
    initial_port,
)

Arrays = dict[str, Array]


class Packed(NamedTuple):
    """Weights that do not change, and what has been worked out from them so far."""

    weights: Mapping[str, Array]
    # By the pass's index and the variant of its program: the VECTOR leaves, and their preparation.
    prepared: dict[tuple[int, bool, bool], tuple[Arrays, Any]]


class AxesProgram:
    """`compile` is `scan_program`, with the back end given. Each pass compiles at its first run."""

    def __init__(self, schedule: Schedule, compile: Callable[..., ScanProgram]) -> None:
        self._schedule, self._dtype = schedule, np.dtype(schedule.dtype)
        self._passes = [_AxesPass(one, self._dtype, compile) for one in schedule.passes]
        taped = (one for one in self._passes if one.step.wanted is not None)
        self._taped = sorted(taped, key=lambda one: one.index)

    def pack(self, weights: Mapping[str, Array]) -> Packed:
        return Packed(weights, {})

    def tape_size(self, extent: Extent) -> int:
        sequences = Sequences(extent, {}, self._dtype)
        return sum(one.tape_size(sequences) for one in self._taped)

    def workspace_size(
        self, extent: Extent, threads: Threads | None = None, packed: bool = True
    ) -> int:
        raise CannotRun("a workspace is not implemented for a cell with axes")

    def explain(self, extent: Extent, threads: Threads | None = None) -> Choice:
        return Choice("standard", "a cell with axes has no other")

    def run(
        self,
        extent: Extent,
        buffers: Buffers,
        weights: Any,
        gradients: Mapping[str, Array] | None = None,
        threads: Threads | None = None,
    ) -> None:
        arrays = {name: array for name, array in buffers.items() if array is not None}
        for name, width in self._schedule.spares.items():
            if name not in arrays:
                arrays[name] = allocate("a layer's output", extent.shape(width), self._dtype)
        call = _Call(arrays, Sequences(extent, arrays, self._dtype), weights, threads)
        tapes, start = {}, 0
        for one in self._taped:
            stop = start + one.tape_size(call.sequences)
            tapes[one], start = arrays[TAPE][start:stop], stop
        finals = []
        for one in self._passes:
            if one.step.role == "forward":
                finals.append((one.index, one.forward(call, tapes.get(one))))
            elif one.step.role == "backward":
                finals.append((one.index, one.backward(call, tapes[one], gradients or {})))
            else:
                one.add_gradients(one.deferred(tapes[one]), gradients or {})
        for index, states in finals:  # last, so that a look-up that fails changes no state
            for port, state in states.items():
                if port in arrays:
                    arrays[port][index] = state

    def bind(
        self,
        extent: Extent,
        ports: Sequence[str],
        weights: Any = None,
        threads: Threads | None = None,
    ) -> Callable[..., object]:
        return bound_run(self, extent, ports, weights, threads)


class _Call(NamedTuple):
    buffers: Arrays
    sequences: Sequences
    weights: Packed | Mapping[str, Array]
    threads: Threads | None


class _AxesPass:
    def __init__(
        self, one: Pass, dtype: np.dtype[Any], compile: Callable[..., ScanProgram]
    ) -> None:
        assert isinstance(one.step, AxesStep)
        self.step, self.index = one.step, one.index
        self._pass, self._dtype, self._compile = one, dtype, compile
        self._programs: dict[tuple[bool, bool], ScanProgram] = {}
        self._states, self._initial = one.state_widths(), one.step.initial
        self._inputs = one.step.inputs

    def forward(self, call: _Call, tape: Array | None) -> Arrays:
        """Writes the outputs, and returns the final states by their ports."""
        sequences, windows, data = call.sequences, self._pass.windows, {}
        for port, node in self._inputs.items():
            is_fixed = node.op is Op.FIXED
            data[port] = (
                call.buffers[port][0] if is_fixed else sequences.read(windows[port], node.width)
            )
        for name, width in self._states.items():
            if (given := call.buffers.get(initial_port(name))) is not None:
                data[state_port(name)] = given[self.index]
            else:
                declared = np.asarray(self._initial[name], self._dtype)
                data[state_port(name)] = np.broadcast_to(declared, (sequences.size[1], width))
        variant = RESET in call.buffers, sequences.size[0] == 1 and tape is None
        program = self._program(*variant)
        shared, prepared = self._prepared(call.weights, variant, keeps=tape is None)
        own = None
        if tape is not None:
            tape.fill(0)  # a tape holds no uninitialised memory
            kept, own = self._carved(tape, sequences, program)
            for name, place in kept.items():
                place[...] = data[name]
        sweep, arrays = sequences.sweep(self._pass), shared | data | self._made(call)
        results, _ = program.forward(sweep, arrays, call.threads, prepared, own)
        for (port, _), _ in self.step.outputs:
            sequences.write(windows[port], results[port])
        return {final_port(name): results[state_port(name)] for name in self._states}

    def backward(self, call: _Call, tape: Array, gradients: Mapping[str, Array]) -> Arrays:
        """Hands on the gradients, and returns those of the initial states by their ports."""
        sequences, windows = call.sequences, self._pass.windows
        given = {
            port: sequences.read(windows[gradient_port(port)], value.width)
            for (port, _), value in self.step.results
        }
        for name in self._states:
            if (state := call.buffers.get(initial_port(gradient_port(name)))) is not None:
                given[state_port(name)] = state[self.index]
        program = self._program(RESET in call.buffers, False)
        kept, own = self._carved(tape, sequences, program)
        arrays = self._shared(call.weights) | kept | self._made(call)
        found = program.backward(sequences.sweep(self._pass), arrays, own, given, call.threads)
        for port, node in self._inputs.items():
            if port in self.step.delivered and node.op is Op.FIXED:
                call.buffers[gradient_port(port)][0] += found[port]
            elif port in self.step.delivered:
                sequences.write(windows[gradient_port(port)], found[port])
        if X not in self._inputs and (window := windows[gradient_port(X)]).buffer in call.buffers:
            zeros = np.broadcast_to(self._dtype.type(0), (*sequences.size, self.step.input_size))
            sequences.write(window, zeros)
        if self.step.defers:
            for name, place in self.deferred(tape).items():
                place[...] = found[name]
        else:
            self.add_gradients(found, gradients)
        return {final_port(gradient_port(name)): found[state_port(name)] for name in self._states}

    def add_gradients(self, found: Arrays, gradients: Mapping[str, Array]) -> None:
        for name, shape, _ in self.step.parameters:
            total = gradients.get(name + self._pass.suffix)
            if total is not None and weight_port(name) in self.step.delivered:
                total += found[weight_port(name)].reshape(shape)

    def deferred(self, tape: Array) -> Arrays:
        """The weights' gradients, at the start of the pass's tape."""
        return carved(tape, self._deferred_shapes)[0]

    def tape_size(self, sequences: Sequences) -> int:
        """Enough with resets or without."""
        sweep = sequences.sweep(self._pass)
        shapes = *self._deferred_shapes.values(), *self._kept_shapes(*sequences.size).values()
        options = (self._program(resets, False).tape_shapes(sweep) for resets in (False, True))
        return max(sum(map(math.prod, (*shapes, *own))) for own in options)

    def _carved(
        self, tape: Array, sequences: Sequences, program: ScanProgram
    ) -> tuple[Arrays, list[Array]]:
        """The copies of what the pass read, and the program's own tape."""
        kept, rest = carved(
            carved(tape, self._deferred_shapes)[1], self._kept_shapes(*sequences.size)
        )
        shapes = program.tape_shapes(sequences.sweep(self._pass))
        own, _ = carved(rest, {str(k): shape for k, shape in enumerate(shapes)})
        return kept, list(own.values())

    def _kept_shapes(self, steps: int, rows: int) -> dict[str, Shape]:
        shapes: dict[str, Shape] = {state_port(n): (rows, w) for n, w in self._states.items()}
        for port, node in self._inputs.items():
            shapes[port] = (rows, node.width) if node.op is Op.FIXED else (steps, rows, node.width)
        return shapes

    @cached_property
    def _deferred_shapes(self) -> dict[str, Shape]:
        leaves, wanted = self.step.recurrence.leaves, self.step.wanted or ()
        names = (name for name in leaves if self.step.defers and name in wanted)
        return {name: (leaves[name].width,) for name in names if leaves[name].op is Op.VECTOR}

    def _program(self, resets: bool, one_step: bool) -> ScanProgram:
        if (program := self._programs.get((resets, one_step))) is None:
            recurrence = self.step.resetting if resets else self.step.recurrence
            program = self._compile(
                recurrence, self._dtype.name, self.step.wanted, one_step=one_step
            )
            self._programs[resets, one_step] = program
        return program

    def _prepared(
        self, weights: Packed | Mapping[str, Array], variant: tuple[bool, bool], keeps: bool
    ) -> tuple[Arrays, Any]:
        if not keeps or not isinstance(weights, Packed):
            return self._shared(weights), None
        if (key := (self.index, *variant)) not in weights.prepared:
            shared = self._shared(weights)
            weights.prepared[key] = shared, self._program(*variant).prepare(shared)
        return weights.prepared[key]

    def _shared(self, weights: Packed | Mapping[str, Array]) -> Arrays:
        """The VECTOR leaves."""
        named = weights.weights if isinstance(weights, Packed) else weights
        suffix = self._pass.suffix
        own = {
            weight_port(p.name): named[p.name + suffix].reshape(-1) for p in self.step.parameters
        }
        return own | self._constants

    @cached_property
    def _constants(self) -> Arrays:
        constants = self.step.constants(self._pass.scalars)
        return {name: array.astype(self._dtype) for name, array in constants.items()}

    def _made(self, call: _Call) -> Arrays:
        """The leaves that are made anew for the backward run, and not kept."""
        made = {noise_port(n.attr): call.sequences.draws(n, self._pass) for n in self.step.noises}
        if RESET in call.buffers:
            made[RESET] = call.sequences.resets(self._pass.reverse)
        return made
