"""The kernels as `torch.library` operators, which is how captured graphs hold them.

Saved programs name these operators and their arguments, so neither may change. Anyone can call an
operator, so each checks its arguments.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from recurra.stack.schedule import Extent, Schedule
from recurra.torch.execution import context, runner
from recurra.torch.execution.call import LayerCall
from recurra.torch.execution.checks import check_call
from recurra.torch.execution.errors import ArgumentError
from recurra.torch.execution.stack import stack_for

_GPU_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_CALL = 8  # the arguments that both operators start with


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
    call = _checked(description, training, history, operands, lengths, batch_sizes, reset, seed)
    if context.forward_mode() and context.have_tangents(operands):  # PyTorch would drop them
        raise NotImplementedError(
            "a captured Recurra layer cannot take dual tensors: use torch.func.jvp, or the model"
        )
    tape = runner.new_tape(call, tape_size).zero_()  # an operator's results must repeat
    if tape_size:
        runner.check_tape(call, tape)
    return [*runner.forward(call, tape if tape_size else None), tape]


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
    call = _checked(description, training, history, operands, lengths, batch_sizes, reset, seed)
    assert call.extent
    x, shapes = call.x, call.result_shapes(call.extent.batch)
    if len(needed) != len(operands):
        raise ArgumentError(f"needed has {len(needed)} flags; expected {len(operands)}")
    for port, shape, given in zip(call.stack.cotangent_ports, shapes, cotangents, strict=True):
        if given is not None and (given.shape != shape or given.dtype is not x.dtype):
            raise ArgumentError(
                f"{port} is {given.dtype} {tuple(given.shape)}; expected {x.dtype} {shape}"
            )
        if given is not None and given.device != x.device:
            raise ArgumentError(f"{port} has device {given.device}, but input has {x.device}")
    if tape.numel():
        runner.check_tape(call, tape)
    else:
        runner.forward(call, tape := runner.new_tape(call))
    gradients = runner.backward(call, tape, cotangents, tuple(needed))
    return [gradient for gradient in gradients if gradient is not None]


@forward.register_fake
def _forward_shapes(*arguments: Any) -> list[Tensor]:
    call, tape_size = described(*arguments[:_CALL]), arguments[_CALL]
    x, states = call.x, call.split()[2]
    batch: Any = states[0].shape[1] if states else x.shape[1]
    if call.stack.packed and not states:
        batch = torch.library.get_ctx().new_dynamic_size()
    tape = x.new_empty((tape_size,), dtype=call.stack.dtype)
    return [*map(x.new_empty, call.result_shapes(batch)), tape]


@backward.register_fake
def _backward_shapes(*arguments: Any) -> list[Tensor]:
    pairs = zip(described(*arguments[:_CALL]).operands, arguments[-1], strict=True)
    return [tensor.new_empty(tensor.shape) for tensor, needed in pairs if needed]


@register_flop_formula(torch.ops.recurra.forward, get_raw=True)
def _forward_flops(*arguments: Any, out_val: Any) -> int:
    call = described(*arguments[:_CALL])
    return _flops(call, call.stack.schedule)


@register_flop_formula(torch.ops.recurra.backward, get_raw=True)
def _backward_flops(*arguments: Any, out_val: Any) -> int:
    call = described(*arguments[:_CALL])
    return _flops(call, call.stack.backward_schedule(tuple(arguments[-1])))


def _flops(call: LayerCall, schedule: Schedule) -> int:
    """Two for each multiply-add of a matrix product, as PyTorch counts. Padding is counted."""
    per_step = sum(one.step.multiply_adds for one in schedule.passes)
    return 2 * per_step * math.prod(call.x.shape[:-1])


def tape_size(call: LayerCall) -> int:
    """The tape's elements, enough for any lengths and valid for symbolic sizes; 0 for no tape.

    An exported graph keeps no tape: it is mostly run for inference, and perhaps on another CPU.
    """
    if torch.compiler.is_exporting() or context.tracing() or not call.needs_gradients:
        return 0
    if call.stack.packed and call.stack.recompute:  # its checkpoints go by the unknown batch
        return 0
    steps, batch = (call.x.shape[0], 1) if call.stack.packed else call.x.shape[:2]
    is_known = type(steps) is type(batch) is int and call.lengths is None and not call.stack.packed
    if call.stack.has_axes and not is_known:  # so do those of a cell with axes, and by its lengths
        return 0
    return runner.tape_size(call, Extent(steps, batch))


def described(
    description: str, training: bool, history: bool, operands: Sequence[Tensor], *auxiliary: Any
) -> LayerCall:
    stack = stack_for(description, training, history, operands[0], auxiliary[1] is not None)
    return LayerCall(stack, operands, *auxiliary)


def _checked(*arguments: Any) -> LayerCall:
    call = described(*arguments)
    stack, x = call.stack, call.x
    if (device := context.device_type(x)) != stack.device:
        raise ArgumentError(
            f"input is on {device}, but this graph was captured for {stack.device}: "
            f"capture the model again, on {device}"
        )
    dtypes = _GPU_DTYPES if device == "cuda" else (stack.dtype,)
    if x.dtype not in dtypes:
        raise ArgumentError(f"input has dtype {x.dtype}; expected {' or '.join(map(str, dtypes))}")
    if x.dim() != 3 - stack.packed:
        raise ArgumentError(f"input has shape {tuple(x.shape)}; expected {3 - stack.packed} axes")
    return call._replace(extent=check_call(call, has_values=True))
