"""Joins the kernels to autograd and to `torch.func`.

First derivatives come from the kernels, which have no second ones. For those the call is run again
in a form that PyTorch can differentiate: its own operator if it has one, or else plain operations.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import is_legacy_batchedtensor

from recurra.base.limits import require_memory
from recurra.torch.execution import batching, choice, context, operators, runner, torch_ops, vendor
from recurra.torch.execution.call import AUXILIARY, LayerCall
from recurra.torch.execution.checks import check_operands
from recurra.torch.execution.stack import Stack, stack_for

Gradients = Sequence[Tensor | None]


def differentiable(call: LayerCall, autocast: bool) -> Sequence[Tensor]:
    """The results of a call on the kernels, by a way that PyTorch's present mode can follow."""
    if call.needs_gradients:
        call = _with_copies(call, autocast)
    if call.extent:
        return _apply_eager(call, *call.operands)
    if context.transforming():
        return _transformed(call.stack, *call.tensors)
    operands, size = list(call.operands), operators.tape_size(call)
    results: Sequence[Tensor] = operators.forward(*call.stack.key, operands, *call.auxiliary, size)
    return results[:-1]


def _with_copies(call: LayerCall, autocast: bool) -> LayerCall:
    """Copies the inputs that a stock layer would let the caller change, as in `x += layer(x)[0]`.

    Autograd forbids writes to the tensors that it has saved. A stock layer allows one wherever it
    happens to save a copy of its input, or nothing.
    """
    sequences, weights, states = call.split()
    stock_saves = (
        not autocast and weights and weights[0].requires_grad and weights[-1].requires_grad
    )
    if stock_saves and all(t.is_contiguous() for t in (*sequences, *states)):
        return call
    if call.extent and call.x.is_cpu:
        require_memory("a copy of the input", call.x.numel() * call.x.itemsize)
    copies = [t if stock_saves and t.is_contiguous() else t.clone() for t in (*sequences, *states)]
    return call._replace(operands=[*copies[: len(sequences)], *weights, *copies[len(sequences) :]])


class Recurra(torch.autograd.Function):
    """The autograd node in eager mode, where an operator's dispatch would outweigh a small layer.

    Users see its name in `grad_fn`.
    """

    @staticmethod
    def forward(ctx: Any, call: LayerCall, *operands: Tensor) -> tuple[Tensor, ...]:
        stack, _, lengths, batch_sizes, reset, seed, extent = call
        # The caller may reuse these two before the backward pass.
        lengths = None if lengths is None else lengths.clone()
        reset = None if reset is None else reset.clone()
        ctx.stack, ctx.rest = stack, (lengths, batch_sizes, reset, seed, extent)
        ctx.save_for_backward(tape := runner.new_tape(call), *operands)
        ctx.set_materialize_grads(False)
        return tuple(runner.forward(call, tape))

    @staticmethod
    @context.never_traced
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        tape, *operands = ctx.saved_tensors
        call = LayerCall(ctx.stack, operands, *ctx.rest)
        return None, *eager_gradients(ctx, call, tape, cotangents)


def eager_gradients(node: Any, call: LayerCall, tape: Tensor, cotangents: Gradients) -> Gradients:
    """The backward pass of an autograd node whose inputs are one other thing, then the operands."""
    needed = node.needs_input_grad[1:]
    plain = context.eager(cotangents) and not _legacy_batched(cotangents)
    if plain and torch.is_grad_enabled() and choice.vendor_differentiates(call):
        return _vendor_gradients(call, cotangents, _awaited(node))
    if not plain or torch.is_grad_enabled():
        return _gradients(call, tape, cotangents, needed)
    # Hooks on saved tensors, and `weight.data = ...`, can have changed what was checked.
    assert call.extent
    check_operands(call, (call.extent.batch,))
    runner.check_tape(call, tape)
    return runner.backward(call, tape, context.unwrapped(cotangents), needed)


def _transformed(stack: Stack, *tensors: Any) -> Sequence[Tensor]:
    size = operators.tape_size(LayerCall.from_tensors(stack, tensors))
    return _apply_forward(stack, size, *tensors)[:-1]


class _Forward(torch.autograd.Function):
    """The forward operator for `torch.func`, which cannot use its registered derivative."""

    @staticmethod
    def forward(stack: Stack, tape_size: int, *tensors: Any) -> tuple[Tensor, ...]:
        call = LayerCall.from_tensors(stack, tensors)
        return tuple(operators.forward(*stack.key, call.operands, *call.auxiliary, tape_size))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        _save(ctx, inputs[0], inputs[2:], output[-1])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        skipped = 2 + AUXILIARY
        return *[None] * skipped, *_resume(ctx, cotangents, ctx.needs_input_grad[skipped:])

    @staticmethod
    def vmap(info: Any, axes: Any, stack: Stack, tape_size: int, *tensors: Any) -> Any:
        function = functools.partial(_transformed, stack)
        if batching.can_fold(stack, axes[2:]):
            results = batching.folded(function, stack, info.batch_size, axes[2:], tensors)
        else:
            results = batching.looped(function, info.batch_size, axes[2:], tensors)
        return (*results, torch.empty(0, device=results[0].device)), (*[0] * len(results), None)


class _Backward(torch.autograd.Function):
    """The backward operator, made differentiable. `tensors` are the call's, then the cotangents."""

    @staticmethod
    def forward(stack: Stack, needed: str, tape: Tensor, *tensors: Any) -> tuple[Tensor, ...]:
        (call, cotangents), flags = _split(stack, tensors), [flag == "y" for flag in needed]
        arguments = *stack.key, call.operands, *call.auxiliary
        return tuple(operators.backward(*arguments, tape, cotangents, flags))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.stack, ctx.needed = inputs[0], [flag == "y" for flag in inputs[1]]
        ctx.save_for_backward(*inputs[3:])

    @staticmethod
    def backward(ctx: Any, *seconds: Tensor) -> tuple[Tensor | None, ...]:
        stack, saved, wanted = ctx.stack, ctx.saved_tensors, ctx.needs_input_grad[3:]
        choice.require_plain_operations(stack, saved[AUXILIARY], "second")

        def first(*tensors: Any) -> Sequence[Tensor]:
            return _plain_gradients(*_split(stack, tensors), ctx.needed)

        return None, None, None, *_spread(_vjp(first, saved, wanted, seconds), wanted)

    @staticmethod
    def vmap(info: Any, axes: Any, *arguments: Any) -> Any:
        results = batching.looped(_apply_backward, info.batch_size, axes, arguments)
        return tuple(results), (0,) * len(results)


_apply_eager: Callable[..., Sequence[Tensor]] = Recurra.apply
_apply_forward: Callable[..., Sequence[Tensor]] = _Forward.apply
_apply_backward: Callable[..., Sequence[Tensor]] = _Backward.apply


def _gradients(
    call: LayerCall, tape: Tensor, cotangents: Gradients, needed: Sequence[bool]
) -> Gradients:
    """First derivatives that can be transformed, or differentiated again."""
    if context.forward_mode() or _legacy_batched(cotangents):
        choice.require_plain_operations(call.stack, call.x, "batched")
        return _spread(_plain_gradients(call, cotangents, needed), needed)
    flags = "".join("y" if need else "n" for need in needed)  # torch.func would look into a list
    return _spread(_apply_backward(call.stack, flags, tape, *call.tensors, *cotangents), needed)


def _awaited(node: Any) -> list[bool]:
    """Which operands' gradients this backward pass uses: `autograd.grad` may want only a few."""

    def awaits(receiver: Any) -> bool:
        try:
            return receiver is not None and torch._C._will_engine_execute_node(receiver)
        except RuntimeError:  # it refuses to answer for the very leaves that were asked for
            return True

    return [awaits(receiver) for receiver, _ in node.next_functions]


def _vendor_gradients(call: LayerCall, cotangents: Gradients, needed: Sequence[bool]) -> Gradients:
    """Each operand gets an alias, so that these are partial derivatives even if two are tied."""
    aliases = [tensor.view_as(tensor) for tensor in call.operands]
    with torch.autocast("cpu", enabled=False):
        results = vendor.run(call._replace(operands=aliases))
        pairs = [(r, c) for r, c in zip(results, cotangents, strict=True) if c is not None]
        if not pairs or not any(needed):
            return [None] * len(aliases)
        (outputs, given), wanted = zip(*pairs, strict=True), [*itertools.compress(aliases, needed)]
        found = torch.autograd.grad(outputs, wanted, given, create_graph=True, allow_unused=True)
    return _spread(found, needed)


def _plain_gradients(
    call: LayerCall, cotangents: Gradients, needed: Sequence[bool]
) -> Sequence[Tensor]:
    def forward(*operands: Tensor) -> Sequence[Tensor]:
        return torch_ops.run(call._replace(operands=operands))

    with torch.autocast(call.x.device.type, enabled=False):
        return _vjp(forward, call.operands, needed, cotangents)


def _vjp(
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
    """The values at the wanted places, and None at the others."""
    remaining = iter(values)
    return [next(remaining) if want else None for want in wanted]


def _split(stack: Stack, tensors: Sequence[Any]) -> tuple[LayerCall, Gradients]:
    count = len(stack.result_ports)
    return LayerCall.from_tensors(stack, tensors[:-count]), tensors[-count:]


def _legacy_batched(cotangents: Gradients) -> bool:
    return any(c is not None and is_legacy_batchedtensor(c) for c in cotangents)


def _save(ctx: Any, stack: Stack, tensors: Sequence[Any], tape: Tensor) -> None:
    ctx.stack = stack
    ctx.mark_non_differentiable(tape)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(tape, *tensors)


def _resume(ctx: Any, cotangents: Gradients, needed: Sequence[bool]) -> Gradients:
    tape, *tensors = ctx.saved_tensors
    return _gradients(LayerCall.from_tensors(ctx.stack, tensors), tape, cotangents[:-1], needed)


def _setup_operator(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    description, training, history, operands, lengths, batch_sizes, reset, seed, _ = inputs
    stack = stack_for(description, training, history, operands[0], batch_sizes is not None)
    _save(ctx, stack, (lengths, batch_sizes, reset, seed, *operands), output[-1])


def _differentiate_operator(ctx: Any, cotangents: Gradients) -> tuple[Any, ...]:
    gradients = _resume(ctx, cotangents, ctx.needs_input_grad[3])
    return None, None, None, list(gradients), *[None] * AUXILIARY, None


def _transform_operator(*arguments: Any) -> list[Tensor]:
    """The operator under `torch.func`, as in an exported graph. It gives no tape."""
    call = operators.described(*arguments[:-1])
    if context.forward_mode() or context.functionalizing():
        choice.require_plain_operations(call.stack, call.x, "transform")
        results: Sequence[Tensor] = torch_ops.run(call)
    else:
        results = _transformed(call.stack, *call.tensors)
    return [*results, torch.empty(0, dtype=call.stack.dtype, device=call.x.device)]


operators.forward.register_autograd(_differentiate_operator, setup_context=_setup_operator)
torch.library.impl("recurra::forward", "FuncTorchDynamicLayerFrontMode", _transform_operator)
