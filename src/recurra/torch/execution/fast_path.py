"""Fast path for inference on plain CPU tensors: one pass checks a call and launches it.

For a small step the general route costs several times what the kernel does. These functions
return nothing when a call is in any way unusual or wrong, and leave it to that route. They may be
called only where `context.inferring` holds.
"""

import functools
from collections.abc import Callable, Sequence
from itertools import starmap
from typing import Any

from torch import Tensor, float64, strided
from torch._C._profiler import _RecordFunctionFast as profiled

from recurra.backends.dispatch.bfloat16 import LEAST_ROWS
from recurra.base.threads import Threads
from recurra.stack.schedule import Extent, plain_ports
from recurra.torch.execution import choice, rounding
from recurra.torch.execution.context import PLAIN, never_traced
from recurra.torch.execution.cpu import empty_strided, view
from recurra.torch.execution.host import threads
from recurra.torch.execution.stack import Shape, Stack, stack_of

_LARGEST_OUTPUT = 1 << 18  # elements; the general route costs a larger call next to nothing


@never_traced
def sequence(
    description: str,
    training: bool,
    batch_first: bool,
    x: Tensor,
    weights: Sequence[Tensor],
    states: Sequence[Tensor],
) -> list[Tensor]:
    """The output and the final states of a layer."""
    if choice.listener.get() is not None:
        return []
    stack, shape = stack_of(description, training, False, x.dtype is float64, False), x.shape
    if not (prepared := _prepared(stack, shape, batch_first, threads())):
        return []
    run, layouts, many_rows = prepared
    if many_rows and rounding.allowed(x, None):
        return []
    if (source := _checked_view(stack, x, shape)) is None:
        return []
    if not (addresses := _addresses(stack, weights)):
        return []
    initial = [None] * (len(layouts) - 1)
    for k, state in enumerate(states):
        initial[k] = array = _checked_view(stack, state, layouts[k + 1][0])
        if array is None:
            return []
    results = list(starmap(empty_strided, layouts))
    target, *finals = map(view, results)
    if batch_first:
        source, target = source.swapaxes(0, 1), target.swapaxes(0, 1)
    with profiled(stack.label):
        run(*initial, *finals, source, target, *addresses)
    return results


@functools.lru_cache(maxsize=512)
def _prepared(
    stack: Stack, shape: Shape, batch_first: bool, threads: Threads
) -> tuple[Callable[..., object], list[tuple[Shape, Shape, Any]], bool] | None:
    """All that follows from the input's shape, or None if the fast path does not take it.

    That is the bound program; the shape, strides and dtype of each result; and whether there are
    rows enough for bfloat16 products.
    """
    spec = stack.spec
    if len(shape) != 3 or shape[2] != spec.input_size or not stack.takes_addresses:
        return None
    steps, batch, width = shape[bool(batch_first)], shape[not batch_first], spec.output_size
    if not 0 < steps * batch * width <= _LARGEST_OUTPUT or stack.random or spec.output_len:
        return None
    # The output's strides are time-major in either layout, as a stock layer's are.
    strides = (width, batch * width, 1) if batch_first else (batch * width, width, 1)
    layouts: list[tuple[Shape, Shape, Any]] = [((shape[0], shape[1], width), strides, stack.dtype)]
    layouts += [
        ((stack.passes, batch, n), (batch * n, n, 1), stack.dtype) for n in spec.state_sizes
    ]
    return _bound(stack, steps, batch, threads), layouts, batch >= LEAST_ROWS


@never_traced
def step(
    stack: Stack, x: Tensor, weights: Sequence[Tensor], states: Sequence[Tensor]
) -> list[Tensor]:
    """The new states of a stock cell, for an `x` of one or two axes."""
    spec, rows = stack.spec, tuple(x.shape)[:-1]
    source = _checked_view(stack, x, (*rows, spec.input_size)) if len(rows) < 2 else None
    if source is None or not (addresses := _addresses(stack, weights)):
        return []
    shape, count = (*rows, spec.hidden_size), len(spec.state_sizes)
    initial = [_checked_view(stack, state, shape) for state in states]
    if any(array is None for array in initial):
        return []
    strides = (spec.hidden_size, 1) if rows else (1,)
    results = [empty_strided(shape, strides, stack.dtype) for _ in range(count)]
    h, *others = map(view, results)  # h is written once, as the output
    arrays = [*(initial or [None] * count), None, *others, source, h]
    if not rows:
        arrays = [array if array is None else array[None] for array in arrays]
    run = _bound(stack, 1, rows[0] if rows else 1, threads())
    with profiled(stack.label):
        run(*arrays, *addresses)
    return results


@functools.lru_cache(maxsize=512)
def _bound(stack: Stack, steps: int, batch: int, threads: Threads) -> Callable[..., object]:
    ports = plain_ports([state.name for state in stack.spec.states])
    return stack.inference.bind(
        Extent(steps, batch), [*ports, *stack.spec.parameters], None, threads
    )


def _checked_view(stack: Stack, tensor: Tensor, shape: Shape) -> Any:
    usual = (
        type(tensor) in PLAIN
        and tensor.is_cpu
        and tensor.dtype is stack.dtype
        and tensor.layout is strided
        and tensor.shape == shape
        and not tensor.is_neg()
    )
    try:
        return view(tensor) if usual and tensor.data_ptr() else None
    except RuntimeError:  # it has no storage: see `context.unwrapped`
        return None


def _addresses(stack: Stack, weights: Sequence[Tensor]) -> list[int]:
    """The weights' addresses in the spec's order, or nothing if any weight is unusual."""
    if not stack.takes_addresses or len(weights) != len(stack.weight_shapes):
        return []
    addresses, dtype = [], stack.dtype
    for k, shape in stack.declared_weights:
        weight = weights[k]
        if not (
            type(weight) in PLAIN
            and weight.is_cpu
            and weight.dtype is dtype
            and weight.layout is strided
            and weight.shape == shape
            and weight.is_contiguous()
            and not weight.is_neg()
        ):
            return []
        try:
            addresses.append(weight.data_ptr())
        except RuntimeError:  # as in `_checked_view`
            return []
    return addresses if all(addresses) else []
