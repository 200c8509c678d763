"""Recomputation (gradient checkpointing through time), as a transform of training schedules.

Time is cut into spans of a fixed number of steps. The forward run keeps only each layer's input,
and the state at the start of each span. The backward run takes the spans from last to first, and
replays each one to tape it just before going back through it.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Literal, NamedTuple

from recurra.graph.derive import gradient_port
from recurra.graph.step import Y
from recurra.graph.trace import X

if TYPE_CHECKING:
    from recurra.stack.schedule import Extent, Pass, Schedule, Training

Shapes = dict[str, tuple[int, ...]]


def layer_port(layer: int) -> str:
    return f"layer:{layer}"


def checkpoint_port(state: str) -> str:
    return f"checkpoint:{state}"


class Checkpoints(NamedTuple):
    """What the tape of a recomputing run holds."""

    interval: int  # steps in a span
    passes: int
    inputs: Mapping[str, int]  # widths of the caller's buffers, which are copied into it
    layers: Mapping[str, int]  # widths of the outputs of all layers but the last
    states: Mapping[str, int]  # widths
    gradients: Shapes  # of the weights, if deferred: a span's tape is gone by the time of their run
    fixed: Mapping[str, int]  # as `inputs`, with no axis of steps

    def shapes(self, extent: Extent) -> Shapes:
        """The arrays in the tape, in order and with no gaps. Sizes may be symbolic."""
        spans = (extent.steps + (self.interval - 1)) // self.interval
        rows = spans, self.passes, extent.batch
        return {
            **{name: extent.shape(w) for name, w in (*self.inputs.items(), *self.layers.items())},
            **{name: (1, extent.batch, width) for name, width in self.fixed.items()},
            **{checkpoint_port(name): (*rows, width) for name, width in self.states.items()},
            **{gradient_port(name): shape for name, shape in self.gradients.items()},
        }


class Recomputation(NamedTuple):
    """Marks a schedule whose passes run one at a time, span by span."""

    role: Literal["forward", "backward", "weights"]
    checkpoints: Checkpoints
    replays: Mapping[int, Pass]  # for each backward pass, by its index, the pass that tapes a span


def recomputing(forward: Schedule, taped: Training, interval: int, defer_weights: bool) -> Training:
    """Schedules that give what `taped` gives, which is the training of `forward` with a whole tape.

    `taped` must not defer the weights' gradients itself.
    """
    last = forward.passes[-1]
    width = last.windows[X].offset + last.step.input_size
    layers = dict.fromkeys(map(layer_port, range(last.layer)), width)
    inputs = {X: forward.passes[0].step.input_size, **forward.inputs}
    gradients = {
        parameter.name + one.suffix: parameter.shape
        for one in (taped.backward.passes if defer_weights else ())
        for parameter in one.step.parameters
        if parameter.name in one.step.trained
    }
    states, passes = last.state_widths(), len(forward.passes)
    checkpoints = Checkpoints(interval, passes, inputs, layers, states, gradients, forward.fixed)
    replays = {
        one.index: replace(_kept(one, last.layer), step=replace(one.step, outputs=()))
        for one in taped.forward.passes
    }
    kept = tuple(_kept(one, last.layer) for one in forward.passes)
    mark = Recomputation("forward", checkpoints, replays)
    backward = replace(taped.backward, recomputation=mark._replace(role="backward"))
    weights = replace(backward, passes=(), spares={}, recomputation=mark._replace(role="weights"))
    return taped._replace(
        forward=replace(forward, passes=kept, spares={}, recomputation=mark),
        backward=backward,
        weights=weights if defer_weights else None,
    )


def _kept(one: Pass, last: int) -> Pass:
    """The pass with its layer's input and output in buffers that no other layer writes over."""
    windows = dict(one.windows)
    if one.layer > 0:
        windows[X] = windows[X]._replace(buffer=layer_port(one.layer - 1))
    if one.layer < last:
        windows[Y] = windows[Y]._replace(buffer=layer_port(one.layer))
    return replace(one, windows=windows)
