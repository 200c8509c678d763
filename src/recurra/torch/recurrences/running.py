"""Runs a `Definition` over a sequence.

`scan` records its step at every call, since a user's step may change. These steps are pure, so each
is recorded once for its sizes and options, and a call of one token costs little Python.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from recurra.backends.cpu import hardware
from recurra.backends.dispatch.scan import scan_program
from recurra.backends.interface import CannotRun
from recurra.backends.scan_interface import ScanProgram, Sweep
from recurra.base.caching import cached_property
from recurra.graph.axes import views
from recurra.graph.axes.recurrence import Recurrence, leaf
from recurra.graph.nodes import Shape
from recurra.graph.operations import Op
from recurra.torch.execution import choice, context, cpu, dynamo
from recurra.torch.execution.context import dtype_name
from recurra.torch.execution.errors import ArgumentError
from recurra.torch.execution.host import threads
from recurra.torch.recurrences.definition import (
    Definition,
    Shapes,
    Signature,
    Sizes,
    checked_shapes,
    signature_of,
)
from recurra.torch.scanning.call import scan
from recurra.torch.scanning.function import run_recurrence
from recurra.torch.scanning.recorder import Recorder
from recurra.torch.scanning.recording import Recording
from recurra.torch.scanning.translation import CARRY, Translation, X, Y

Options = tuple[Hashable, ...]
Tensors = Sequence[Tensor | None]
_OUTPUT = f"{Y}0"


def run(
    definition: Definition,
    tensors: Sequence[Any],
    options: Options,
    reset: Tensor | None,
    backend: str,
    fixed: Sizes = (),
) -> list[Tensor]:
    """The output and the final states. `tensors` are unchecked, and in the step's order."""
    if is_dynamo_compiling() and not dynamo.must_trace():
        return [*dynamo.outside(run, definition, tensors, options, reset, backend, fixed)]
    signature = signature_of(definition, tensors)
    is_eager = not is_dynamo_compiling() and context.eager([*tensors, reset])
    if is_eager and backend in ("auto", "cpu"):
        call = _planned(definition, signature, options, reset is not None, fixed)
        if not call.obstacle and (reset is None or reset.is_cpu):
            return call.run(tensors, reset)
        if backend == "cpu":
            reason = call.obstacle or "reset is on another device"
            raise CannotRun(f"the cpu back end cannot run {definition.step.__name__}: {reason}")
    shapes = checked_shapes(definition, signature, fixed)
    ready = _converted(definition, shapes, tensors, reset)
    y, *states = _scanned(definition, shapes, ready, options, reset, backend)
    return [y.to(tensors[definition.like].dtype), *states]


class _Call:
    """What all calls with one signature share."""

    def __init__(
        self,
        definition: Definition,
        signature: Signature,
        options: Options,
        has_reset: bool,
        fixed: Sizes,
    ) -> None:
        self.definition = definition
        self.shapes = shapes = checked_shapes(definition, signature, fixed)
        on_cpu = all(facts[2] for facts in signature if facts)
        self.obstacle = hardware.obstacle() if on_cpu else "the data is not on the CPU"
        self.is_empty = any(0 in shape for shape in shapes.whole if shape)
        self.options, self.sweep = options, Sweep(shapes.steps, shapes.batch)
        if self.obstacle or self.is_empty:
            return
        self.recurrence = _translated(definition, shapes.in_step, options, has_reset, shapes.dtype)
        leaves = self.recurrence.leaves
        self.leaves = [
            (k, name, leaves[name])
            for k, name in enumerate(_leaf_names(definition))
            if name in leaves
        ]
        self.states = [
            (f"{CARRY}{k}", shapes.whole[k] or ()) for k in range(len(definition.initial))
        ]

    @cached_property
    def program(self) -> ScanProgram:
        dtype, one_step = dtype_name(self.shapes.dtype), self.shapes.steps == 1
        return scan_program(self.recurrence, dtype, one_step=one_step)

    @context.never_traced
    def run(self, given: Sequence[Any], reset: Tensor | None) -> list[Tensor]:
        definition, shapes, given = self.definition, self.shapes, context.unwrapped(given)
        tensors = _converted(definition, shapes, given, reset)
        if self.is_empty:
            results = _scanned(definition, shapes, tensors, self.options, reset, "loop")
        else:
            tensors.append(None if reset is None else reset.to(shapes.dtype))
            trains = torch.is_grad_enabled() and any(
                t.requires_grad for t in given if t is not None
            )
            results = self._train(tensors) if trains else self._infer(tensors)
        choice.tell_stepwise("cpu", f"it compiles {definition.step.__name__} as a step with axes")
        if (dtype := given[definition.like].dtype) is not shapes.dtype:
            results[0] = results[0].to(dtype)
        return results

    def _infer(self, tensors: Sequence[Any]) -> list[Tensor]:
        """Shapes are changed in NumPy, which takes a fraction of PyTorch's time."""
        steps, rows, *_ = self.sweep
        arrays = {}
        for k, name, node in self.leaves:
            if node.op is Op.INPUT:
                tensor = _with_dense_steps(tensors[k]) if steps > 1 else tensors[k]
                arrays[name] = cpu.readable(name, tensor).reshape(rows, steps, -1).swapaxes(0, 1)
            else:
                shape = (rows, -1) if node.op is Op.STATE else -1
                arrays[name] = cpu.readable(name, tensors[k]).reshape(shape)
        found, _ = self.program.forward(self.sweep, arrays, threads())
        y = found[_OUTPUT].swapaxes(0, 1).reshape(self.shapes.y)
        return [*map(torch.from_numpy, [y, *(found[n].reshape(shape) for n, shape in self.states)])]

    def _train(self, tensors: Sequence[Any]) -> list[Tensor]:
        leaves = {}
        for k, name, node in self.leaves:
            if node.op is Op.INPUT:
                leaves[name] = _with_dense_steps(tensors[k]).transpose(0, 1)
            else:  # callers overwrite a cache with the final state, before the backward pass
                leaves[name] = tensors[k].clone() if node.op is Op.STATE else tensors[k]
        found = run_recurrence(self.recurrence, dtype_name(self.shapes.dtype), self.sweep, leaves)
        y = found[_OUTPUT].transpose(0, 1).view(self.shapes.y)
        return [y, *(found[name].view(shape) for name, shape in self.states)]


_planned = functools.lru_cache(maxsize=1024)(_Call)


def _converted(
    definition: Definition, shapes: Shapes, tensors: Sequence[Any], reset: Tensor | None
) -> list[Tensor | None]:
    """In the dtype of the work, and with the states that were left out. It checks `reset` too."""
    if reset is not None:
        _check_reset(reset, shapes)
    dtype, like = shapes.dtype, tensors[definition.like]
    ready = [t if t is None or t.dtype is dtype else t.to(dtype) for t in tensors]
    for k, number in enumerate(definition.initial):
        if ready[k] is None:
            ready[k] = like.new_full(shapes.whole[k], number, dtype=dtype)
    return ready


def _check_reset(reset: Tensor, shapes: Shapes) -> None:
    if not isinstance(reset, Tensor) or reset.dtype is not torch.bool:
        got = reset.dtype if isinstance(reset, Tensor) else type(reset).__name__
        raise TypeError(f"reset must be a tensor of booleans, got {got}")
    if reset.shape != (shapes.batch, shapes.steps):
        expected = f"(batch={shapes.batch}, steps={shapes.steps})"
        raise ArgumentError(f"reset has shape {tuple(reset.shape)}; expected {expected}")


def _with_dense_steps(tensor: Tensor) -> Tensor:
    """A back end would copy a transposed input too, but PyTorch does so faster, and on threads."""
    if tensor.stride(-1) <= 1:
        return tensor
    return tensor[0].contiguous()[None] if len(tensor) == 1 else tensor.contiguous()


def _step(
    definition: Definition, tensors: Tensors, options: Options, reset: Tensor | None
) -> tuple[Tensor, ...]:
    states: list[Any] = [*tensors[: len(definition.initial)]]
    if reset is not None:
        states = [
            torch.where(reset.view((*reset.shape, *[1] * (state.ndim - reset.ndim))), first, state)
            for state, first in zip(states, definition.initial, strict=True)
        ]
    return definition.step(*states, *tensors[len(states) :], *options)


def _leaf_names(definition: Definition) -> list[str]:
    """For each argument, and then for the reset."""
    count, total = len(definition.initial), len(definition.arguments)
    return [f"{CARRY}{k}" if k < count else f"{X}{k - count}" for k in range(total + 1)]


@functools.lru_cache(maxsize=256)
def _translated(
    definition: Definition,
    shapes: tuple[Shape | None, ...],
    options: Options,
    has_reset: bool,
    dtype: torch.dtype,
) -> Recurrence:
    """Records the step for one row. Parameters are recorded as inputs, and then made shared."""
    recorder, count = Recorder(training=False), len(definition.initial)
    recorder.inlines = True  # the numbers in these steps never change
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        tensors = [torch.ones(shape or (), dtype=dtype, device="cpu") for shape in shapes]
        reset = torch.zeros((), dtype=torch.bool, device="cpu")
        sources = tuple(map(recorder.track, [*tensors, reset]))
        given = [None if shape is None else t for t, shape in zip(tensors, shapes, strict=True)]
        with recorder:
            results = _step(definition, given, options, reset if has_reset else None)
    y, *states = map(recorder.reference, results)
    assert not recorder.refusal and not recorder.operands
    events = tuple(recorder.events)
    recording = Recording(sources[:count], sources[count:], events, tuple(states), (y,), 0, False)
    recurrence = Translation(recording, {}).recurrence
    shared = {
        node: leaf(Op.VECTOR, name, node.shape)
        for name, argument in zip(_leaf_names(definition), definition.arguments, strict=False)
        if argument.op is Op.VECTOR and (node := recurrence.leaves.get(name))
    }
    return recurrence.mapped(views.rewritten(recurrence.roots, shared))


def _scanned(
    definition: Definition,
    shapes: Shapes,
    tensors: Tensors,
    options: Options,
    reset: Tensor | None,
    backend: str,
) -> list[Tensor]:
    """Leaves the call to `scan`, which runs its Python loop and reports why."""
    leading = {Op.STATE: (shapes.batch,), Op.INPUT: (shapes.batch, shapes.steps), Op.VECTOR: ()}
    parts: dict[Op, dict[int, Tensor]] = {op: {} for op in leading}
    for k, (argument, tensor) in enumerate(zip(definition.arguments, tensors, strict=True)):
        if tensor is not None:
            shape = *leading[argument.op], *(shapes.in_step[k] or ())
            parts[argument.op][k] = tensor.reshape(shape)
    if reset is not None:
        parts[Op.INPUT][-1] = reset

    def step(states: list[Tensor], inputs: dict[int, Tensor]) -> tuple[list[Tensor], Tensor]:
        now = dict(enumerate(states)) | inputs | parts[Op.VECTOR]
        y, *states = _step(definition, [*map(now.get, range(len(tensors)))], options, now.get(-1))
        return states, y

    states, y = scan(step, [*parts[Op.STATE].values()], parts[Op.INPUT], dim=1, backend=backend)
    finals = [state.reshape(shapes.whole[k]) for k, state in enumerate(states)]
    return [y.reshape(shapes.y), *finals]
