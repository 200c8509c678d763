"""Takes a call to the back end that the dispatch table names."""

from collections.abc import Sequence

import torch
from torch import Tensor

from recurra.stack.schedule import Extent
from recurra.torch.execution import choice, context, derivatives, operators, torch_ops, vendor
from recurra.torch.execution.checks import ArgumentError, check_shapes, checked_call, checked_extent
from recurra.torch.execution.kernels import kernels_of
from recurra.torch.execution.stack import Stack, Timing, stack_for

_HALVES = (torch.float16, torch.bfloat16)
_COMPLEX = (torch.complex32, torch.complex64, torch.complex128)
_DTYPES = frozenset({torch.float32, torch.float64, *_HALVES, *_COMPLEX})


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
    """The results of a call; `recurra.torch.execution.stack` has the order of the tensors."""
    x = operands[0]
    stack = stack_for(description, training, history, x, batch_sizes is not None)
    timing = Timing(lengths, batch_sizes, reset)
    if context.autocasting() and x.dtype is not torch.float64 and x.is_floating_point():
        device = x.device.type
        if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
            return _autocast(stack, timing, operands, device)
    return _run(stack, timing, operands, x.dtype)


def _run(
    stack: Stack, timing: Timing, operands: Sequence[Tensor], dtype: torch.dtype
) -> Sequence[Tensor]:
    """`dtype` is that of the operands, unless autocast is on for them."""
    x = operands[0]
    if dtype not in _DTYPES:
        raise ArgumentError(f"input has dtype {dtype}; expected a float of 16 bits or more")
    eager = context.eager((*operands, *timing))
    extent = checked_call(stack, timing, operands) if eager and not x.is_meta else None
    size = check_shapes(stack, timing, operands) if extent is None else extent[:2]
    backend = choice.backend(stack, timing, operands, dtype, size, eager)
    if extent and timing.lengths is not None and extent.lengths is None and backend != "cuda":
        checked_extent(timing, x, wait=True)  # only our CUDA kernels check them on the GPU
    if backend == "vendor":
        return vendor.run(stack, timing, operands)

    if stack.random:
        seed = torch.randint(2**63 - 1, (), device=x.device if backend == "cuda" else "cpu")
        timing = timing._replace(seed=seed)
        if extent and backend != "cuda":
            extent = extent._replace(seed=int(seed))
    if backend == "cuda":
        stack, working = stack.on_gpu, dtype
    else:
        working = x.dtype if x.is_complex() else stack.dtype
    cast = operands if x.dtype is working else [tensor.to(working) for tensor in operands]
    if backend == "torch_ops":
        results: Sequence[Tensor] = torch_ops.run(stack, timing, cast)
    else:
        results = _on_kernels(stack, timing, cast, extent)
    return results if dtype is working else [result.to(dtype) for result in results]


def _on_kernels(
    stack: Stack, timing: Timing, operands: Sequence[Tensor], extent: Extent | None
) -> Sequence[Tensor]:
    """There is an extent unless PyTorch is watching the call."""
    if extent:
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in operands):
            return derivatives.eager((stack, timing, extent), *operands)
        return kernels_of(stack).forward(stack, extent, timing, operands)
    if context.transforming():
        return derivatives.transformed(stack, *timing, *operands)
    size = operators.tape_size(stack, operands)
    results: Sequence[Tensor] = operators.forward(*stack.key, list(operands), *timing, size)
    return results[:-1]


def _autocast(
    stack: Stack, timing: Timing, operands: Sequence[Tensor], device: str
) -> Sequence[Tensor]:
    """One rule: the results have the autocast dtype. On the CPU the work is done in float32."""
    dtype, on_cpu = torch.get_autocast_dtype(device), context.device_type(operands[0]) == "cpu"
    operands = [t.float() if getattr(t, "dtype", None) in _HALVES else t for t in operands]
    lowers = not on_cpu and stack.dtype is torch.float32
    with torch.autocast(device, dtype, enabled=lowers):
        results = _run(stack, timing, operands, dtype if lowers else torch.float32)
        return [result.to(dtype) for result in results]
