"""`torch.lstm` and its kin. Each takes both of ATen's signatures:

(input, hx, params, has_biases, num_layers, dropout, train, bidirectional, batch_first)
(data, batch_sizes, hx, params, has_biases, num_layers, dropout, train, bidirectional)

Each also takes the keywords `backend` and `algorithm`.
"""

import operator
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from recurra.torch.execution import arguments
from recurra.torch.execution.checks import ArgumentError
from recurra.torch.execution.description import STOCK_GATES, Forced, describe_stock, forced


def lstm(*args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    """As `torch.lstm`, padded or packed: returns `(output, h_n, c_n)`."""
    return _either("LSTM", args, kwargs)


def gru(*args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    """As `torch.gru`, padded or packed: returns `(output, h_n)`."""
    return _either("GRU", args, kwargs)


def rnn_tanh(*args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    """As `torch.rnn_tanh`, padded or packed: returns `(output, h_n)`."""
    return _either("RNN_TANH", args, kwargs)


def rnn_relu(*args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    """As `torch.rnn_relu`, padded or packed: returns `(output, h_n)`."""
    return _either("RNN_RELU", args, kwargs)


def _either(mode: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Tensor, ...]:
    has_batch_first = "batch_first" in kwargs or (len(args) > 3 and isinstance(args[3], int))
    choice = forced(kwargs.pop("backend", "auto"), kwargs.pop("algorithm", "auto"))
    return (_padded if has_batch_first else _packed)(mode, choice, *args, **kwargs)


def _packed(
    mode: str,
    choice: Forced,
    data: Tensor,
    batch_sizes: Tensor,
    hx: Any,
    params: Sequence[Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
) -> tuple[Tensor, ...]:
    if not isinstance(data, Tensor) or not isinstance(batch_sizes, Tensor):
        raise TypeError("without batch_first, the first two arguments are data and batch_sizes")
    options = has_biases, num_layers, dropout, train, bidirectional, False
    output, *final = _padded(mode, choice, PackedSequence(data, batch_sizes), hx, params, *options)
    return output.data, *final


def _padded(
    mode: str,
    choice: Forced,
    input: arguments.Steps,
    hx: Any,
    params: Sequence[Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    passes, each = num_layers * (2 if bidirectional else 1), 4 if has_biases else 2
    projected = mode == "LSTM" and len(params) == passes * (each + 1)
    if passes < 1 or (len(params) != passes * each and not projected):
        raise ArgumentError(
            f"params has {len(params)} tensors; expected {each} for each of "
            f"{passes} layers and directions"
        )
    if not all(isinstance(weight, Tensor) and weight.dim() == 2 for weight in params[:2]):
        raise ArgumentError("params must start with the matrices weight_ih_l0 and weight_hh_l0")
    input_size, width = operator.index(params[0].shape[1]), operator.index(params[1].shape[1])
    hidden = operator.index(params[1].shape[0]) // STOCK_GATES[mode] if projected else width
    options = has_biases, num_layers, bidirectional, width if projected else 0, dropout
    description = describe_stock(mode, input_size, hidden, *options, 0.0, 0.0, 0.0, choice)
    sizes = (width, hidden) if mode == "LSTM" else (hidden,)
    layer = arguments.Layer(description, params, input_size, passes, sizes, batch_first, train)
    output, final = arguments.call(layer, input, hx, None, None, {}, False)
    return (output, *final) if mode == "LSTM" else (output, final)
