"""Gives a plan the tensors of one call, and gives its results the user's shapes and dtypes."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from recurra.backends.scan_interface import Sweep
from recurra.graph.operations import Op
from recurra.torch.execution import context
from recurra.torch.scanning.draws import Source, drawn_ahead
from recurra.torch.scanning.dry_run import StepValues
from recurra.torch.scanning.function import run_recurrence
from recurra.torch.scanning.gpu import check_gpu, run_on_gpu
from recurra.torch.scanning.plan import Plan, Port
from recurra.torch.scanning.problem import Problem, Results
from recurra.torch.scanning.translation import (
    CARRY,
    DRAW,
    IMAGINARY,
    INIT,
    NUMBERS,
    OPERAND,
    RESET,
    X,
    Y,
    dense_order,
)


def run_plan(
    plan: Plan, problem: Problem, backend: str, step: StepValues, drawn: Sequence[Sequence[Source]]
) -> Results:
    """Runs all steps. The first ones may have `drawn` their numbers. It may raise GuardFailed."""
    lengths = None if problem.lengths is None else problem.lengths.numpy()
    sweep, like = Sweep(problem.steps, plan.rows, lengths, problem.reverse), problem.placed
    if on_gpu := context.device_type(like) == "cuda":
        check_gpu(plan, sweep, like, backend)
    dtype, rows, tensors = getattr(torch, plan.dtype), plan.rows, {}
    for name, tensor in _given(plan, problem, step, drawn).items():
        parts = {name: tensor}
        if tensor.is_complex():
            parts = {name: tensor.real, name + IMAGINARY: tensor.imag}
        for key, part in parts.items():
            if key in plan.recurrence.leaves:
                part = part if part.dtype is dtype and not on_gpu else part.to(like.device, dtype)
                tensors[key] = _as_leaf(part, plan.ports[key], rows)
    if on_gpu:
        found = run_on_gpu(plan, sweep, tensors, backend)
    else:
        found = run_recurrence(plan.recurrence, plan.dtype, sweep, tensors)

    def result(name: str, like: Tensor) -> Tensor:
        tensor = _as_result(found[name], plan.ports[name], like.shape)
        if like.is_complex():
            name += IMAGINARY
            tensor = torch.complex(tensor, _as_result(found[name], plan.ports[name], like.shape))
        return tensor if tensor.dtype is like.dtype else tensor.to(like.dtype)

    carry, y = step.results
    return (
        [result(f"{CARRY}{k}", like) for k, like in enumerate(carry)],
        [result(f"{Y}{k}", like) for k, like in enumerate(y)],
    )


def _given(
    plan: Plan, problem: Problem, step: StepValues, drawn: Sequence[Sequence[Source]]
) -> dict[str, Tensor]:
    given = {f"{CARRY}{k}": tensor for k, tensor in enumerate(problem.init)}
    given |= {f"{X}{k}": tensor for k, tensor in enumerate(problem.xs)}
    for number, operand in plan.operands.items():
        tensor, order = step.operands[number], dense_order(operand)
        if 0 in operand.strides:
            tensor = tensor[tuple(slice(None if stride else 1) for stride in operand.strides)]
        given[f"{OPERAND}{number}"] = tensor if order == sorted(order) else tensor.permute(order)
    if step.numbers:
        given[NUMBERS] = torch.from_numpy(np.array(step.numbers, np.float64))
    if problem.reset is not None:
        given |= {f"{INIT}{k}": tensor for k, tensor in enumerate(problem.init)}
        given[RESET] = problem.reset
    if step.draws:
        with torch.no_grad():
            blocks = drawn_ahead(step.draws, drawn, problem.longest)
        for k, block in enumerate(blocks):
            block = block.flip(0) if problem.reverse else block
            if padding := problem.steps - problem.longest:
                block = torch.cat([block, block.new_zeros((padding, *block.shape[1:]))])
            given[f"{DRAW}{k}"] = block
    return given


def _as_leaf(tensor: Tensor, port: Port, rows: int) -> Tensor:
    """Puts the rows first, or next to time."""
    if port.op is Op.VECTOR or rows == 1 or port.rows == 0:
        return tensor
    time = tensor.shape[: port.op is Op.INPUT]
    if port.rows is None:
        return tensor.reshape(*time, 1, -1).expand(*time, rows, -1)
    return tensor.reshape(*time, *port.shape).movedim(len(time) + port.rows, len(time))


def _as_result(tensor: Tensor, port: Port, shape: torch.Size) -> Tensor:
    time = tensor.shape[:-2]
    if port.rows is None and tensor.shape[-2] > 1:
        tensor = tensor[..., 0, :].contiguous()
    elif port.rows:
        others = [n for k, n in enumerate(port.shape) if k != port.rows]
        tensor = tensor.reshape(*time, -1, *others).movedim(len(time), len(time) + port.rows)
        tensor = tensor.contiguous()
    return tensor if tensor.shape == time + shape else tensor.reshape(time + shape)
