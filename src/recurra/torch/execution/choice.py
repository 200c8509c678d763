"""Puts a call to the dispatch table, and tells the user what the table said."""

import contextvars
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from recurra.backends import dispatch
from recurra.backends.dispatch import gpu, table
from recurra.backends.dispatch.request import Request, Tensors
from recurra.backends.interface import Choice, Explanation
from recurra.stack.schedule import Extent
from recurra.stack.spec import checked_fill
from recurra.torch.execution import context
from recurra.torch.execution.device import allows_tf32, dtype_name
from recurra.torch.execution.host import threads
from recurra.torch.execution.stack import Stack, Timing

_FOREIGN = {"vendor": "PyTorch's own kernels", "torch_ops": "plain PyTorch operations"}
_ARGUMENTS = ("lengths", "reset", "packed", "all_states")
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


def backend(
    stack: Stack,
    timing: Timing,
    operands: Sequence[Tensor],
    dtype: torch.dtype,
    size: tuple[int, int] | None,
    eager: bool,
) -> str:
    """`dtype` is that of the input, or autocast's."""
    x = operands[0]
    gradients = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in operands)
    given = timing.lengths is not None, timing.reset is not None
    watching = () if eager else (context.watcher(), torch.compiler.is_compiling())
    chosen = ask(stack, place(x), dtype, size, gradients, given, watching)
    if listener.get() is not None:
        tell(stack, chosen)
    return chosen.backend


def require_plain_operations(stack: Stack, x: Tensor, watcher: str) -> None:
    """For derivatives that nothing else gives. If another back end is forced, that is an error."""
    ask(stack, place(x), x.dtype, None, True, (False, False), (watcher, False))


def place(x: Tensor) -> tuple[str, int, bool]:
    """The type and the index of the device, and whether it may use TF32."""
    if (kind := context.device_type(x)) != "cuda":
        return kind, 0, False
    return kind, x.device.index or 0, allows_tf32()


@functools.lru_cache(maxsize=4096)
def ask(
    stack: Stack,
    place: tuple[str, int, bool],
    dtype: torch.dtype,
    size: tuple[int, int] | None,
    gradients: bool,
    given: tuple[bool, bool] = (False, False),
    watching: tuple[()] | tuple[str | None, bool] = (),
    single_step: bool = False,
) -> Chosen:
    """`given` is for lengths and reset. `watching` is the watcher and whether it is a compiler."""
    (device, index, tf32), (watcher, compiling) = place, watching or (None, False)
    if dtype in (torch.float16, torch.bfloat16):  # the stack's spec has 32 or 64 bits
        checked_fill(stack.spec.fill, dtype_name(dtype))
    present = zip(_ARGUMENTS, (*given, stack.packed, stack.history), strict=True)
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
    )
    request = Request(stack.schedule, stack.backend, stack.algorithm, size, device, index, tensors)
    decision = table.decide(request)
    if decision.backend != "cpu":
        name = _FOREIGN.get(decision.backend, f"the {decision.backend} back end")
        stack.report(name, decision.reason, decision.slow)
    return Chosen(decision.backend, request)


def tell(stack: Stack, chosen: Chosen) -> None:
    """Adds to what `explain` returns."""
    if (explanations := listener.get()) is not None:
        explanations.append(dispatch.explanation(chosen.request, _algorithm(stack, *chosen)))


def _algorithm(stack: Stack, backend: str, request: Request) -> Choice:
    if backend == "vendor":
        return Choice("auto", "PyTorch chooses it")
    if backend == "torch_ops":
        return Choice("standard", "it is a Python loop over the steps")
    if request.size is None:
        return Choice(request.algorithm, "it is chosen when the graph runs")
    if backend == "cuda":
        return gpu.choice(request)
    taping = request.tensors and request.tensors.gradients
    return (stack.taping if taping else stack.inference).explain(Extent(*request.size), threads())
