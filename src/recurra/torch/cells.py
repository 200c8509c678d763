"""RNNCell, LSTMCell and GRUCell: torch.nn's own classes with another `forward`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from recurra.torch import route, sequences
from recurra.torch.checks import ArgumentError
from recurra.torch.description import describe_stock

_NAMES = "weight_ih", "weight_hh", "bias_ih", "bias_hh"


def _step(cell: Any, mode: str, input: Tensor, hx: Any) -> Any:
    if isinstance(input, Proxy):
        return sequences.leaf(cell, input, hx, {})
    if not isinstance(input, Tensor):
        raise TypeError(f"input must be a tensor, got {type(input).__name__}")
    if not input.is_cpu or torch.jit.is_tracing() or torch.onnx.is_in_onnx_export():
        return cell._stock_forward(input, hx)
    states = sequences.as_states(hx, 2 if mode == "LSTM" else 1)
    _check_shapes(cell, input, hx, states)
    weights = [weight for weight in sequences.live_weights(cell, _NAMES) if weight is not None]
    description = describe_stock(mode, cell.input_size, cell.hidden_size, len(weights) > 2)
    x, *states = [t.reshape(1, -1, t.shape[-1]) for t in (input, *states)]
    _, *final = route.run(description, False, False, [x, *weights, *states])
    final = [state.reshape(*input.shape[:-1], cell.hidden_size) for state in final]
    return tuple(final) if mode == "LSTM" else final[0]


def _check_shapes(cell: Any, input: Tensor, hx: Any, states: Sequence[Tensor]) -> None:
    shape, width = tuple(input.shape), cell.input_size
    expected = (*shape[:-1], cell.hidden_size)
    if len(shape) not in (1, 2) or shape[-1] != width:
        problem = f"input has shape {shape}; expected (batch, {width}) or ({width},)"
    elif wrong := [tuple(state.shape) for state in states if state.shape != expected]:
        problem = f"hx has shape {wrong[0]}; expected {expected} for input of shape {shape}"
    else:
        return
    try:  # callers may match on torch.nn's words
        cell._stock_forward(input, hx)
    except (RuntimeError, ValueError) as error:
        problem += f" ({error})"
    raise ArgumentError(problem)


class RNNCell(nn.RNNCell):
    """`torch.nn.RNNCell` on Recurra's kernels, wherever they are the faster."""

    _stock_forward = nn.RNNCell.forward

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        if torch.jit.is_scripting():
            return self._stock_forward(input, hx)
        else:
            return _step(self, "RNN_" + self.nonlinearity.upper(), input, hx)


class LSTMCell(nn.LSTMCell):
    """`torch.nn.LSTMCell` on Recurra's kernels, wherever they are the faster."""

    _stock_forward = nn.LSTMCell.forward

    def forward(
        self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, Tensor]:
        if torch.jit.is_scripting():
            return self._stock_forward(input, hx)
        else:
            return _step(self, "LSTM", input, hx)


class GRUCell(nn.GRUCell):
    """`torch.nn.GRUCell` on Recurra's kernels, wherever they are the faster."""

    _stock_forward = nn.GRUCell.forward

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        if torch.jit.is_scripting():
            return self._stock_forward(input, hx)
        else:
            return _step(self, "GRU", input, hx)
