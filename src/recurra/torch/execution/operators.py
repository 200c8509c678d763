"""The kernels as `torch.library` operators, which is how captured graphs hold them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from recurra.torch.execution import context
from recurra.torch.execution.checks import ArgumentError, checked_call
from recurra.torch.execution.kernels import check_tape, kernels_of, tape_for
from recurra.torch.execution.stack import Stack, Timing, stack_for

_GPU_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


@torch.library.custom_op("recurra::forward", mutates_args=(), device_types=("cpu", "cuda"))
def forward(
    description: str,
    training: bool,
    history: bool,
    operands: Sequence[Tensor],
    lengths: Tensor | None,
    batch_sizes: Tensor | None,
    reset: Tensor | None,
    seed: Tensor | None,
    tape_size: int,
) -> list[Tensor]:
    """The results, then the tape. With a `tape_size` of 0 the backward runs the forward again."""
    stack = _checked_stack(description, training, history, operands[0], batch_sizes)
    x, timing, kernels = operands[0], Timing(lengths, batch_sizes, reset, seed), kernels_of(stack)
    extent = checked_call(stack, timing, operands)
    tape = kernels.new_tape(stack, x, tape_size).zero_()  # an operator's results must repeat
    if tape_size:
        check_tape(stack, x, tape, extent)
    return [*kernels.forward(stack, extent, timing, operands, tape if tape_size else None), tape]


@forward.register_fake
def _forward_shapes(
    description: str,
    training: bool,
    history: bool,
    operands: Sequence[Tensor],
    lengths: Tensor | None,
    batch_sizes: Tensor | None,
    reset: Tensor | None,
    seed: Tensor | None,
    tape_size: int,
) -> list[Tensor]:
    x = operands[0]
    stack = stack_for(description, training, history, x, batch_sizes is not None)
    batch: Any
    if batch_sizes is None:
        batch = x.shape[1]
    elif len(operands) > stack.first_state:
        batch = operands[-1].shape[1]
    else:
        batch = torch.library.get_ctx().new_dynamic_size()
    shapes = stack.result_shapes(tuple(x.shape[:-1]), batch)
    return [*map(x.new_empty, shapes), x.new_empty((tape_size,), dtype=stack.dtype)]


@torch.library.custom_op("recurra::backward", mutates_args=(), device_types=("cpu", "cuda"))
def backward(
    description: str,
    training: bool,
    history: bool,
    operands: Sequence[Tensor],
    lengths: Tensor | None,
    batch_sizes: Tensor | None,
    reset: Tensor | None,
    seed: Tensor | None,
    tape: Tensor,
    cotangents: Sequence[Tensor | None],
    needed: Sequence[bool],
) -> list[Tensor]:
    """The gradients of the needed operands."""
    stack = _checked_stack(description, training, history, operands[0], batch_sizes)
    x, timing, kernels = operands[0], Timing(lengths, batch_sizes, reset, seed), kernels_of(stack)
    extent = checked_call(stack, timing, operands)
    shapes = stack.result_shapes(tuple(x.shape[:-1]), extent.batch)
    if len(needed) != len(operands):
        raise ArgumentError(f"needed has {len(needed)} flags; expected {len(operands)}")
    for port, shape, given in zip(stack.cotangent_ports, shapes, cotangents, strict=True):
        if given is not None and (given.shape != shape or given.dtype is not x.dtype):
            raise ArgumentError(
                f"{port} is {given.dtype} {tuple(given.shape)}; expected {x.dtype} {shape}"
            )
        if given is not None and given.device != x.device:
            raise ArgumentError(f"{port} has device {given.device}, but input has {x.device}")
    if tape.numel():
        check_tape(stack, x, tape, extent)
    else:
        kernels.forward(stack, extent, timing, operands, tape := tape_for(stack, x, extent))
    gradients = kernels.backward(stack, extent, timing, operands, tape, cotangents, tuple(needed))
    return [gradient for gradient in gradients if gradient is not None]


@backward.register_fake
def _backward_shapes(
    description: str,
    training: bool,
    history: bool,
    operands: Sequence[Tensor],
    lengths: Tensor | None,
    batch_sizes: Tensor | None,
    reset: Tensor | None,
    seed: Tensor | None,
    tape: Tensor,
    cotangents: Sequence[Tensor | None],
    needed: Sequence[bool],
) -> list[Tensor]:
    return [t.new_empty(t.shape) for t, need in zip(operands, needed, strict=True) if need]


def tape_size(stack: Stack, operands: Sequence[Tensor]) -> int:
    """Enough for any lengths, in a form that holds for symbolic sizes; 0 if none is needed.

    An exported graph keeps no tape: it is mostly run for inference, and perhaps on another CPU.
    """
    if torch.compiler.is_exporting() or context.tracing():
        return 0
    if not torch.is_grad_enabled() or not any(t.requires_grad for t in operands):
        return 0
    x = operands[0]
    header, with_one = (kernels_of(stack).tape_size(stack, x, steps) for steps in (0, 1))
    return header + (with_one - header) * (x.shape[0] if stack.packed else x.shape[0] * x.shape[1])


def _checked_stack(
    description: str, training: bool, history: bool, x: Tensor, batch_sizes: Tensor | None
) -> Stack:
    stack = stack_for(description, training, history, x, batch_sizes is not None)
    if (device := context.device_type(x)) != stack.device:
        raise ArgumentError(
            f"input is on {device}, but this graph was captured for {stack.device}: "
            f"capture the model again, on {device}"
        )
    dtypes = _GPU_DTYPES if device == "cuda" else (stack.dtype,)
    if x.dtype not in dtypes:
        raise ArgumentError(f"input has dtype {x.dtype}; expected {' or '.join(map(str, dtypes))}")
    return stack
