"""Hands a call to PyTorch's own recurrent operators: cuDNN, MIOpen, MPS, or a node in a trace."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from recurra.torch.execution import context
from recurra.torch.execution.call import LayerCall

overrides: list[torch.library.Library] = []  # holds our kernels while `enable` is on


def run(call: LayerCall) -> list[Tensor]:
    stack, ((x,), _, states) = call.stack, call.split()
    if not states:
        batch: Any = x.shape[1] if call.batch_sizes is None else call.batch_sizes[0]
        states = [x.new_zeros(stack.passes, batch, width) for width in stack.spec.state_sizes]
    if call.lengths is None:
        return _run(call, x, call.batch_sizes, states)

    # Packing refuses empty rows, so they run one step on zeros, which is then thrown away.
    filled = (call.lengths > 0).to(x.device)[:, None]
    lengths = call.lengths.clamp(min=1).cpu()
    packed = pack_padded_sequence(torch.where(filled, x, 0.0), lengths, enforce_sorted=False)
    ordered = [state[:, packed.sorted_indices] for state in states]
    data, *finals = _run(call, packed.data, packed.batch_sizes, ordered)
    y, _ = pad_packed_sequence(packed._replace(data=data), total_length=x.shape[0])
    return [
        torch.where(filled, y, 0.0),
        *(
            torch.where(filled, final[:, packed.unsorted_indices], state)
            for final, state in zip(finals, states, strict=True)
        ),
    ]


def stock_kernel(name: str, overload: str, *arguments: Any) -> Any:
    """What an ATen operator does when `enable` has not taken its place."""
    operator = getattr(getattr(torch.ops.aten, name), overload)
    if torch._C._dispatch_tls_is_dispatch_key_included(DispatchKey.PythonDispatcher):
        return operator.decompose(*arguments)  # exporters' own version, which takes symbolic sizes
    return operator._op_dk(DispatchKey.CompositeImplicitAutograd, *arguments)


def _run(
    call: LayerCall, x: Tensor, batch_sizes: Tensor | None, states: Sequence[Tensor]
) -> list[Tensor]:
    spec, training, weights = call.stack.spec, call.stack.training, call.split()[1]
    name, layers, both = call.stack.operator, spec.num_layers, spec.directions == 2
    bias, dropout = spec.bias == "both", spec.dropout if training else 0.0
    # cuDNN has a backward only in training mode, which with no dropout gives the same results.
    train = training or (x.is_cuda and torch.is_grad_enabled())
    if not context.compiling_kernels():
        return _aten(name, x, batch_sizes, states, weights, bias, layers, dropout, train, both)

    # The backward pass runs the operator again, so any dropout must lie outside it.
    count, finals = layers if dropout else 1, []
    for k in range(count):
        x = torch.dropout(x, dropout, True) if k else x
        own = weights[k * len(weights) // count : (k + 1) * len(weights) // count]
        given = [state.chunk(count)[k] for state in states]
        x, *final = _opaque(name, [x, *given, *own], batch_sizes, bias, layers // count, both)
        finals.append(final)
    return [x, *map(torch.cat, zip(*finals, strict=True))]


def _aten(
    name: str,
    x: Tensor,
    batch_sizes: Tensor | None,
    states: Sequence[Tensor],
    weights: Sequence[Tensor],
    *options: Any,
) -> list[Tensor]:
    """`options` are those of `torch.lstm`, from `has_biases` to `bidirectional`."""
    tail = list(states) if name == "lstm" else states[0], list(weights), *options
    arguments = (x, *tail, False) if batch_sizes is None else (x, batch_sizes, *tail)
    if overrides and x.is_cpu and context.eager((x, *states, *weights)):
        return list(stock_kernel(name, "input" if batch_sizes is None else "data", *arguments))
    return list(getattr(torch, name)(*arguments))


def _from_operands(
    train: bool,
    name: str,
    operands: Sequence[Tensor],
    batch_sizes: Tensor | None,
    bias: bool,
    layers: int,
    bidirectional: bool,
) -> list[Tensor]:
    x, first = operands[0], 3 if name == "lstm" else 2
    options = bias, layers, 0.0, train, bidirectional
    return _aten(name, x, batch_sizes, operands[1:first], operands[first:], *options)


@torch.library.custom_op("recurra::vendor_rnn", mutates_args=())
def _opaque(
    name: str,
    operands: Sequence[Tensor],
    batch_sizes: Tensor | None,
    bias: bool,
    layers: int,
    bidirectional: bool,
) -> list[Tensor]:
    """PyTorch's operator as one node. `torch.compile` would unroll it, and never reach cuDNN.

    `operands` are x, the states and the weights.
    """
    results = _from_operands(False, name, operands, batch_sizes, bias, layers, bidirectional)
    return [result.contiguous() for result in results]


@torch.library.custom_op("recurra::vendor_rnn_backward", mutates_args=())
def _opaque_backward(
    name: str,
    operands: Sequence[Tensor],
    batch_sizes: Tensor | None,
    bias: bool,
    layers: int,
    bidirectional: bool,
    cotangents: Sequence[Tensor],
) -> list[Tensor]:
    with context.autograd_restored():
        leaves = [operand.detach().requires_grad_() for operand in operands]
        results = _from_operands(True, name, leaves, batch_sizes, bias, layers, bidirectional)
        gradients = torch.autograd.grad(results, leaves, cotangents)
    # cuDNN's share one buffer, which an operator's results may not.
    return [gradient.clone(memory_format=torch.contiguous_format) for gradient in gradients]


@_opaque.register_fake
def _opaque_shapes(name: str, operands: Sequence[Tensor], *options: Any) -> list[Tensor]:
    x, states, bidirectional = operands[0], operands[1 : 3 if name == "lstm" else 2], options[-1]
    output = x.new_empty(*x.shape[:-1], (1 + bidirectional) * states[0].shape[-1])
    return [output, *(state.new_empty(state.shape) for state in states)]


@_opaque_backward.register_fake
def _gradient_shapes(name: str, operands: Sequence[Tensor], *options: Any) -> list[Tensor]:
    return [operand.new_empty(operand.shape) for operand in operands]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.name, operands, batch_sizes, *ctx.options = inputs
    ctx.save_for_backward(batch_sizes, *operands)


def _differentiate(ctx: Any, cotangents: list[Tensor]) -> tuple[Any, ...]:
    batch_sizes, *operands = ctx.saved_tensors
    gradients = _opaque_backward(ctx.name, operands, batch_sizes, *ctx.options, cotangents)
    return None, gradients, None, None, None, None


_opaque.register_autograd(_differentiate, setup_context=_save)
