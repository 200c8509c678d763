"""`enable` and `disable`: Recurra under PyTorch's own recurrent operators, where cuDNN plugs in.

Modules, pickles and captured graphs stay stock, since only the CPU kernels of `aten::lstm`, `gru`,
`rnn_tanh` and `rnn_relu` are replaced. A call that we cannot run goes to the stock kernel.
"""

import contextlib
import functools
import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey

from recurra.base.memory import release_idle
from recurra.torch.execution import choice, context, fast_path, rounding, route, unpacking
from recurra.torch.execution.description import STOCK_GATES, describe_operator, permitting
from recurra.torch.execution.errors import ArgumentError
from recurra.torch.execution.stack import stack_for
from recurra.torch.execution.vendor import overrides, stock_kernel

logger = logging.getLogger("recurra")
reached: set[str] = set()  # the modes whose operators have been called under `enable`


def enable() -> AbstractContextManager[None]:
    """Runs every stock RNN, LSTM and GRU of this process on Recurra, until `disable`.

    In `with enable():`, it holds until the block ends, unless it was on before.
    """
    undo = contextlib.ExitStack()
    if not overrides:
        library: Any = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
        overrides.append(library)
        for operator, kernel in _kernels().items():
            library.impl(operator, kernel, "AutogradCPU")
            selecting = functools.partial(_select, operator, kernel)
            library.impl(operator, selecting, "BackendSelect", with_keyset=True)
        undo.callback(disable)
    return undo  # type: ignore[return-value]


def disable() -> None:
    """Undoes `enable`. Layers from `accelerate`, and Recurra's own, are not affected."""
    while overrides:
        overrides.pop()._destroy()  # type: ignore[no-untyped-call]
        for operator in _kernels():  # the Python dispatcher remembers which keys had a kernel
            operator._dispatch_cache.clear()
    release_idle()


def _kernels() -> dict[Any, Callable[..., Any]]:
    """By ATen overload."""
    aten = torch.ops.aten
    kernels: dict[Any, Callable[..., Any]] = {aten._pad_packed_sequence.default: _pad_packed}
    for mode in STOCK_GATES:
        overloads = getattr(aten, mode.lower())
        kernels[overloads.input] = functools.partial(_padded, mode)
        kernels[overloads.data] = functools.partial(_packed, mode)
    return kernels


@context.never_traced
def _select(operator: Any, kernel: Callable[..., Any], keys: Any, *arguments: Any) -> Any:
    """Serves inference mode, which skips autograd's key.

    The CPU key would be simpler, but tracers stop decomposing an operator that has a kernel there.
    """
    if arguments[0].is_cpu:
        return kernel(*arguments)
    return operator.redispatch(keys.remove(DispatchKey.BackendSelect), *arguments)


@context.never_traced
def _padded(mode: str, *arguments: Any) -> tuple[Tensor, ...]:
    x, hx, weights, bias, layers, dropout, train, bidirectional, batch_first = arguments
    _announce(mode)
    states = hx if mode == "LSTM" else [hx]
    try:
        description = describe_operator(mode, weights, bias, layers, dropout, bidirectional)
        if context.inferring(x) and len(states) == 1 + (mode == "LSTM"):
            quick = fast_path.sequence(description, train, batch_first, x, weights, states)
            if quick:
                return tuple(quick)
        if not choice.leaves_to_stock(description, train, batch_first, x, None, weights[0]):
            return _run(mode, description, train, batch_first, x, None, states, weights)
    except (ArgumentError, _Declined) as reason:
        choice.declined(f"torch.{mode.lower()}", str(reason))
    results: tuple[Tensor, ...] = stock_kernel(mode.lower(), "input", *arguments)
    return results


@context.never_traced
def _packed(mode: str, *arguments: Any) -> tuple[Tensor, ...]:
    x, batch_sizes, hx, weights, bias, layers, dropout, train, bidirectional = arguments
    _announce(mode)
    states = hx if mode == "LSTM" else [hx]
    try:
        description = describe_operator(mode, weights, bias, layers, dropout, bidirectional)
        if not choice.leaves_to_stock(description, train, False, x, batch_sizes, weights[0]):
            return _run(mode, description, train, False, x, batch_sizes, states, weights)
    except (ArgumentError, _Declined) as reason:
        choice.declined(f"torch.{mode.lower()}", str(reason))
    results: tuple[Tensor, ...] = stock_kernel(mode.lower(), "data", *arguments)
    return results


@context.never_traced
def _pad_packed(data: Tensor, batch_sizes: Tensor, *options: Any) -> Any:
    """Replaces `_pad_packed_sequence`, whose backward pass can take longer than the layer's."""
    if context.eager((batch_sizes,)) and unpacking.can_pad(data, batch_sizes):
        return unpacking.padded(data, batch_sizes, *options)
    return stock_kernel("_pad_packed_sequence", "default", data, batch_sizes, *options)


def _announce(mode: str) -> None:
    if mode not in reached:
        reached.add(mode)
        logger.info("enable: calls of torch.%s go to Recurra", mode.lower())


class _Declined(Exception):
    """The reason why a call is left to the stock kernel."""


def _run(
    mode: str,
    description: str,
    train: bool,
    batch_first: bool,
    x: Tensor,
    batch_sizes: Tensor | None,
    states: Sequence[Tensor],
    weights: Sequence[Tensor],
) -> tuple[Tensor, ...]:
    operands, packed = [x, *weights, *states], batch_sizes is not None
    if not context.eager_but_for_flop_counters((*operands, batch_sizes)):
        raise _Declined("it is being traced or transformed, or its tensors are of a subclass")
    if x.dim() != 3 - packed or not x.numel() or not states:
        raise _Declined("its input is empty, or has the wrong number of axes")
    if any(tensor.layout is not torch.strided for tensor in operands):
        raise _Declined("its tensors are not all dense")
    packing = (batch_sizes, None, None) if packed else None
    if not (autocast := context.autocast_dtype(x)):
        return tuple(
            route.run(description, train, False, batch_first, operands, None, None, packing)
        )

    if allowed := rounding.allowed(x, autocast):
        stack = stack_for(description, train, False, x, packed)
        steps = x.shape[batch_first] if batch_sizes is None else len(batch_sizes)
        size = steps, x.numel() // x.shape[-1] // max(steps, 1)
        if reason := choice.stock_advantage(stack, size, False, allowed):
            raise _Declined(reason)
        description = permitting(description, allowed.precision)
    kinds = tuple([tensor.dtype for tensor in (x, weights[0], *states)])
    projected = states[0].shape[-1:] != states[-1].shape[-1:]
    settings = autocast, torch.backends.mkldnn.enabled, torch.is_grad_enabled()
    dtypes = _stock_dtypes(mode, packed, projected, kinds, settings)
    with torch.autocast("cpu", enabled=False):
        # Stock saves a cast copy of its input, so the caller may go on to change the original.
        operands = [t.float() if t.dtype in route.HALVES else t for t in (x.clone(), *operands[1:])]
        results = route.run(description, train, False, batch_first, operands, None, None, packing)
        return tuple([result.to(dtype) for result, dtype in zip(results, dtypes, strict=True)])


@functools.cache
def _stock_dtypes(
    mode: str, packed: bool, projected: bool, kinds: tuple[torch.dtype, ...], settings: Any
) -> list[torch.dtype]:
    """The dtypes of the stock kernel's results under autocast, found by a tiny call of it.

    They follow no rule: they vary with the cell, the processor and the `settings` in force.
    `kinds` are the dtypes of x, the weights and the states.
    """

    def zeros(kind: int, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=kinds[kind], device="cpu")

    rows, width = 2 * STOCK_GATES[mode], 2 - projected
    shapes = [(rows, 2), (rows, width), *[(width, 2)] * projected]
    hx = [zeros(2, 1, 1, width), zeros(-1, 1, 1, 2)] if mode == "LSTM" else zeros(2, 1, 1, 2)
    rest = hx, [zeros(1, *shape) for shape in shapes], False, 1, 0.0, False, False
    try:
        if packed:
            sizes = torch.ones(1, dtype=torch.int64, device="cpu")
            results = stock_kernel(mode.lower(), "data", zeros(0, 1, 2), sizes, *rest)
        else:
            results = stock_kernel(mode.lower(), "input", zeros(0, 1, 1, 2), *rest, False)
    except RuntimeError as error:
        raise _Declined("the stock kernel refuses these dtypes under autocast") from error
    return [result.dtype for result in results]
