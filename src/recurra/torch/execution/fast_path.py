"""The commonest call, checked and launched in one pass: plain CPU tensors and no gradient.

For a small step the general route costs several times what the kernel does. These functions
return nothing when a call is in any way unusual or wrong, and leave it to that route. They may be
called only where `context.inferring` holds.
"""

from collections.abc import Sequence

import numpy as np
from torch import Tensor, from_numpy, strided

from recurra.base.memory import allocate
from recurra.graph.step import Y
from recurra.graph.trace import X
from recurra.stack.schedule import Array, Extent
from recurra.torch.execution.context import PLAIN
from recurra.torch.execution.host import threads
from recurra.torch.execution.native import Lender
from recurra.torch.execution.stack import Shape, Stack


def sequence(
    stack: Stack, x: Tensor, weights: Sequence[Tensor], states: Sequence[Tensor], batch_first: bool
) -> list[Tensor]:
    """The output and the final states, for an `x` of three axes."""
    spec, (first, second, _) = stack.spec, x.shape
    steps, batch = (second, first) if batch_first else (first, second)
    if not (addresses := _addresses(stack, weights)) or stack.random or spec.output_len:
        return []
    if (array := _view(stack, x, (first, second, spec.input_size))) is None:
        return []
    y = allocate(Y, (steps, batch, spec.output_size), stack.array_dtype)
    buffers = {X: array.swapaxes(0, 1) if batch_first else array, Y: y}
    results = [from_numpy(y.swapaxes(0, 1) if batch_first else y)]
    for k, width in enumerate(spec.state_sizes):
        shape = stack.passes, batch, width
        if states:
            if (array := _view(stack, states[k], shape)) is None:
                return []
            buffers[stack.initial_ports[k]] = array
        buffers[stack.result_ports[k + 1]] = array = allocate("the state", shape, y.dtype)
        results.append(from_numpy(array))
    stack.inference.run(Extent(steps, batch), buffers, addresses, None, threads())
    return results


def step(
    stack: Stack, x: Tensor, weights: Sequence[Tensor], states: Sequence[Tensor]
) -> list[Tensor]:
    """The new states of a stock cell, for an `x` of one or two axes."""
    spec, given = stack.spec, x.shape
    rows, axes = ((given[0],), (None,)) if len(given) == 2 else ((), (None, None))
    if not (addresses := _addresses(stack, weights)):
        return []
    if (array := _view(stack, x, (*rows, spec.input_size))) is None:
        return []
    buffers, shape, results = {X: array[axes]}, (*rows, spec.hidden_size), []
    for k, port in enumerate(stack.initial_ports):
        if states:
            if (array := _view(stack, states[k], shape)) is None:
                return []
            buffers[port] = array[axes]
        array = allocate(Y, shape, stack.array_dtype)
        buffers[stack.result_ports[k + 1] if k else Y] = array[axes]  # the first is the output
        results.append(from_numpy(array))
    stack.inference.run(Extent(1, rows[0] if rows else 1), buffers, addresses, None, threads())
    return results


def _view(stack: Stack, tensor: Tensor, shape: Shape) -> Array | None:
    if (
        type(tensor) in PLAIN
        and tensor.is_cpu
        and tensor.dtype is stack.dtype
        and tensor.layout is strided
        and tensor.shape == shape
        and not tensor.is_neg()
        and tensor.data_ptr()
    ):
        lender = Lender()
        lender.tensor = tensor
        return np.from_dlpack(lender)
    return None


def _addresses(stack: Stack, weights: Sequence[Tensor]) -> dict[str, int]:
    addresses, dtype = {}, stack.dtype
    if not stack.takes_addresses or len(weights) != len(stack.weight_names):
        return {}
    for k, weight in enumerate(weights):
        if not (
            type(weight) in PLAIN
            and weight.is_cpu
            and weight.dtype is dtype
            and weight.shape == stack.weight_shapes[k]
            and weight.is_contiguous()
            and not weight.is_neg()
            and (address := weight.data_ptr())
        ):
            return {}
        addresses[stack.weight_names[k]] = address
    return addresses
