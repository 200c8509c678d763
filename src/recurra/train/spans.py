"""Training that tapes one span of steps of one pass at a time.

The forward run keeps each layer's input, and the states at which each span begins. The backward
run takes the spans last to first, and runs each one forward again to tape it. That tape is gone
before `backward_weights`, so the weights' gradients are summed on the way and kept for it.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from recurra.backends import dispatch
from recurra.backends.interface import Program
from recurra.graph.derive import gradient_port
from recurra.graph.trace import X, input_port
from recurra.stack import schedule
from recurra.stack.schedule import TAPE, Extent, Pass, Schedule, final_port, initial_port
from recurra.train import memory
from recurra.train.wanted import Wanted
from recurra.train.whole import Arrays


class Spans:
    header_size = 0  # a span's tape is written and read within one call

    def __init__(self, wanted: Wanted, backend: str, algorithm: str, length: int) -> None:
        spec = wanted.spec
        self._wanted, self._spec, self._length = wanted, spec, length
        self._choices, self._dtype = (backend, algorithm), str(spec.compute_dtype)
        forward = schedule.checkpointed(spec)
        training = wanted.training(forward, defer_weights=False)[1]
        self._forward = [self._alone(one) for one in forward.passes]
        self._taping = {
            one.index: self._alone(replace(one, step=replace(one.step, outputs=())))
            for one in training.forward.passes
        }
        self._backward = [self._alone(one) for one in training.backward.passes]
        self._between, self._gradients_between = forward.spares, training.backward.spares
        inputs = {input_port(name): width for name, width in spec.cell.inputs.items()}
        self._inputs = {X: spec.input_size, **inputs}

    def kept_shapes(self, extent: Extent) -> dict[str, tuple[int, ...]]:
        """The arrays that last from the forward run to the backward runs."""
        spec, lengths = self._spec, extent.lengths
        steps = min(self._length, extent.steps)
        total = steps * extent.batch if lengths is None else int(np.minimum(lengths, steps).sum())
        size = max(self._program(taping).tape_size(total) for taping in self._taping.values())
        shapes: dict[str, tuple[int, ...]] = {TAPE: (size,)}
        for name, width in {**self._inputs, **self._between}.items():
            shapes[name] = extent.shape(width)
        rows = len(self._starts(extent)), len(self._forward), extent.batch
        for state, width in zip(spec.cell.states, spec.state_sizes, strict=True):
            shapes[_checkpoint(state.name)] = (*rows, width)
        for name in self._wanted.weights:
            shapes[gradient_port(name)] = spec.parameters[name].shape
        return shapes

    def workspace_size(self, extent: Extent) -> int:
        runs = [*self._forward, *self._taping.values(), *self._backward]
        own = memory.transient_bytes(self._handed_down(extent), self._dtype)
        return own + max(self._program(alone).workspace_size(extent) for alone in runs)

    def forward(self, extent: Extent, buffers: Arrays, kept: Arrays, weights: Arrays) -> None:
        for name in self._inputs:
            kept[name][...] = buffers[name]
        running = buffers | {name: kept[name] for name in self._between}
        for state in self._spec.cell.states:
            final = running[initial_port(state.name)] = buffers[final_port(state.name)]
            final[...] = buffers.get(initial_port(state.name), state.initial)
        for alone in self._forward:
            program, (one,) = self._program(alone), alone.passes
            packed = program.pack(weights)
            for k, span in self._spans(extent, one):
                for state in self._spec.cell.states:
                    now = running[final_port(state.name)][one.index]
                    kept[_checkpoint(state.name)][k, one.index] = now
                program.run(span, running, packed)

    def backward_data(self, extent: Extent, buffers: Arrays, kept: Arrays, weights: Arrays) -> None:
        spec, buffers = self._spec, buffers | kept
        gradients = {name: kept[gradient_port(name)] for name in self._wanted.weights}
        for gradient in gradients.values():
            gradient.fill(0)
        buffers = memory.with_transient(buffers, self._handed_down(extent), self._dtype)
        for state in spec.cell.states:
            name, shape = gradient_port(state.name), kept[_checkpoint(state.name)].shape[1:]
            carried = buffers.setdefault(final_port(name), np.empty(shape, self._dtype))
            carried[...] = buffers.get(initial_port(name), 0)
            buffers[initial_port(name)] = carried
        for alone in self._backward:
            backward, (one,) = self._program(alone), alone.passes
            taping = self._program(self._taping[one.index])
            for_taping, for_backward = taping.pack(weights), backward.pack(weights)
            for k, span in self._spans(extent, one):
                for state in spec.cell.states:
                    buffers[initial_port(state.name)] = kept[_checkpoint(state.name)][k]
                taping.run(span, buffers, for_taping)
                backward.run(span, buffers, for_backward, gradients)

    def backward_weights(
        self, extent: Extent, kept: Arrays, weights: Arrays, gradients: Arrays
    ) -> None:
        for name, gradient in gradients.items():
            gradient += kept[gradient_port(name)]

    def _handed_down(self, extent: Extent) -> memory.Shapes:
        return {name: extent.shape(width) for name, width in self._gradients_between.items()}

    def _alone(self, one: Pass) -> Schedule:
        return Schedule(self._dtype, (one,))

    def _program(self, alone: Schedule) -> Program:
        return dispatch.program(alone, *self._choices)

    def _starts(self, extent: Extent) -> range:
        return range(0, extent.steps if extent.batch else 0, self._length)

    def _spans(self, extent: Extent, one: Pass) -> list[tuple[int, Extent]]:
        """Each span with its number, in the order in which the pass takes them."""
        spans = [
            (k, extent._replace(span=(start, min(start + self._length, extent.steps))))
            for k, start in enumerate(self._starts(extent))
        ]
        return spans[::-1] if one.descending else spans


def _checkpoint(state: str) -> str:
    return f"checkpoint:{state}"
