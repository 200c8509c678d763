"""Runs Recurra's kernels on checked CPU tensors. Nothing here is seen by autograd.

Results are allocated by NumPy: it is quicker, and never starts OpenMP in a forked child.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, from_numpy

from recurra.base.memory import allocate, lease
from recurra.graph.trace import X
from recurra.stack.schedule import RESET, TAPE, Array, Extent
from recurra.torch.execution.checks import check_memory
from recurra.torch.execution.host import threads
from recurra.torch.execution.stack import Stack, Timing


def tape_size(stack: Stack, x: Tensor, extent: Extent | int) -> int:
    return stack.taping.tape_size(Extent(extent, 1) if isinstance(extent, int) else extent)


def new_tape(stack: Stack, x: Tensor, size: int) -> Tensor:
    return from_numpy(lease("the tape", (size,), stack.array_dtype))


def forward(
    stack: Stack,
    extent: Extent,
    timing: Timing,
    operands: Sequence[Tensor],
    tape: Tensor | None = None,
) -> list[Tensor]:
    buffers = _shared_buffers(timing.reset, tape)
    for k, port in stack.buffer_operands[: len(operands) - len(stack.weight_names)]:
        buffers[port] = view(port, operands[k])
    shapes, results = stack.result_shapes(buffers[X].shape[:-1], extent.batch), []
    for k, port in enumerate(stack.result_ports):
        buffers[port] = array = allocate(port, shapes[k], stack.array_dtype)
        results.append(from_numpy(array))
    program = stack.inference if tape is None else stack.taping
    program.run(extent, buffers, _weights(stack, operands), None, threads())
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
    dtype, buffers = stack.array_dtype, _shared_buffers(timing.reset, tape.contiguous())
    for k, (port, cotangent) in enumerate(zip(stack.cotangent_ports, cotangents, strict=True)):
        if cotangent is not None:
            buffers[port] = view(port, cotangent)
        elif stack.is_per_step(k):
            shape = stack.result_shapes(tuple(operands[0].shape)[:-1], extent.batch)[k]
            buffers[port] = np.broadcast_to(np.zeros(shape[-1], dtype), shape)
    results: list[Tensor | None] = [None] * len(operands)
    gradients: dict[str, Array] = {}
    for k, need in enumerate(needed):
        if need:
            port, added_to, is_weight = stack.gradient_targets[k]
            array = (np.zeros if added_to else np.empty)(operands[k].shape, dtype)
            (gradients if is_weight else buffers)[port] = array
            results[k] = from_numpy(array)
    program = stack.program(stack.backward_schedule(needed))
    program.run(extent, buffers, _weights(stack, operands), gradients, threads())
    return results


class Lender:
    """`Tensor.numpy` would forbid the user's tensor ever to be resized; DLPack does not."""

    __slots__ = ("tensor",)
    tensor: Tensor

    def __dlpack__(self, **options: Any) -> Any:
        return torch._C._to_dlpack(self.tensor)


def view(name: str, tensor: Tensor) -> Array:
    """The tensor's values, to be read only."""
    if tensor.layout is not torch.strided or tensor.is_neg() or not tensor.data_ptr():
        check_memory(name, tensor)
        return tensor.clone().numpy(force=True)
    lender = Lender()
    lender.tensor = tensor
    return np.from_dlpack(lender)


def _shared_buffers(reset: Tensor | None, tape: Tensor | None) -> dict[str, Array]:
    buffers = {} if tape is None else {TAPE: tape.numpy()}
    if reset is not None:
        buffers[RESET] = view(RESET, reset)[..., None]
    return buffers


def _weights(stack: Stack, operands: Sequence[Tensor]) -> dict[str, Any]:
    """Bare addresses where the back end takes them, as they cost a tenth of a view."""
    weights: dict[str, Any] = {}
    for k, name in enumerate(stack.weight_names, stack.first_weight):
        weight = operands[k]
        plain = stack.takes_addresses and weight.is_contiguous() and not weight.is_neg()
        weights[name] = (plain and weight.data_ptr()) or np.ascontiguousarray(view(name, weight))
    return weights
