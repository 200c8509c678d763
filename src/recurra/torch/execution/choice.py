"""Chooses a call's back end through `backends.dispatch`, and logs or explains the choice."""

import contextvars
import functools
import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from recurra.backends import dispatch
from recurra.backends.dispatch import bfloat16, gpu, table
from recurra.backends.dispatch.request import Request, Rounding, Tensors
from recurra.backends.dispatch.vendor import TINY_STEPS
from recurra.backends.interface import CannotRun, Choice, Explanation
from recurra.stack.schedule import Extent
from recurra.stack.spec import checked_fill
from recurra.torch.execution import context
from recurra.torch.execution.call import LayerCall
from recurra.torch.execution.context import allows_tf32, dtype_name
from recurra.torch.execution.host import threads
from recurra.torch.execution.stack import Stack, stack_for

logger = logging.getLogger("recurra")
_FOREIGN = {"vendor": "PyTorch's own kernels", "torch_ops": "plain PyTorch operations"}
_ARGUMENTS = ("lengths", "reset", "packed", "all_states", "recompute")
_VENDORS_CHOICE = Choice("auto", "PyTorch chooses it")
Place = tuple[str, int, bool]  # the type and the index of a device, and whether it may use TF32
listener: contextvars.ContextVar[list[Explanation] | None]
listener = contextvars.ContextVar("explanations", default=None)


class Chosen(NamedTuple):
    backend: str
    request: Request


def explain(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Explanation]:
    """Calls `model(*args, **kwargs)`, and says what ran each recurrent call in it, and why."""
    explanations: list[Explanation] = []
    token = listener.set(explanations)
    try:
        model(*args, **kwargs)
    finally:
        listener.reset(token)
    return explanations


def size_of(call: LayerCall) -> tuple[int, int] | None:
    """The steps and the batch, unless they are a compiler's symbols."""
    if call.extent or call.stack.packed:
        return call.extent and call.extent[:2]
    steps, batch, _ = call.x.shape
    return (steps, batch) if type(steps) is type(batch) is int else None


def backend(call: LayerCall, dtype: torch.dtype, eager: bool, rounding: Rounding | None) -> str:
    """The name of the back end for a checked call. `dtype` is the input's, or autocast's."""
    given = call.lengths is not None, call.reset is not None
    watching = () if eager else (context.watcher(), torch.compiler.is_compiling())
    facts = size_of(call), call.needs_gradients, given, watching, False, rounding
    chosen = ask(call.stack, place(call.x), dtype, *facts)
    if listener.get() is not None:
        tell(call.stack, chosen)
    return chosen.backend


@functools.lru_cache(maxsize=1024)
def stock_advantage(
    stack: Stack, size: tuple[int, int] | None, single_step: bool, rounding: Rounding
) -> str | None:
    """Why PyTorch's bfloat16 products should run a call of a stock layer or cell, if they do."""
    facts = size, False, (False, False), (), single_step, rounding
    request = _request(stack, ("cpu", 0, False), torch.float32, *facts)
    assert request.tensors
    return bfloat16.advantage(request, request.tensors)


def leaves_to_stock(
    description: str, training: bool, batch_first: bool, x: Any, batch_sizes: Any, weight: Any
) -> bool:
    """Whether a call with no options is so short that it should go straight to stock.

    The general route would take it to the same kernels, but its cost shows in so short a call.
    """
    if type(x) is not Tensor or is_dynamo_compiling():
        return False
    if not (grad := torch.is_grad_enabled()) and batch_sizes is None and x.itemsize > 2:
        return False  # the fast path's
    if context.tracing() or len(shape := x.shape) != 2 + (batch_sizes is None):
        return False
    steps = shape[bool(batch_first)] if batch_sizes is None else batch_sizes.numel()
    if type(steps) is not int or not 0 < steps <= TINY_STEPS or not x.is_cpu:
        return False
    if context.autocasting() or listener.get() is not None or not context.eager((x, weight)):
        return False
    size = steps, shape[not batch_first] if batch_sizes is None else batch_sizes.tolist()[0]
    stack = stack_for(description, training, False, x, batch_sizes is not None)
    gradients = grad and (x.requires_grad or getattr(weight, "requires_grad", False))
    facts = ("cpu", 0, False), x.dtype, size, gradients
    return stack.backend == "auto" and ask(stack, *facts).backend == "vendor"


def vendor_differentiates(call: LayerCall) -> bool:
    """Whether a backward pass with `create_graph=True` should be PyTorch's own.

    cuDNN has no second derivative, and PyTorch's masks would not be those of our forward pass.
    """
    if call.stack.random or call.stack.recompute or call.stack.device != "cpu" or not call.extent:
        return False
    given = call.lengths is not None, call.reset is not None
    facts = place(call.x), call.x.dtype, call.extent[:2], True, given, ("graph", False)
    return ask(call.stack, *facts).backend == "vendor"


def require_plain_operations(stack: Stack, x: Tensor, watcher: str) -> None:
    """Reports a fallback to plain PyTorch operations, or raises if another back end is forced."""
    ask(stack, place(x), x.dtype, None, True, (False, False), (watcher, False))


def place(x: Tensor) -> Place:
    if (kind := context.device_type(x)) != "cuda":
        return kind, 0, False
    return kind, x.device.index or 0, allows_tf32()


def decision(
    stack: Stack, x: Tensor, size: tuple[int, int], gradients: bool, has_lengths: bool
) -> table.Decision:
    """What would run an eager call. Logs nothing."""
    return table.decide(_request(stack, place(x), x.dtype, size, gradients, (has_lengths, False)))


def compiles_to_kernels(
    stack: Stack, place: Place, dtype: torch.dtype, given: tuple[bool, bool]
) -> bool:
    """Whether a call in a compiled graph would run on Recurra's own kernels. Logs nothing."""
    try:
        request = _request(stack, place, dtype, None, torch.is_grad_enabled(), given, (None, True))
        return table.decide(request).backend not in _FOREIGN
    except CannotRun:
        return False  # the call raises it, outside the graph


@functools.lru_cache(maxsize=4096)
def ask(stack: Stack, *call: Any) -> Chosen:
    """The table's decision, which is reported the first time. `_request` has the arguments."""
    request = _request(stack, *call)
    decision = table.decide(request)
    if decision.backend != "cpu":
        name = _FOREIGN.get(decision.backend, f"the {decision.backend} back end")
        stack.report(name, decision.reason, decision.slow)
    return Chosen(decision.backend, request)


def _request(
    stack: Stack,
    place: Place,
    dtype: torch.dtype,
    size: tuple[int, int] | None,
    gradients: bool,
    given: tuple[bool, bool] = (False, False),
    watching: tuple[()] | tuple[str | None, bool] = (),
    single_step: bool = False,
    rounding: Rounding | None = None,
) -> Request:
    """Describes a call for dispatch.

    `given` says whether lengths and reset were passed. `watching` is empty in eager mode, and else
    holds `context.watcher()` and whether a compiler is tracing.
    """
    (device, index, tf32), (watcher, compiling) = place, watching or (None, False)
    if dtype in (torch.float16, torch.bfloat16):  # the stack's spec has 32 or 64 bits
        checked_fill(stack.spec.fill, dtype_name(dtype))
    recomputes = bool(stack.recompute) and gradients and watcher is None
    present = zip(_ARGUMENTS, (*given, stack.packed, stack.history, recomputes), strict=True)
    tensors = Tensors(
        stack.spec,
        dtype_name(dtype),
        training=stack.training,
        gradients=gradients,
        arguments=tuple(name for name, is_there in present if is_there),
        tf32=tf32,
        eager=not watching,
        compiling=compiling,
        single_step=single_step,
        watcher=watcher,
        rounding=rounding,
    )
    return Request(stack.schedule, stack.backend, stack.algorithm, size, device, index, tensors)


def declined(what: str, reason: str) -> None:
    """Tells the user of a call that went to PyTorch's own kernels without reaching the table."""
    _log_once(f"{what} runs on {_FOREIGN['vendor']}: {reason}")
    if (explanations := listener.get()) is not None:
        explanations.append(Explanation("vendor", reason, *_VENDORS_CHOICE, {"cpu": reason}))


_log_once = functools.lru_cache(maxsize=256)(logger.info)


def tell_stepwise(backend: str, reason: str) -> None:
    """As `tell`, for a step with axes, which has only the standard algorithm."""
    if (explanations := listener.get()) is not None:
        explanations.append(Explanation(backend, reason, "standard", "it goes step by step", {}))


def tell(stack: Stack, chosen: Chosen) -> None:
    """Adds to what `explain` returns."""
    if (explanations := listener.get()) is not None:
        explanations.append(dispatch.explanation(chosen.request, _algorithm(stack, *chosen)))


def _algorithm(stack: Stack, backend: str, request: Request) -> Choice:
    if backend == "vendor":
        return _VENDORS_CHOICE
    if backend == "torch_ops":
        return Choice("standard", "it is a Python loop over the steps")
    if request.size is None:
        return Choice(request.algorithm, "it is chosen when the graph runs")
    if backend == "cuda":
        return gpu.choice(request)
    taping = request.tensors and request.tensors.gradients
    return (stack.taping if taping else stack.inference).explain(Extent(*request.size), threads())
