"""Runs Recurra's kernels on checked CPU tensors. Nothing here is seen by autograd."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recurra.limits import allocate
from recurra.schedule import RESET, TAPE, Array, Extent
from recurra.torch.host import threads
from recurra.torch.stack import Stack


def new_tape(stack: Stack, extent: Extent) -> Tensor:
    size = stack.taping.tape_size(extent.total)
    return torch.from_numpy(allocate("the tape", (size,), stack.spec.dtype))


def forward(
    stack: Stack,
    extent: Extent,
    reset: Tensor | None,
    operands: Sequence[Tensor],
    tape: Tensor | None = None,
) -> list[Tensor]:
    buffers = _shared_buffers(reset, tape)
    sequences, weights, states = stack.split(operands)
    for port, tensor in zip(stack.sequence_ports, sequences, strict=True):
        buffers[port] = tensor.numpy(force=True)
    for port, tensor in zip(stack.initial_ports, states, strict=False):
        buffers[port] = tensor.numpy(force=True)
    shapes = stack.result_shapes(buffers["x"].shape[:-1], extent.batch)
    results = []
    for port, shape in zip(stack.result_ports, shapes, strict=True):
        buffers[port] = array = allocate(port, shape, stack.spec.dtype)
        results.append(torch.from_numpy(array))
    weights = [weight.contiguous() for weight in weights]
    program = stack.inference if tape is None else stack.taping
    program.run(extent, buffers, _by_name(stack, weights), None, threads())
    return results


def backward(
    stack: Stack,
    extent: Extent,
    reset: Tensor | None,
    operands: Sequence[Tensor],
    tape: Tensor,
    cotangents: Sequence[Tensor | None],
    needed: tuple[bool, ...],
) -> list[Tensor | None]:
    """The gradient of each needed operand. An absent cotangent is zero."""
    dtype, buffers = stack.spec.dtype, _shared_buffers(reset, tape)
    shapes = stack.result_shapes(tuple(operands[0].shape)[:-1], extent.batch)
    for k, (port, cotangent) in enumerate(zip(stack.cotangent_ports, cotangents, strict=True)):
        if cotangent is not None:
            buffers[port] = cotangent.numpy(force=True)
        elif not 0 < k <= len(stack.initial_ports):
            buffers[port] = np.broadcast_to(np.zeros(shapes[k][-1], dtype), shapes[k])
    results: list[Tensor | None] = [None] * len(operands)
    gradients = {}
    for k, (port, need) in enumerate(zip(stack.gradient_ports, needed, strict=False)):
        if need:
            added_to = 0 < k < stack.first_state
            array = (np.zeros if added_to else np.empty)(operands[k].shape, dtype)
            is_weight = stack.first_weight <= k < stack.first_state
            (gradients if is_weight else buffers)[port] = array
            results[k] = torch.from_numpy(array)
    weights = [weight.contiguous() for weight in stack.split(operands)[1]]
    stack.backward(needed).run(extent, buffers, _by_name(stack, weights), gradients, threads())
    return results


def _shared_buffers(reset: Tensor | None, tape: Tensor | None) -> dict[str, Array]:
    buffers = {} if tape is None else {TAPE: tape.numpy()}
    if reset is not None:
        buffers[RESET] = reset.numpy()[..., None]
    return buffers


def _by_name(stack: Stack, weights: Sequence[Tensor]) -> dict[str, Any]:
    arrays = [weight.numpy(force=True) for weight in weights]
    return dict(zip(stack.weight_names, arrays, strict=True))
