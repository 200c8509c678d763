"""Chooses what runs a call: our kernels, PyTorch's own, or plain PyTorch operations."""

from collections.abc import Sequence

import torch
from torch import Tensor

from recurra.torch import context, derivatives, lowered, native, operators, stock
from recurra.torch.checks import ArgumentError, check_operands, check_timing, checked_call
from recurra.torch.stack import Stack, Timing, stack_for

_HALVES = (torch.float16, torch.bfloat16)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def run(
    description: str,
    training: bool,
    history: bool,
    operands: Sequence[Tensor],
    lengths: Tensor | None = None,
    batch_sizes: Tensor | None = None,
    reset: Tensor | None = None,
) -> Sequence[Tensor]:
    """The results of a call; `recurra.torch.stack` has the order of the tensors."""
    x = operands[0]
    stack = stack_for(description, training, history, x, batch_sizes is not None)
    seed = torch.randint(2**63 - 1, (), device="cpu") if stack.random else None
    timing = Timing(lengths, batch_sizes, reset, seed)
    if context.autocasting() and x.dtype is not torch.float64 and x.is_floating_point():
        device = x.device.type
        if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
            return _autocast(stack, timing, operands, device)
    return _run(stack, timing, operands)


def _run(stack: Stack, timing: Timing, operands: Sequence[Tensor]) -> Sequence[Tensor]:
    x = operands[0]
    eager = context.eager((*operands, *timing))
    if eager and x.is_cpu and x.dtype is stack.dtype:
        extent = checked_call(stack, timing, operands)
        if not torch.is_grad_enabled() or not any(tensor.requires_grad for tensor in operands):
            return native.forward(stack, extent, timing.reset, operands)
        if extent.steps == 1 and extent.batch and stock.trains_one_step_faster(stack, timing):
            stack.report("PyTorch's own kernels", "they are the faster to train a single step")
            return stock.run(stack, timing, operands)
        return derivatives.eager((stack, timing, extent), *operands)

    _check(stack, timing, operands, values=eager and not x.is_meta)
    if not x.is_cpu:
        return _foreign(stack, timing, operands, f"there are no kernels for {x.device.type}")
    if x.is_complex():
        return _foreign(stack, timing, operands, "there are no kernels for complex numbers")
    if torch.onnx.is_in_onnx_export():
        return _foreign(stack, timing, operands, "it is being exported to ONNX")
    if context.tracing() and timing.lengths is None and not stock.obstacle(stack, timing):
        return _foreign(stack, timing, operands, "it is being traced")
    if x.dtype in _HALVES:
        return [r.to(x.dtype) for r in _run(stack, timing, [t.float() for t in operands])]
    if context.forward_mode() or context.functionalizing():
        reason = "it is under forward-mode AD or torch.func.functionalize"
        stack.report("plain PyTorch operations", reason, slow=True)
        return lowered.run(stack, timing, operands)
    if context.transforming():
        return derivatives.transformed(stack, *timing, *operands)
    size = operators.tape_size(stack, operands)
    results: Sequence[Tensor] = operators.forward(*stack.key, list(operands), *timing, size)
    return results[:-1]


def _check(stack: Stack, timing: Timing, operands: Sequence[Tensor], values: bool) -> None:
    x = operands[0]
    if not (x.is_floating_point() or x.is_complex()) or x.element_size() < 2:
        raise ArgumentError(f"input has dtype {x.dtype}; expected a float of 16 bits or more")
    if values:
        checked_call(stack, timing, operands)
    else:
        check_operands(stack, operands, x.shape[1] if x.dim() == 3 else None)
        check_timing(timing, x)


def _foreign(
    stack: Stack, timing: Timing, operands: Sequence[Tensor], reason: str
) -> Sequence[Tensor]:
    lacking = stock.obstacle(stack, timing)
    if not lacking and not context.tracing() and 0 in operands[0].shape:
        lacking = "empty input"
    if not lacking:
        stack.report("PyTorch's own kernels", reason)
        return stock.run(stack, timing, operands)
    reason += f", and PyTorch's own kernels do not take {lacking}"
    stack.report("plain PyTorch operations", reason, slow=True)
    return lowered.run(stack, timing, operands)


def _autocast(
    stack: Stack, timing: Timing, operands: Sequence[Tensor], device: str
) -> Sequence[Tensor]:
    """One rule: the results have the autocast dtype. On the CPU the work is done in float32."""
    dtype = torch.get_autocast_dtype(device)
    operands = [t.float() if getattr(t, "dtype", None) in _HALVES else t for t in operands]
    with torch.autocast(device, dtype, enabled=device != "cpu"):
        return [result.to(dtype) for result in _run(stack, timing, operands)]
