"""Runs a `Definition` over a sequence.

`scan` records its step at every call, since a user's step may change. These steps are pure, so each
is recorded once for its sizes and options, and a call of one token costs little Python.
"""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from recurra.backends.cpu import hardware
from recurra.backends.dispatch.scan import scan_program
from recurra.backends.interface import Explanation
from recurra.backends.scan_interface import Sweep
from recurra.base.limits import checked_choice
from recurra.graph.axes import views
from recurra.graph.axes.recurrence import Recurrence, leaf
from recurra.graph.nodes import Shape
from recurra.graph.operations import Op
from recurra.torch.execution import choice, context, cpu
from recurra.torch.execution.context import dtype_name
from recurra.torch.execution.errors import ArgumentError
from recurra.torch.execution.host import threads
from recurra.torch.recurrences.definition import Definition, Shapes, checked_shapes
from recurra.torch.scanning.call import scan
from recurra.torch.scanning.function import run_recurrence
from recurra.torch.scanning.recorder import Recorder
from recurra.torch.scanning.recording import Recording
from recurra.torch.scanning.translation import CARRY, Translation, X, Y

Options = tuple[Hashable, ...]
Tensors = Sequence[Tensor | None]
_machine_obstacle = functools.cache(hardware.obstacle)


def obstacle(tensors: Tensors) -> str | None:
    """Why a call on these tensors cannot go straight to machine code, if it cannot."""
    if is_dynamo_compiling() or not context.eager(tensors):
        return "it is under a tracer or a transform, or on a subclass of Tensor"
    for tensor in tensors:
        if tensor is not None:
            if not tensor.is_cpu:
                return f"the data is on {tensor.device}"
            if tensor.layout is not torch.strided or not tensor.numel():
                return "a tensor is empty or sparse"
    return _machine_obstacle()


def run(
    definition: Definition,
    tensors: Sequence[Any],
    options: Options,
    reset: Tensor | None,
    backend: str,
    fixed: tuple[tuple[str, int], ...] = (),
) -> list[Tensor]:
    """The output and the final states. `tensors` are unchecked, and in the step's order."""
    checked_choice("backend", backend, ("auto", "cpu", "loop"))
    shapes = checked_shapes(definition, tensors, fixed)
    if reset is not None:
        _check_reset(reset, shapes)
    if backend != "loop" and not obstacle([*tensors, reset]):
        return run_compiled(definition, shapes, tensors, options, reset)
    like, ready = tensors[definition.like], _converted(definition, shapes, tensors)
    y, *states = _scanned(definition, shapes, ready, options, reset, backend)
    return [y.to(like.dtype), *states]


@context.never_traced
def run_compiled(
    definition: Definition, shapes: Shapes, tensors: Tensors, options: Options, reset: Tensor | None
) -> list[Tensor]:
    """As `run`, for checked tensors with no `obstacle`."""
    like, ready = tensors[definition.like], _converted(definition, shapes, tensors)
    assert like is not None and ready[0] is not None
    dtype, count = ready[0].dtype, len(definition.initial)
    recurrence = _translated(definition, shapes.in_step, options, reset is not None, dtype)
    trains = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in ready)
    leaves = {}
    for name, tensor in zip(
        _leaf_names(definition), [*ready, None if reset is None else reset.to(dtype)], strict=True
    ):
        if tensor is None or (node := recurrence.leaves.get(name)) is None:
            continue
        if node.op is Op.INPUT:
            tensor = _with_dense_steps(tensor).transpose(0, 1)
        # Callers overwrite a cache with the final state, before the backward pass.
        leaves[name] = tensor.clone() if trains and node.op is Op.STATE else tensor
    sweep = Sweep(shapes.steps, shapes.batch)
    if trains or shapes.steps > 1:
        found = run_recurrence(recurrence, dtype_name(dtype), sweep, leaves)
    else:
        found = _one_step(recurrence, dtype_name(dtype), sweep, leaves)
    if (explanations := choice.listener.get()) is not None:
        reason = f"it compiles {definition.step.__name__} as a step with axes"
        explanations.append(Explanation("cpu", reason, "standard", "it goes step by step", {}))
    y = found[f"{Y}0"].transpose(0, 1).view(shapes.y)
    states = [found[f"{CARRY}{k}"].view(shapes.whole[k] or ()) for k in range(count)]
    return [y if like.dtype is dtype else y.to(like.dtype), *states]


def _check_reset(reset: Tensor, shapes: Shapes) -> None:
    if not isinstance(reset, Tensor) or reset.dtype is not torch.bool:
        got = reset.dtype if isinstance(reset, Tensor) else type(reset).__name__
        raise TypeError(f"reset must be a tensor of booleans, got {got}")
    if reset.shape != (shapes.batch, shapes.steps):
        expected = f"(batch={shapes.batch}, steps={shapes.steps})"
        raise ArgumentError(f"reset has shape {tuple(reset.shape)}; expected {expected}")


def _converted(definition: Definition, shapes: Shapes, tensors: Tensors) -> list[Tensor | None]:
    """All in float32, or in float64 if any is. States that were left out have their first value."""
    is_double = any(t is not None and t.dtype is torch.float64 for t in tensors)
    dtype, like = torch.float64 if is_double else torch.float32, tensors[definition.like]
    ready = [t if t is None or t.dtype is dtype else t.to(dtype) for t in tensors]
    for k, number in enumerate(definition.initial):
        if ready[k] is None and like is not None:
            ready[k] = like.new_full(shapes.whole[k] or (), number, dtype=dtype)
    return ready


def _with_dense_steps(tensor: Tensor) -> Tensor:
    """A back end would copy a transposed input too, but PyTorch does so faster, and on threads."""
    if tensor.stride(-1) <= 1 or tensor.shape[1] == 1:
        return tensor
    return tensor[0].contiguous()[None] if len(tensor) == 1 else tensor.contiguous()


def _one_step(
    recurrence: Recurrence, dtype: str, sweep: Sweep, tensors: dict[str, Tensor]
) -> dict[str, Tensor]:
    leading = {Op.INPUT: (1, sweep.rows), Op.STATE: (sweep.rows,), Op.VECTOR: ()}
    arrays = {
        name: cpu.readable(name, tensors[name]).reshape(*leading[node.op], node.width)
        for name, node in recurrence.leaves.items()
    }
    found, _ = scan_program(recurrence, dtype, one_step=True).forward(sweep, arrays, threads())
    return {name: torch.from_numpy(array) for name, array in found.items()}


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


@functools.cache
def _leaf_names(definition: Definition) -> list[str]:
    """For each argument, and then for the reset."""
    count, total = len(definition.initial), len(definition.arguments)
    return [f"{CARRY}{k}" if k < count else f"{X}{k - count}" for k in range(total + 1)]


class _Inliner(Recorder):
    inlines = True  # the numbers in these steps never change


@functools.lru_cache(maxsize=256)
def _translated(
    definition: Definition,
    shapes: tuple[Shape | None, ...],
    options: Options,
    has_reset: bool,
    dtype: torch.dtype,
) -> Recurrence:
    """Records the step for one row. Parameters are recorded as inputs, and then made shared."""
    recorder, count = _Inliner(training=False), len(definition.initial)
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
