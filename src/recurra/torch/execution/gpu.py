"""Runs Recurra's CUDA kernels on checked tensors: `native`'s functions, for a GPU.

Everything is queued on the caller's stream. No value is read back, and nothing waits for the GPU.
"""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from recurra.backends.cuda.device import LENGTHS, OFFSETS, SEED
from recurra.backends.cuda.program import Program
from recurra.backends.dispatch import gpu
from recurra.backends.dispatch.request import precision
from recurra.stack.schedule import RESET, TAPE, Array, Extent, Schedule
from recurra.torch.execution.checks import check_memory
from recurra.torch.execution.device import TensorDevice, allows_tf32, dtype_name
from recurra.torch.execution.stack import Stack, Timing


def tape_size(stack: Stack, x: Tensor, extent: Extent | int) -> int:
    """Padded steps are taped too."""
    records = extent if isinstance(extent, int) else math.prod(x.shape[:-1])
    return _program(stack, stack.taping_schedule, x).tape_size(records)


def new_tape(stack: Stack, x: Tensor, size: int) -> Tensor:
    return x.new_empty(size, dtype=stack.dtype)


def forward(
    stack: Stack,
    extent: Extent,
    timing: Timing,
    operands: Sequence[Tensor],
    tape: Tensor | None = None,
) -> list[Tensor]:
    x = operands[0]
    buffers = {
        port: _dense(port, operands[k])
        for k, port in stack.buffer_operands[: len(operands) - len(stack.weight_names)]
    }
    shapes = stack.result_shapes(tuple(x.shape)[:-1], extent.batch)
    results = [x.new_empty(shape) for shape in shapes]
    buffers.update(zip(stack.result_ports, results, strict=True))
    schedule = stack.schedule if tape is None else stack.taping_schedule
    _run(stack, schedule, extent, timing, operands, tape, buffers, None)
    return results


def backward(
    stack: Stack,
    extent: Extent,
    timing: Timing,
    operands: Sequence[Tensor],
    tape: Tensor,
    cotangents: Sequence[Tensor | None],
    needed: tuple[bool, ...],
) -> list[Tensor | None]:
    x, buffers = operands[0], {}
    shapes = stack.result_shapes(tuple(x.shape)[:-1], extent.batch)
    for k, (port, cotangent) in enumerate(zip(stack.cotangent_ports, cotangents, strict=True)):
        if cotangent is not None:
            buffers[port] = _dense(port, cotangent)
        elif stack.is_per_step(k):
            buffers[port] = x.new_zeros(shapes[k])
    results: list[Tensor | None] = [None] * len(operands)
    gradients: dict[str, Tensor] = {}
    for k, need in enumerate(needed):
        if need:
            port, added_to, is_weight = stack.gradient_targets[k]
            results[k] = result = (x.new_zeros if added_to else x.new_empty)(operands[k].shape)
            (gradients if is_weight else buffers)[port] = result
    _run(stack, stack.backward_schedule(needed), extent, timing, operands, tape, buffers, gradients)
    return results


def _run(
    stack: Stack,
    schedule: Schedule,
    extent: Extent,
    timing: Timing,
    operands: Sequence[Tensor],
    tape: Tensor | None,
    buffers: dict[str, Tensor],
    gradients: Mapping[str, Tensor] | None,
) -> None:
    x, given = operands[0], stack.split(operands)[1]
    weights = {name: _dense(name, w) for name, w in zip(stack.weight_names, given, strict=True)}
    if tape is not None:
        buffers[TAPE] = _dense("the tape", tape)
    with torch.cuda.device_of(x):  # type: ignore[no-untyped-call]
        buffers |= _timing_buffers(extent, timing, x)
        device = TensorDevice(gpu.launcher(x.device.index or 0), x.device)
        program = _program(stack, schedule, x)
        total = len(x) if stack.packed else None
        program.run(device, extent.steps, extent.batch, buffers, weights, gradients, total)


def _program(stack: Stack, schedule: Schedule, x: Tensor) -> Program:
    chosen = precision(dtype_name(x.dtype), allows_tf32())
    return gpu.program(schedule, chosen, x.device.index or 0, stack.algorithm)


def _timing_buffers(extent: Extent, timing: Timing, x: Tensor) -> dict[str, Tensor]:
    """The extent has the lengths only if they were on the host."""
    buffers = {}
    if extent.lengths is not None:
        buffers[LENGTHS] = _uploaded(extent.lengths, x)
    elif timing.lengths is not None:
        buffers[LENGTHS] = lengths = _dense(LENGTHS, timing.lengths).to(x.device, torch.int64)
        within = ((lengths >= 0) & (lengths <= extent.steps)).all()
        torch._assert_async(within, "lengths must be between 0 and the number of steps")
    if extent.offsets is not None:
        buffers[OFFSETS] = _uploaded(extent.offsets, x)
    if timing.seed is not None:
        buffers[SEED] = timing.seed.to(x.device, torch.int64).reshape(1)
    if timing.reset is not None:
        buffers[RESET] = _dense(RESET, timing.reset)[..., None]
    return buffers


def _uploaded(array: Array, x: Tensor) -> Tensor:
    """Only a copy from pinned memory is sure not to wait."""
    staged = torch.empty(len(array), dtype=torch.int64, device="cpu", pin_memory=x.is_cuda)
    staged.numpy()[:] = array
    return staged.to(x.device, non_blocking=True)


def _dense(name: str, tensor: Tensor) -> Tensor:
    check_memory(name, tensor)
    if tensor._is_zerotensor():
        return tensor.new_zeros(tensor.shape)
    return tensor.detach().resolve_neg().contiguous()
