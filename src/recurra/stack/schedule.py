"""A layer stack as data: passes over time, and the named buffers that join them.

Back ends run schedules and know nothing of layers, directions or derivatives. The buffers are

    x, y, input:<name>, between:<k>   [steps, batch, width], or [total, width] when packed
    input:<name>, if it is fixed      [1, batch, width]
    history:<state>                   likewise, with each pass's states side by side
    initial:<state>, final:<state>    [passes, batch, width]; absent: declared values, not wanted
    reset                             [steps, batch, 1] booleans, or [total, 1]; may be absent
    tape                              flat, in the back end's own layout
    workspace                         flat bytes, in place of all that a run allocates; optional

Values with axes lie in row-major order along the last axis, and several outputs side by side in y.
A backward schedule has `d:<buffer>` for each of the first three kinds, and the states `d:<state>`.
It starts from `initial:d:h`, the gradient of the forward run's final state.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from recurra.base.checks import Array as Array
from recurra.graph.axes_rewrite import weight_port
from recurra.graph.axes_step import RESET as RESET
from recurra.graph.axes_step import AxesStep, lower_axes, output_port
from recurra.graph.derive import gradient_port
from recurra.graph.step import Step, Y, history_port, lower
from recurra.graph.tape import Taped, taped
from recurra.graph.trace import X, input_port
from recurra.stack.recompute import Recomputation, recomputing
from recurra.stack.spec import (
    Spec,
    fixed_inputs,
    has_axes,
    noise_scalars,
    noisy_trace,
    output_sizes,
    pass_width,
    suffix,
)

TAPE, WORKSPACE = "tape", "workspace"


def initial_port(state: str) -> str:
    return f"initial:{state}"


def final_port(state: str) -> str:
    return f"final:{state}"


def is_batched(name: str) -> bool:
    """Whether this names a buffer with an axis of rows, and not a weight or a flat buffer."""
    return name in (X, Y, RESET) or ":" in name


def plain_ports(states: Sequence[str]) -> list[str]:
    """The buffers of a call with no options, in the order that `Program.bind` serves fastest."""
    return [*map(initial_port, states), *map(final_port, states), X, Y]


class Window(NamedTuple):
    """The columns of a buffer, from `offset` on, that one of a step's ports stands for."""

    buffer: str
    offset: int = 0
    add: bool = False  # a write adds to what is there
    pad: bool = False  # a write also sets the steps past each row's length to `fill`
    fill: float = 0.0
    # If not 0, the buffer has `min(keep, steps)` steps and holds only each row's last `keep`: step
    # t of a row lies at `t - max(length - keep, 0)`. Earlier steps are not written, and read as 0.
    keep: int = 0


class Extent(NamedTuple):
    """The size of one call."""

    steps: int
    batch: int
    lengths: Array | None = None  # int64, each within 0..steps
    offsets: Array | None = None  # packed data only: int64, the first row of each step
    seed: int = 0
    span: tuple[int, int] | None = None  # run, and tape, only these steps

    @property
    def total(self) -> int:
        """Steps summed over rows, without padding."""
        return self.steps * self.batch if self.lengths is None else int(self.lengths.sum())

    def shape(self, width: int) -> tuple[int, ...]:
        return (self.steps, self.batch, width) if self.offsets is None else (self.total, width)


@dataclass(frozen=True, eq=False)
class Pass:
    """One direction of one layer."""

    step: Step
    layer: int
    index: int  # its row in the state buffers
    suffix: str  # what its parameters' names end in
    reverse: bool  # the layer runs from the last step; `reset[0]` then lies outside it
    descending: bool  # this pass runs from the last step
    windows: Mapping[str, Window]  # by the step's port
    scalars: Mapping[str, float]  # by the step's names: rates of dropout and zoneout

    def state_widths(self) -> dict[str, int]:
        leaves = (carry.leaf for carry in self.step.carries)
        return {leaf.attr.name: leaf.attr.offset + leaf.width for leaf in leaves}


@dataclass(frozen=True, eq=False)
class Schedule:
    dtype: str
    passes: tuple[Pass, ...]  # in an order in which they can run; a layer's are adjacent
    spares: Mapping[str, int] = field(default_factory=dict)  # widths of buffers of its own
    weight_dtype: str | None = None  # of packed matrices, if narrower than `dtype`
    inputs: Mapping[str, int] = field(default_factory=dict)  # widths of the `input:` buffers
    recomputation: Recomputation | None = None
    matmul_precision: str = "highest"
    fixed: Mapping[str, int] = field(default_factory=dict)  # as `inputs`, with no axis of steps

    @property
    def has_axes(self) -> bool:
        return any(isinstance(one.step, AxesStep) for one in self.passes)

    def running(self, *passes: Pass) -> Schedule:
        """A schedule of other passes, with this one's arithmetic."""
        return Schedule(self.dtype, passes, matmul_precision=self.matmul_precision)


class Training(NamedTuple):
    forward: Schedule
    backward: Schedule
    weights: Schedule | None  # if the weights' gradients are deferred


def between(layer: int) -> str:
    return f"between:{layer}"


@functools.lru_cache(maxsize=256)
def inference(spec: Spec, training: bool = False, history: bool = False) -> Schedule:
    """A forward run with no tape; `training` turns dropout on.

    A pass reads each step before it writes it, so a stack of one direction works in `y` alone.
    Two directions take turns between `y` and one spare buffer. Where `y` is too short or too narrow
    for the layers below the last, one more spare stands in for it.
    """
    fits = spec.output_len is None and _between_width(spec) == spec.output_size
    own = Y if fits else between(spec.directions - 1)
    other = between(0) if spec.directions == 2 else own
    below = [own if (spec.num_layers - k) % 2 else other for k in range(spec.num_layers - 1)]
    return _forward(spec, training, history, [*below, Y])


@functools.lru_cache(maxsize=256)
def training(
    forward: Schedule,
    frozen: frozenset[str] = frozenset(),
    defer_weights: bool = False,
    recompute: int | None = None,
    lowest: int = 0,
) -> Training:
    """The schedules that train `forward`. The gradients of further inputs are added to buffers.

    frozen         the buffers and parameters whose gradients are not wanted
    defer_weights  the weights' gradients get a third schedule; the second then writes to the tape
    recompute      tape only this many steps at a time; see `stack.recompute`
    lowest         the layers below this one keep no tape, and get no gradients

    Unless `defer_weights`, the tape does not depend on `frozen`.
    """
    if recompute is not None:
        whole = training(forward, frozen, lowest=lowest)
        return recomputing(forward, whole, recompute, defer_weights)
    check_trainable(forward.weight_dtype)
    last = forward.passes[-1].layer
    taping, backward, weights = [], [], []
    for one in forward.passes:
        if one.layer < lowest:
            taping.append(one)
            continue
        unwanted = frozen if one.layer == lowest else frozen - {X}
        steps = _taped(one, unwanted, defer_weights)
        taping.append(replace(one, step=steps.forward))
        windows = _gradient_windows(one, last, forward.passes)
        descending = not one.descending
        backward.append(replace(one, step=steps.backward, descending=descending, windows=windows))
        if steps.weights:
            weights.append(replace(one, step=steps.weights, windows={}))
    backward.sort(key=lambda one: -one.layer)
    top = forward.passes[-1]
    width = top.windows[X].offset + top.step.input_size
    spares = {gradient_port(between(k)): width for k in range(min(last, 2))}
    return Training(
        replace(forward, passes=tuple(taping)),
        replace(forward.running(*backward), spares=spares),
        forward.running(*weights) if defer_weights else None,
    )


def check_trainable(weight_dtype: str | None) -> None:
    if weight_dtype:
        raise ValueError(
            f"weight_dtype={weight_dtype!r} is for inference only: rounding to it would swallow "
            "small updates. Train without it, then give it to the spec of the Net"
        )


def _forward(spec: Spec, training: bool, history: bool, results: Iterable[str]) -> Schedule:
    passes: list[Pass] = []
    source, spares, scalars = X, {}, noise_scalars(spec)

    @functools.cache
    def lowered(layer: int, direction: int, last: bool) -> Step:
        trace = noisy_trace(spec, layer, training, direction)
        return lower_axes(trace, history, last) if has_axes(spec) else lower(trace, history)

    for layer, result in enumerate(results):
        if result != Y:
            spares[result] = _between_width(spec)
        for direction in range(spec.directions):
            apart = layer > 0 and spec.merge_at == "end"
            windows = {X: Window(source, direction * pass_width(spec) if apart else 0)}
            windows |= _output_windows(spec, layer, direction, result)
            windows |= {port: Window(port) for port in map(input_port, spec.inputs)}
            for state, width in zip(spec.states, spec.state_sizes, strict=True):
                port = history_port(state.name)
                windows[port] = Window(port, len(passes) * width, pad=True)
            reverse = direction == 1 or spec.direction == "reverse"
            has_others = output_port(1) in windows
            step = lowered(min(layer, 1), direction if spec.reverse_cell else 0, has_others)
            ending = suffix(layer, direction)
            index = len(passes)
            passes.append(Pass(step, layer, index, ending, reverse, reverse, windows, scalars))
        source = result
    inputs = {input_port(name): width for name, width in spec.inputs.items()}
    fixed = {port: inputs.pop(port) for port in map(input_port, fixed_inputs(spec))}
    plain = Schedule(str(spec.compute_dtype), tuple(passes), spares, spec.weight_dtype, inputs)
    return replace(plain, matmul_precision=spec.matmul_precision, fixed=fixed)


def _between_width(spec: Spec) -> int:
    """What each layer but the last writes."""
    return 2 * pass_width(spec) if spec.merge_at == "end" else output_sizes(spec)[0]


def _output_windows(spec: Spec, layer: int, direction: int, buffer: str) -> dict[str, Window]:
    last = layer == spec.num_layers - 1
    add = direction == 1 and spec.merge == "sum" and (last or spec.merge_at == "each_layer")
    if not last:
        return {Y: Window(buffer, 0 if add else direction * pass_width(spec), add)}
    windows, start = {}, 0
    for k, size in enumerate(output_sizes(spec)):
        offset = start if add else start + direction * size // 2
        keep = spec.output_len or 0
        windows[output_port(k)] = Window(buffer, offset, add, not add, spec.fill, keep)
        start += size
    return windows


def _gradient_windows(one: Pass, last: int, passes: tuple[Pass, ...]) -> dict[str, Window]:
    x, y = one.windows[X], one.windows[Y]
    second = any(p.layer == one.layer and p.index < one.index and p.windows[X] == x for p in passes)
    windows = {
        port: Window(w.buffer, w.offset, True, keep=w.keep) for port, w in one.windows.items()
    }
    source = between((one.layer - 1) % 2) if one.layer else X
    windows[X] = Window(source, x.offset, add=second, pad=not second and not one.layer)
    windows[Y] = Window(Y if one.layer == last else between(one.layer % 2), y.offset, keep=y.keep)
    return {
        gradient_port(port): window._replace(buffer=gradient_port(window.buffer))
        for port, window in windows.items()
    }


def _taped(one: Pass, frozen: frozenset[str], defer_weights: bool) -> Taped:
    if isinstance(step := one.step, AxesStep):
        own = {weight_port(p.name) for p in step.parameters if p.name + one.suffix in frozen}
        return step.taped(frozen | own, defer_weights)
    forward, backward, weights = taped(step, defer_weights)
    return Taped(
        forward, _without(backward, one, frozen), weights and _without(weights, one, frozen)
    )


def _without(step: Step, one: Pass, frozen: frozenset[str]) -> Step:
    ports = {gradient_port(name) for name in frozen}
    return replace(
        step,
        outputs=tuple(o for o in step.outputs if o.target.name not in ports),
        gradients=tuple(g for g in step.gradients if g.target.name + one.suffix not in frozen),
    )
