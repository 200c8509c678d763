"""Hands a call to PyTorch's own recurrent operators: cuDNN, MIOpen, MPS, or a node in a trace."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from recurra import cells
from recurra.torch.description import stock_mode
from recurra.torch.stack import Stack, Timing

# Measured. PyTorch's LSTM has no entry, as it too packs its weights at every call.
_LEAST_WEIGHTS: dict[type, int] = {cells.RNN: 0, cells.GRU: 300_000}


def obstacle(stack: Stack, timing: Timing) -> str | None:
    """What the call has that those operators lack."""
    spec = stack.spec
    variational = stack.training and (spec.input_dropout or spec.recurrent_dropout)
    lacking = {
        "this cell": stock_mode(spec) is None,
        f"direction={spec.direction!r}": spec.direction == "reverse",
        f"bias={spec.bias!r}": spec.bias not in ("both", "none"),
        f"merge={spec.merge!r}": spec.merge != "concat",
        "variational dropout": variational,
        "zoneout": spec.zoneout,
        "reset": timing.reset is not None,
        "all_states": stack.history,
        "lengths in a captured graph": timing.lengths is not None and torch.compiler.is_compiling(),
    }
    return next((what for what, present in lacking.items() if present), None)


def trains_one_step_faster(stack: Stack, timing: Timing) -> bool:
    """Whether they beat a Python `autograd.Function` that must pack weights for a single use."""
    least = _LEAST_WEIGHTS.get(type(stack.spec.cell))
    if least is None or sum(map(math.prod, stack.weight_shapes)) < least * stack.passes:
        return False
    return not (stack.random or timing.lengths is not None or obstacle(stack, timing))


def run(stack: Stack, timing: Timing, operands: Sequence[Tensor]) -> list[Tensor]:
    spec, ((x,), weights, states) = stack.spec, stack.split(operands)
    mode = str(stock_mode(spec))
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
