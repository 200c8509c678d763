"""Checks a call's tensors. Native code trusts what passes here."""

from collections.abc import Sequence

import torch
from torch import Tensor

from recurra.base.checks import checked_lengths, conjugate
from recurra.stack.schedule import Extent
from recurra.torch.execution import context
from recurra.torch.execution.stack import Stack, Timing


class ArgumentError(ValueError, RuntimeError):
    """torch.nn's layers raise one or the other, and callers' handlers must go on working."""


def operand_name(stack: Stack, index: int) -> str:
    if index >= stack.first_state:
        return "hx" if len(stack.initial_ports) == 1 else f"hx[{index - stack.first_state}]"
    if index >= stack.first_weight:
        return stack.operand_ports[index]
    return f"inputs[{list(stack.spec.inputs)[index - 1]!r}]" if index else "input"


def check_operands(stack: Stack, operands: Sequence[Tensor], batch: int | None) -> None:
    """`batch` is None where only the values of `batch_sizes` could tell it."""
    x, count = operands[0], len(operands)
    if count != stack.first_state and count != len(stack.operand_ports):
        raise ArgumentError(f"got {count} tensors; expected {stack.operand_ports}")
    if x.dim() != 3 - stack.packed:
        raise ArgumentError(f"input has shape {tuple(x.shape)}; expected {3 - stack.packed} axes")
    leading, dtype, device = tuple(x.shape)[:-1], x.dtype, x.device
    shapes = [(*leading, width) for width in stack.sequence_sizes] + stack.weight_shapes
    if count > stack.first_state:
        rows = batch if batch is not None else operands[-1].shape[1]
        shapes += [(stack.passes, rows, width) for width in stack.spec.state_sizes]
    for index, tensor in enumerate(operands):
        if not isinstance(tensor, Tensor):
            name = operand_name(stack, index)
            raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
        if tensor.shape != shapes[index]:
            name, shape = operand_name(stack, index), tuple(tensor.shape)
            raise ArgumentError(f"{name} has shape {shape}; expected {shapes[index]}")
        if tensor.dtype is not dtype:
            raise _odd_one(stack, operands, "dtype")
        if tensor.device != device:
            raise _odd_one(stack, operands, "device")


def _odd_one(stack: Stack, operands: Sequence[Tensor], attribute: str) -> ArgumentError:
    values = [getattr(tensor, attribute, None) for tensor in operands]
    given, weights = values[0], set(values[stack.first_weight : stack.first_state])
    if attribute == "dtype" and len(weights) == 1 and given not in weights:
        (own,) = weights  # torch.nn's words, which callers may match on
        return ArgumentError(
            f"RNN input dtype ({given}) does not match weight dtype ({own}). "
            f"Convert input: input.to({own}), or convert model: model.to({given})"
        )
    usual = max(values, key=values.count)
    odd = next(index for index, value in enumerate(values) if value != usual)
    return ArgumentError(
        f"{operand_name(stack, odd)} has {attribute} {values[odd]}, but "
        f"{operand_name(stack, values.index(usual))} has {usual}: "
        f"the input, the states and the parameters must share a {attribute}"
    )


def check_timing(timing: Timing, x: Tensor) -> None:
    """The shapes and dtypes; `checked_extent` reads the values."""
    lengths, batch_sizes, reset, _ = timing
    if batch_sizes is not None:
        if lengths is not None:
            raise ArgumentError("lengths cannot be given with packed input, which has its own")
        if batch_sizes.dim() != 1 or batch_sizes.dtype is not torch.int64:
            raise ArgumentError(f"batch_sizes must be a 1-D int64 tensor, got {batch_sizes!r}")
    if lengths is not None:
        dtype = lengths.dtype
        if (dtype.is_floating_point or dtype.is_complex or dtype is torch.bool) and lengths.numel():
            raise TypeError(f"lengths has dtype {dtype}; expected integers")
        if lengths.shape != x.shape[1:2]:
            raise ArgumentError(
                f"lengths has shape {tuple(lengths.shape)}; expected {tuple(x.shape[1:2])}"
            )
    if reset is not None:
        if reset.dtype is not torch.bool:
            raise TypeError(f"reset has dtype {reset.dtype}; expected torch.bool")
        if reset.shape != x.shape[:-1]:
            raise ArgumentError(
                f"reset has shape {tuple(reset.shape)}; expected {tuple(x.shape[:-1])}"
            )
        if reset.device != x.device:
            raise ArgumentError(f"reset has device {reset.device}, but input has {x.device}")


def checked_extent(timing: Timing, x: Tensor, wait: bool = False) -> Extent:
    """Without `wait`, it leaves out what could be read only by waiting for the GPU that holds x."""
    seed = 0
    if timing.seed is not None and (wait or not _beside_on_gpu(timing.seed, x)):
        seed = int(timing.seed) % 2**64
    if timing.batch_sizes is None:
        steps, batch, _ = x.shape
        if timing.lengths is None or (not wait and _beside_on_gpu(timing.lengths, x)):
            return Extent(steps, batch, None, None, seed)
        lengths = checked_lengths(timing.lengths.numpy(force=True), batch, steps)
        return Extent(steps, batch, lengths, None, seed)
    sizes = timing.batch_sizes.numpy(force=True)
    steps, batch = len(sizes), int(sizes[0]) if len(sizes) else 0
    if steps and (sizes[-1] < 0 or (sizes[1:] > sizes[:-1]).any()):
        raise ArgumentError(f"batch_sizes must not increase or be negative, got {sizes}")
    if batch > len(x) or sizes.sum() != len(x):
        raise ArgumentError(
            f"batch_sizes add up to {sum(sizes.tolist())}; expected {len(x)}, the rows of input"
        )
    return Extent(steps, batch, conjugate(sizes), sizes.cumsum() - sizes, seed)


def _beside_on_gpu(tensor: Tensor, x: Tensor) -> bool:
    return context.device_type(x) == "cuda" and context.device_type(tensor) == "cuda"


def checked_call(stack: Stack, timing: Timing, operands: Sequence[Tensor]) -> Extent:
    """Every check, for tensors that hold real values."""
    x = operands[0]
    if x.dim() != 3 - stack.packed:
        check_operands(stack, operands, None)
    check_timing(timing, x)
    extent = checked_extent(timing, x)
    check_operands(stack, operands, extent.batch)
    return extent


def check_shapes(
    stack: Stack, timing: Timing, operands: Sequence[Tensor]
) -> tuple[int, int] | None:
    """The checks for tensors that hold no values. Gives the steps and the batch, if known."""
    x = operands[0]
    check_operands(stack, operands, x.shape[1] if x.dim() == 3 else None)
    check_timing(timing, x)
    steps, batch = x.shape[:2]
    return (steps, batch) if type(steps) is type(batch) is int and not stack.packed else None


def check_memory(name: str, tensor: Tensor) -> None:
    if tensor.layout is not torch.strided:
        raise TypeError(f"{name} has layout {tensor.layout}; expected a dense tensor")
    if not tensor.data_ptr() and tensor.numel() and not tensor._is_zerotensor():
        raise RuntimeError(f"{name} has no memory: its storage was freed")
