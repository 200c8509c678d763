"""Joins the kernels to autograd.

First derivatives always come from the kernels. Only when one of them is itself differentiated
is the call run again as plain PyTorch operations.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import is_legacy_batchedtensor

from recurra.stack.schedule import Extent
from recurra.torch.execution import batching, choice, context, operators, torch_ops
from recurra.torch.execution.checks import check_operands
from recurra.torch.execution.kernels import check_tape, kernels_of, tape_for
from recurra.torch.execution.stack import Stack, Timing, stack_for

Gradients = Sequence[Tensor | None]
_TIMING = len(Timing._fields)


class _Eager(torch.autograd.Function):
    """Bypasses the operators, whose dispatch costs more than a small layer does."""

    @staticmethod
    def forward(
        ctx: Any, call: tuple[Stack, Timing, Extent], *operands: Tensor
    ) -> tuple[Tensor, ...]:
        stack, timing, extent = call
        if timing.lengths is not None or timing.reset is not None:  # the caller may reuse them
            timing = Timing(*(None if each is None else each.clone() for each in timing))
        ctx.call = stack, timing, extent
        tape = tape_for(stack, operands[0], extent)
        ctx.save_for_backward(tape, *operands)
        ctx.set_materialize_grads(False)
        return tuple(kernels_of(stack).forward(stack, extent, timing, operands, tape))

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        (stack, timing, extent), (tape, *operands) = ctx.call, ctx.saved_tensors
        needed = ctx.needs_input_grad[1:]
        direct = not torch.is_grad_enabled() and context.eager(cotangents)
        if not direct or _legacy_batched(cotangents):
            return None, *_gradients(stack, timing, operands, tape, cotangents, needed)
        check_operands(stack, operands, extent.batch)  # `weight.data = ...` goes unnoticed
        check_tape(stack, operands[0], tape, extent)
        return None, *kernels_of(stack).backward(
            stack, extent, timing, operands, tape, cotangents, needed
        )


def transformed(stack: Stack, *arguments: Any) -> Sequence[Tensor]:
    """A call under `torch.func`. `arguments` are the timing, then the operands."""
    size = operators.tape_size(stack, arguments[_TIMING:])
    return _apply_forward(stack, size, *arguments)[:-1]


class _Forward(torch.autograd.Function):
    """`torch.func` cannot use the derivative that is registered with an operator."""

    @staticmethod
    def forward(stack: Stack, tape_size: int, *arguments: Any) -> tuple[Tensor, ...]:
        timing, operands = arguments[:_TIMING], arguments[_TIMING:]
        return tuple(operators.forward(*stack.key, operands, *timing, tape_size))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        _save(ctx, inputs[0], inputs[2:], output[-1])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        skipped = 2 + _TIMING
        return *[None] * skipped, *_resume(ctx, cotangents, ctx.needs_input_grad[skipped:])

    @staticmethod
    def vmap(info: Any, axes: Any, stack: Stack, tape_size: int, *arguments: Any) -> Any:
        call = functools.partial(transformed, stack)
        if batching.can_fold(stack, axes[2:]):
            results = batching.folded(call, stack, info.batch_size, axes[2:], arguments)
        else:
            results = batching.looped(call, info.batch_size, axes[2:], arguments)
        return (*results, torch.empty(0, device=results[0].device)), (*[0] * len(results), None)


class _Backward(torch.autograd.Function):
    """`arguments` are the timing, the operands, then the cotangents."""

    @staticmethod
    def forward(stack: Stack, needed: str, tape: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
        timing, (operands, cotangents) = arguments[:_TIMING], _halves(stack, arguments[_TIMING:])
        flags = [flag == "y" for flag in needed]
        return tuple(operators.backward(*stack.key, operands, *timing, tape, cotangents, flags))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.stack, ctx.needed = inputs[0], [flag == "y" for flag in inputs[1]]
        ctx.save_for_backward(*inputs[3:])

    @staticmethod
    def backward(ctx: Any, *seconds: Tensor) -> tuple[Tensor | None, ...]:
        stack, saved, skipped = ctx.stack, ctx.saved_tensors, 3 + _TIMING
        choice.require_plain_operations(stack, saved[_TIMING], "second")

        def first(*tensors: Any) -> Sequence[Tensor]:
            timing = Timing(*saved[:_TIMING])
            return _lowered_gradients(stack, timing, *_halves(stack, tensors), ctx.needed)

        wanted = ctx.needs_input_grad[skipped:]
        return *[None] * skipped, *_spread(_pull(first, saved[_TIMING:], wanted, seconds), wanted)

    @staticmethod
    def vmap(info: Any, axes: Any, *arguments: Any) -> Any:
        results = batching.looped(_apply_backward, info.batch_size, axes, arguments)
        return tuple(results), (0,) * len(results)


eager: Callable[..., Sequence[Tensor]] = _Eager.apply
_apply_forward: Callable[..., Sequence[Tensor]] = _Forward.apply
_apply_backward: Callable[..., Sequence[Tensor]] = _Backward.apply


def _gradients(
    stack: Stack,
    timing: Timing,
    operands: Sequence[Tensor],
    tape: Tensor,
    cotangents: Gradients,
    needed: Sequence[bool],
) -> Gradients:
    if context.forward_mode() or _legacy_batched(cotangents):
        choice.require_plain_operations(stack, operands[0], "batched")
        return _spread(_lowered_gradients(stack, timing, operands, cotangents, needed), needed)
    flags = "".join("y" if need else "n" for need in needed)  # torch.func would look into a list
    return _spread(_apply_backward(stack, flags, tape, *timing, *operands, *cotangents), needed)


def _lowered_gradients(
    stack: Stack,
    timing: Timing,
    operands: Sequence[Tensor],
    cotangents: Gradients,
    needed: Sequence[bool],
) -> Sequence[Tensor]:
    with torch.autocast(operands[0].device.type, enabled=False):
        return _pull(lambda *each: torch_ops.run(stack, timing, each), operands, needed, cotangents)


def _pull(
    function: Callable[..., Sequence[Tensor]],
    tensors: Sequence[Any],
    wanted: Sequence[bool],
    cotangents: Gradients,
) -> Sequence[Tensor]:
    """The gradients of the wanted tensors, as partial derivatives even if two are the same."""

    def of_wanted(*chosen: Tensor) -> tuple[Tensor, ...]:
        pairs = zip(_spread(chosen, wanted), tensors, strict=True)
        return tuple(function(*(old if new is None else new for new, old in pairs)))

    results, pullback, *_ = torch.func.vjp(of_wanted, *itertools.compress(tensors, wanted))
    pairs = zip(cotangents, results, strict=True)
    return tuple(pullback(tuple(torch.zeros_like(r) if c is None else c for c, r in pairs)))


def _spread(values: Sequence[Tensor], wanted: Sequence[bool]) -> Gradients:
    remaining = iter(values)
    return [next(remaining) if want else None for want in wanted]


def _halves(stack: Stack, tensors: Sequence[Any]) -> tuple[Sequence[Tensor], Gradients]:
    count = len(stack.result_ports)
    return tensors[:-count], tensors[-count:]


def _legacy_batched(cotangents: Gradients) -> bool:
    return any(c is not None and is_legacy_batchedtensor(c) for c in cotangents)


def _save(ctx: Any, stack: Stack, arguments: Sequence[Any], tape: Tensor) -> None:
    ctx.stack = stack
    ctx.mark_non_differentiable(tape)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(tape, *arguments)


def _resume(ctx: Any, cotangents: Gradients, needed: Sequence[bool]) -> Gradients:
    tape, *arguments = ctx.saved_tensors
    timing, operands = Timing(*arguments[:_TIMING]), arguments[_TIMING:]
    return _gradients(ctx.stack, timing, operands, tape, cotangents[:-1], needed)


def _setup_operator(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    description, training, history, operands, *timing, _ = inputs
    packed = Timing(*timing).batch_sizes is not None
    stack = stack_for(description, training, history, operands[0], packed)
    _save(ctx, stack, (*timing, *operands), output[-1])


def _differentiate_operator(ctx: Any, cotangents: Gradients) -> tuple[Any, ...]:
    gradients = _resume(ctx, cotangents, ctx.needs_input_grad[3])
    return None, None, None, list(gradients), *[None] * _TIMING, None


operators.forward.register_autograd(_differentiate_operator, setup_context=_setup_operator)
