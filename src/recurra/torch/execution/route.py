"""The general path of a call: checks it, makes it time-major, and runs the chosen back end."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from recurra.backends.dispatch.request import Rounding
from recurra.base.checks import checked_lengths
from recurra.torch.execution import (
    choice,
    context,
    derivatives,
    rounding,
    runner,
    torch_ops,
    vendor,
)
from recurra.torch.execution.call import LayerCall
from recurra.torch.execution.checks import check_call
from recurra.torch.execution.description import permitting
from recurra.torch.execution.errors import ArgumentError
from recurra.torch.execution.stack import stack_for

Packing = tuple[Tensor, Tensor | None, Tensor | None]  # a PackedSequence without its data
HALVES = (torch.float16, torch.bfloat16)
_COMPLEX = (torch.complex32, torch.complex64, torch.complex128)
_DTYPES = frozenset({torch.float32, torch.float64, *HALVES, *_COMPLEX})


class _Layout(NamedTuple):
    """Converts between the caller's axes and the kernels' `[steps, batch, width]`."""

    time_major: bool
    unbatched: bool

    def to_time_major(self, tensor: Tensor) -> Tensor:
        if self.unbatched:
            return tensor.unsqueeze(1)
        return tensor if self.time_major else tensor.transpose(0, 1)

    def from_time_major(self, tensor: Tensor) -> Tensor:
        return tensor.squeeze(1) if self.unbatched else self.to_time_major(tensor)

    def batched(self, state: Tensor, order: Tensor | None) -> Tensor:
        if self.unbatched:
            return state.unsqueeze(1)
        return state if order is None else state.index_select(1, order)

    def as_given(self, state: Tensor, inverse: Tensor | None) -> Tensor:
        return state.squeeze(1) if self.unbatched else self.batched(state, inverse)


_TIME_MAJOR = _Layout(time_major=True, unbatched=False)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
@context.never_traced
def run(
    description: str,
    training: bool,
    history: bool,
    batch_first: bool,
    operands: Sequence[Tensor],
    lengths: Tensor | None = None,
    reset: Tensor | None = None,
    packing: Packing | None = None,
) -> Sequence[Tensor]:
    """The results of a call, in the layout of its operands. `LayerCall` has their order."""
    x, (batch_sizes, order, inverse) = operands[0], packing or (None, None, None)
    if x.dtype not in _DTYPES:
        raise ArgumentError(f"input has dtype {x.dtype}; expected a float of 16 bits or more")
    if autocast := context.autocast_dtype(x):
        operands = [t.float() if getattr(t, "dtype", None) in HALVES else t for t in operands]
    if allowed := rounding.allowed(x, autocast):
        description = permitting(description, allowed.precision)
    stack = stack_for(description, training, history, x, packing is not None)
    if eager := context.eager(tensors := (lengths, batch_sizes, reset, *operands)):
        lengths, batch_sizes, reset, *operands = context.unwrapped(tensors)
    call = LayerCall(stack, operands, lengths, batch_sizes, reset)
    extent = check_call(call, eager and not x.is_meta, batch_first, order)

    if order is not None and not extent and len(operands) == stack.first_state:
        # With states, a compiler knows the batch, which otherwise only `batch_sizes` could tell.
        operands = [*operands, *stack.initial_states(operands[0], order.shape[0])]
        call = call._replace(operands=operands)
    layout = _Layout(stack.packed or not batch_first, not stack.packed and x.dim() == 2)
    if layout != _TIME_MAJOR or order is not None:
        sequences, weights, states = call.split()
        states = [layout.batched(state, order) for state in states]
        sequences = [
            layout.batched(each, order) if k in stack.fixed else layout.to_time_major(each)
            for k, each in enumerate(sequences)
        ]
        operands = [*sequences, *weights, *states]
        reset = None if reset is None else layout.to_time_major(reset)
    call = LayerCall(stack, operands, lengths, batch_sizes, reset, None, extent)

    results = (_autocast if autocast else _dispatch)(call, autocast, eager, allowed)

    if history:
        first = 1 + len(stack.initial_ports)
        histories = [torch.unflatten(each, -1, (stack.passes, -1)) for each in results[first:]]
        results = [*results[:first], *histories]
    if layout == _TIME_MAJOR and inverse is None:
        return results
    return [
        layout.from_time_major(result) if stack.is_per_step(k) else layout.as_given(result, inverse)
        for k, result in enumerate(results)
    ]


def _dispatch(
    call: LayerCall, autocast: torch.dtype | None, eager: bool, allowed: Rounding | None
) -> Sequence[Tensor]:
    """Under autocast, `autocast` is the dtype to compute in."""
    stack, x, extent = call.stack, call.x, call.extent
    dtype = autocast or x.dtype
    backend = choice.backend(call, dtype, eager, allowed)
    if extent and call.lengths is not None and extent.lengths is None and backend != "cuda":
        # They lie on a GPU, and only our CUDA kernels check them there.
        checked_lengths(call.lengths.numpy(force=True), extent.batch, extent.steps)
    if backend == "vendor":
        if (
            autocast
            and allowed
            and choice.stock_advantage(stack, choice.size_of(call), False, allowed)
        ):
            return _stock_in_bfloat16(call, eager)
        return vendor.run(call)

    if stack.random:
        device = x.device if backend == "cuda" else "cpu"
        call = call._replace(seed=torch.randint(2**63 - 1, (), device=device))
    if backend == "cuda":
        call, working = call._replace(stack=stack.on_gpu), dtype
    else:
        working = x.dtype if x.is_complex() else stack.dtype
    if x.dtype is not working:
        call = call._replace(operands=[tensor.to(working) for tensor in call.operands])
    results: Sequence[Tensor]
    if backend == "torch_ops":
        results = torch_ops.run(call)
    elif extent and not call.needs_gradients:
        results = runner.forward(call)
    else:
        results = derivatives.differentiable(call, autocast is not None)
    return results if dtype is working else [result.to(dtype) for result in results]


def _stock_in_bfloat16(call: LayerCall, eager: bool) -> Sequence[Tensor]:
    """Autocast does not reach into an operator of a compiled graph, so there operands are cast."""
    if context.compiling_kernels():
        return vendor.run(call._replace(operands=[t.bfloat16() for t in call.operands]))
    with torch.autocast("cpu", torch.bfloat16, enabled=eager):
        return vendor.run(call)


def _autocast(
    call: LayerCall, dtype: Any, eager: bool, allowed: Rounding | None
) -> Sequence[Tensor]:
    """One rule: the results have the autocast dtype. Our CPU kernels take float32 operands."""
    lowers = context.device_type(call.x) != "cpu" and call.stack.dtype is torch.float32
    if eager and not lowers:  # the same switch, without the cost that shows in a small call
        switch: Any = torch._C._DisableAutocast()
    else:
        switch = torch.autocast(call.x.device.type, dtype, enabled=lowers)
    with switch:
        results = _dispatch(call, dtype if lowers else torch.float32, eager, allowed)
        return [result.to(dtype) for result in results]
