"""`torch.lstm` and its kin. Each takes both of ATen's signatures:

(input, hx, params, has_biases, num_layers, dropout, train, bidirectional, batch_first)
(data, batch_sizes, hx, params, has_biases, num_layers, dropout, train, bidirectional)

Each also takes the keywords `backend` and `algorithm`.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn.utils.rnn import PackedSequence

from recurra.torch.execution import arguments, dynamo
from recurra.torch.execution.description import Forced, describe_operator, forced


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
    options = has_biases, num_layers, dropout, bidirectional, choice
    description, count = describe_operator(mode, params, *options), 2 if mode == "LSTM" else 1
    call = description, count, params, train, batch_first, input, hx
    if is_dynamo_compiling() and dynamo.breaks_graph(description, train, input, None, None, False):
        output, final = dynamo.outside(arguments.call, *call)
    else:
        output, final = arguments.call(*call)
    return (output, *final) if mode == "LSTM" else (output, final)
