"""Hands a call to PyTorch's own recurrent operators: cuDNN, MIOpen, MPS, or a node in a trace."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from recurra.backends.dispatch import vendor
from recurra.torch.execution.stack import Stack, Timing


def run(stack: Stack, timing: Timing, operands: Sequence[Tensor]) -> list[Tensor]:
    spec, ((x,), weights, states) = stack.spec, stack.split(operands)
    mode = str(vendor.mode(spec))
    if not states:
        batch = x.shape[1] if timing.batch_sizes is None else int(timing.batch_sizes[0])
        states = [x.new_zeros(stack.passes, batch, width) for width in spec.state_sizes]

    def call(data: Sequence[Tensor], states: Sequence[Tensor]) -> list[Tensor]:
        hx = list(states) if mode == "LSTM" else states[0]
        options = spec.bias == "both", spec.num_layers, spec.dropout, train, spec.directions == 2
        batch_first = [False] * (len(data) == 1)
        return list(getattr(torch, mode.lower())(*data, hx, list(weights), *options, *batch_first))

    # cuDNN has a backward only in training mode, which with no dropout gives the same results.
    train = stack.training or (x.is_cuda and torch.is_grad_enabled() and not spec.dropout)
    if timing.lengths is None:
        return call([x] if timing.batch_sizes is None else [x, timing.batch_sizes], states)

    # Packing refuses empty rows, so they run one step on zeros, which is then thrown away.
    filled = (timing.lengths > 0).to(x.device)[:, None]
    lengths = timing.lengths.clamp(min=1).cpu()
    packed = pack_padded_sequence(torch.where(filled, x, 0.0), lengths, enforce_sorted=False)
    data, *finals = call(packed[:2], [state[:, packed.sorted_indices] for state in states])
    y, _ = pad_packed_sequence(packed._replace(data=data), total_length=x.shape[0])
    return [
        torch.where(filled, y, 0.0),
        *(
            torch.where(filled, final[:, packed.unsorted_indices], state)
            for final, state in zip(finals, states, strict=True)
        ),
    ]
