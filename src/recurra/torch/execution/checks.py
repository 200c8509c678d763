"""Checks a call's tensors, in the layout that the caller gave. Native code trusts what passes."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from recurra.base.checks import checked_lengths, conjugate
from recurra.stack.schedule import Extent
from recurra.torch.execution import context
from recurra.torch.execution.call import LayerCall
from recurra.torch.execution.errors import ArgumentError
from recurra.torch.execution.stack import Stack


def check_call(
    call: LayerCall, has_values: bool, batch_first: bool = False, order: Tensor | None = None
) -> Extent | None:
    """Makes every check. Gives the call's extent if its tensors hold values that can be read.

    `order` is the `sorted_indices` of packed input.
    """
    shape, width, packed = call.x.shape, call.stack.spec.input_size, call.stack.packed
    if len(shape) not in ((2,) if packed else (2, 3)) or shape[-1] != width:
        axes = "batch, steps" if batch_first else "steps, batch"
        expected = f"(total, {width})" if packed else f"({axes}, {width}) or (steps, {width})"
        raise ArgumentError(f"input has shape {tuple(shape)}; expected {expected}")
    if call.reset is not None:
        _check_reset(call.reset, call.x)
    rows: tuple[int, ...]
    if call.batch_sizes is not None:
        if call.lengths is not None:
            raise ArgumentError("lengths cannot be given with packed input, which has its own")
        extent = _packed_extent(call.batch_sizes, len(call.x) if has_values else None)
        if extent and order is not None and order.shape != (extent.batch,):
            raise ArgumentError(
                f"sorted_indices has shape {tuple(order.shape)}; expected ({extent.batch},)"
            )
        # With no values to read, the states need only agree with each other.
        witness = call.operands[call.stack.fixed[0] if call.stack.fixed else -1]
        known = witness.shape[1:2] if order is None else order.shape
        rows = (extent.batch,) if extent else tuple(known)
    else:
        rows = () if len(shape) == 2 else (shape[0 if batch_first else 1],)
        steps, batch = shape[1 if rows and batch_first else 0], rows[0] if rows else 1
        if call.lengths is not None:
            _check_lengths(call.lengths, batch)
        extent = _padded_extent(call, steps, batch) if has_values else None
    check_operands(call, rows)
    return extent


def check_operands(call: LayerCall, rows: tuple[int, ...]) -> None:
    """Checks shapes, dtypes and devices. `rows` is `(batch,)`, or `()` for unbatched input."""
    stack, operands, x = call.stack, call.operands, call.x
    if len(operands) != stack.first_state and len(operands) != len(stack.operand_ports):
        raise ArgumentError(f"got {len(operands)} tensors; expected {stack.operand_ports}")
    leading, dtype, device = tuple(x.shape)[:-1], x.dtype, x.device
    shapes = [(*leading, width) for width in stack.sequence_sizes] + stack.weight_shapes
    shapes += [(stack.passes, *rows, width) for width in stack.spec.state_sizes]
    for index in stack.fixed:
        shapes[index] = (1, *rows, stack.sequence_sizes[index])
    for index, tensor in enumerate(operands):
        if not isinstance(tensor, Tensor):
            name = _operand_name(stack, index)
            raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
        if tensor.shape != shapes[index]:
            is_weight = stack.first_weight <= index < stack.first_state
            raise ArgumentError(
                f"{_operand_name(stack, index)} has shape {tuple(tensor.shape)}; expected "
                f"{shapes[index]}{'' if is_weight else f' for input of shape {tuple(x.shape)}'}"
            )
        if tensor.dtype is not dtype:
            raise _odd_one(stack, operands, "dtype")
        if tensor.device != device:
            raise _odd_one(stack, operands, "device")


def check_memory(name: str, tensor: Tensor) -> None:
    if tensor.layout is not torch.strided:
        raise TypeError(f"{name} has layout {tensor.layout}; expected a dense tensor")
    if not tensor.data_ptr() and tensor.numel() and not tensor._is_zerotensor():
        raise RuntimeError(f"{name} has no memory: its storage was freed")


def _operand_name(stack: Stack, index: int) -> str:
    if index >= stack.first_state:
        return "hx" if len(stack.initial_ports) == 1 else f"hx[{index - stack.first_state}]"
    if index >= stack.first_weight:
        return stack.operand_ports[index]
    return f"inputs[{list(stack.spec.inputs)[index - 1]!r}]" if index else "input"


def _odd_one(stack: Stack, operands: Sequence[Tensor], attribute: str) -> ArgumentError:
    """The error for operands that differ in `attribute`. It names the one in the minority."""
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
        f"{_operand_name(stack, odd)} has {attribute} {values[odd]}, but "
        f"{_operand_name(stack, values.index(usual))} has {usual}: "
        f"the input, the states and the parameters must share a {attribute}"
    )


def _check_reset(reset: Tensor, x: Tensor) -> None:
    if reset.dtype is not torch.bool:
        raise TypeError(f"reset has dtype {reset.dtype}; expected torch.bool")
    if reset.shape != x.shape[:-1]:
        raise ArgumentError(f"reset has shape {tuple(reset.shape)}; expected {tuple(x.shape[:-1])}")
    if reset.device != x.device:
        raise ArgumentError(f"reset has device {reset.device}, but input has {x.device}")


def _check_lengths(lengths: Tensor, batch: int) -> None:
    dtype = lengths.dtype
    if (dtype.is_floating_point or dtype.is_complex or dtype is torch.bool) and lengths.numel():
        raise TypeError(f"lengths has dtype {dtype}; expected integers")
    if lengths.shape != (batch,):
        raise ArgumentError(f"lengths has shape {tuple(lengths.shape)}; expected ({batch},)")


def _padded_extent(call: LayerCall, steps: int, batch: int) -> Extent:
    """Lengths that lie beside x on a GPU are left out, since reading them would wait for it."""
    lengths = call.lengths
    if lengths is None or context.device_type(lengths) == context.device_type(call.x) == "cuda":
        return Extent(steps, batch)
    return Extent(steps, batch, checked_lengths(lengths.numpy(force=True), batch, steps))


def _packed_extent(batch_sizes: Tensor, total: int | None) -> Extent | None:
    """`total` is the number of rows of x, or None if no value can be read."""
    if batch_sizes.dim() != 1 or batch_sizes.dtype is not torch.int64:
        raise ArgumentError(f"batch_sizes must be a 1-D int64 tensor, got {batch_sizes!r}")
    if total is None:
        return None
    listed = batch_sizes.tolist()  # for a short call, NumPy's reductions would cost more
    steps, batch = len(listed), listed[0] if listed else 0
    if steps and (listed[-1] < 0 or listed != sorted(listed, reverse=True)):
        raise ArgumentError(f"batch_sizes must not increase or be negative, got {batch_sizes}")
    if sum(listed) != total:
        raise ArgumentError(
            f"batch_sizes add up to {sum(listed)}; expected {total}, the rows of input"
        )
    sizes = np.array(listed, np.int64)
    return Extent(steps, batch, conjugate(sizes), sizes.cumsum() - sizes)
