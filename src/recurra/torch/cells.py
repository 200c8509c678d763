"""RNNCell, LSTMCell and GRUCell: torch.nn's own classes with another `forward`.

A single step has no time loop to gain from. Our kernels win by making one call in place of a dozen,
so they take the calls in which that counts, and PyTorch's own take the rest.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch._jit_internal import is_scripting
from torch.compiler import is_compiling
from torch.fx import Proxy

from recurra.backends.dispatch.bfloat16 import LEAST_ROWS
from recurra.base.limits import MAX_SIZE
from recurra.base.memory import release_idle
from recurra.torch.execution import arguments, choice, context, fast_path, rounding, route
from recurra.torch.execution.description import (
    AUTO,
    STOCK_GATES,
    Forced,
    describe_operator,
    describe_stock,
)
from recurra.torch.execution.errors import ArgumentError
from recurra.torch.execution.scripting import refuse_forced, renamed
from recurra.torch.execution.stack import Stack, stack_of
from recurra.torch.execution.weights import named_weights

_CPU = ("cpu", 0, False)
_NAMES = "weight_ih", "weight_hh", "bias_ih", "bias_hh"
_OPERATORS: dict[str, Any] = {
    "LSTM": torch.lstm_cell,
    "GRU": torch.gru_cell,
    "RNN_TANH": torch.rnn_tanh_cell,
    "RNN_RELU": torch.rnn_relu_cell,
}


def _step(cell: Any, mode: str, input: Tensor, hx: Any) -> Any:
    as_layer = cell._choice != AUTO
    if not (inferring := context.inferring(input)):
        if isinstance(input, Proxy):
            return arguments.fx_leaf(cell, input, hx)
        if not isinstance(input, Tensor):
            raise TypeError(f"input must be a tensor, got {type(input).__name__}")
        if not as_layer and (dtype := _autocast_in_float32(cell, input)):
            return _cast_step(cell, mode, input, hx, dtype)
        cast_or_transformed = context.autocasting() or context.transforming()
        as_layer = as_layer or (cast_or_transformed and input.is_cpu and not context.tracing())
    pair = mode == "LSTM"
    weights, states = named_weights(cell, _NAMES), arguments.as_states(hx, 1 + pair)
    asks = not as_layer and (inferring or not (is_compiling() or context.tracing()))
    if not (asks and (final := _on_kernels(cell, mode, input, weights, states, inferring))):
        _check_shapes(mode, input, weights, states)
        if as_layer and (cell._choice != AUTO or all([*weights[0].shape, *weights[1].shape])):
            final = _as_layer(mode, input, weights, states, cell._choice)
        else:
            final = _on_pytorch(mode, input, weights, states)
    return tuple(final) if pair else final[0]


def _autocast_in_float32(cell: Any, x: Tensor) -> torch.dtype | None:
    """Autocast's dtype, if it is on and this step is best computed as though it were not."""
    if not context.autocasting() or is_compiling() or not (x.is_cpu and context.eager((x,))):
        return None
    if any(p is not None and p.dtype is not torch.float32 for p in cell._parameters.values()):
        return None
    allowed = rounding.allowed(x, dtype := context.autocast_dtype(x))
    return None if allowed and allowed.stock and x.shape[:-1].numel() >= LEAST_ROWS else dtype


def _cast_step(cell: Any, mode: str, input: Tensor, hx: Any, dtype: torch.dtype) -> Any:
    """The layers' rule for autocast, at less cost than a layer of one step."""
    states = [state.float() for state in arguments.as_states(hx, 1 + (mode == "LSTM"))]
    hx = states[0] if len(states) == 1 else states or None
    with torch._C._DisableAutocast():
        final = _step(cell, mode, input.float(), hx)
    return tuple([state.to(dtype) for state in final]) if mode == "LSTM" else final.to(dtype)


def _on_kernels(
    cell: Any,
    mode: str,
    x: Tensor,
    weights: list[Tensor],
    states: Sequence[Tensor],
    inferring: bool,
) -> Sequence[Tensor]:
    """The new states, or nothing where PyTorch's own kernels should run."""
    bias = weights[2] is not None or weights[3] is not None
    sizes = cell.input_size, cell.hidden_size
    if not (min(sizes) > 0 and max(sizes) <= MAX_SIZE):
        choice.declined(type(cell).__name__, "its sizes are outside Recurra's limits")
        return ()
    if inferring:
        rows, place = x.shape[0] if x.dim() == 2 else 1, _CPU
    else:  # no size makes such a step ours
        rows, place = 1, _CPU if x.is_cpu else choice.place(x)
    stack, chosen = _ask(mode, sizes, bias, x.dtype, place, rows, not inferring)
    final: Sequence[Tensor] = ()
    if chosen.backend == "cpu":
        if rows >= LEAST_ROWS and (reason := _stock_advantage(stack.key[0], x)):
            choice.declined(type(cell).__name__, reason)
            return ()
        final = fast_path.step(stack, x, weights if bias else weights[:2], states)
        if not final:
            choice.declined(type(cell).__name__, "its tensors are empty or irregular")
            return ()
    if choice.listener.get() is not None:
        choice.tell(stack, chosen)
    return final


@functools.lru_cache(maxsize=1024)
def _ask(
    mode: str,
    sizes: tuple[int, int],
    bias: bool,
    dtype: torch.dtype,
    place: choice.Place,
    rows: int,
    gradients: bool,
) -> tuple[Stack, choice.Chosen]:
    description = describe_stock(mode, *sizes, bias)
    stack = stack_of(description, False, False, dtype is torch.float64, False)
    return stack, choice.ask(stack, place, dtype, (1, rows), gradients, (False, False), (), True)


def _on_pytorch(
    mode: str, input: Tensor, weights: list[Tensor], states: Sequence[Tensor]
) -> Sequence[Tensor]:
    pair, batched = mode == "LSTM", input.dim() == 2
    if not batched:
        input, states = input.unsqueeze(0), [state.unsqueeze(0) for state in states]
    states = states or [input.new_zeros(input.size(0), weights[1].size(1))] * (1 + pair)
    result = _OPERATORS[mode](input, states if pair else states[0], *weights)
    final = result if pair else [result]
    return final if batched else [state.squeeze(0) for state in final]


def _as_layer(
    mode: str, input: Tensor, weights: list[Tensor], states: Sequence[Tensor], forced: Forced
) -> Sequence[Tensor]:
    """As a sequence of one step, which brings the layers' rules for autocast and torch.func."""
    matrices, biases = weights[:2], [bias for bias in weights[2:] if bias is not None]
    if len(biases) == 1:
        biases = [torch.zeros_like(biases[0]) if bias is None else bias for bias in weights[2:]]
    description = describe_operator(mode, matrices + biases, bool(biases), 1, 0.0, False, forced)
    if forced == AUTO and not is_compiling() and (reason := _stock_advantage(description, input)):
        choice.declined(f"torch.{_OPERATORS[mode].__name__}", reason)
        return [state.bfloat16() for state in _on_pytorch(mode, input, weights, states)]
    x, *states = [t[None] if t.dim() == 2 else t[None, None] for t in (input, *states)]
    _, *final = route.run(description, False, False, False, [x, *matrices, *biases, *states])
    # Copies, since a view could not be detached in place.
    return [(state[0] if input.dim() == 2 else state[0, 0]).clone() for state in final]


def _stock_advantage(description: str, x: Tensor) -> str | None:
    """Why PyTorch's own cell is the faster where it may multiply in bfloat16, if it is."""
    allowed = rounding.allowed(x, context.autocast_dtype(x))
    if not allowed or x.dim() != 2 or not context.eager((x,)):
        return None
    stack = stack_of(description, False, False, False, False)
    return choice.stock_advantage(stack, (1, len(x)), True, allowed)


def _check_shapes(mode: str, x: Tensor, weights: list[Tensor], states: Sequence[Tensor]) -> None:
    """Raises on a wrong shape, on which PyTorch's own cell operators could crash.

    Each message ends in torch.nn's words, which callers may match on.
    """
    shape, inputs, hidden = x.shape, weights[0].shape, weights[1].shape
    if len(inputs) != 2 or len(hidden) != 2 or hidden[0] != STOCK_GATES[mode] * hidden[1]:
        raise ArgumentError(
            f"weight_ih and weight_hh have shapes {tuple(inputs)} and {tuple(hidden)}; "
            f"expected matrices of {STOCK_GATES[mode]} x hidden_size rows"
        )
    if len(shape) not in (1, 2) or shape[-1] != inputs[1]:
        words = f"Expected input to be 1D or 2D, got {len(shape)}D instead"
        if len(shape) in (1, 2):
            words = f"input has inconsistent input_size: got {shape[-1]} expected {inputs[1]}"
        raise ArgumentError(
            f"input has shape {tuple(shape)}; "
            f"expected (batch, {inputs[1]}) or ({inputs[1]},) ({words})"
        )
    expected = (*shape[:-1], hidden[1])
    for k, state in enumerate(states):
        if (given := state.shape) != expected:
            raise ArgumentError(
                f"hx has shape {tuple(given)}; expected {expected} for input of shape "
                f"{tuple(shape)} ({_state_mismatch(mode, k, given, expected)})"
            )


def _state_mismatch(mode: str, k: int, given: Sequence[int], expected: Sequence[int]) -> str:
    if len(given) not in (1, 2):
        name = f"hx[{k}]" if mode == "LSTM" else "hidden"
        return f"Expected {name} to be 1D or 2D, got {len(given)}D instead"
    if len(given) != len(expected):
        return "one is batched, and the other is not"
    if given[-1] != expected[-1]:
        return f"hidden{k} has inconsistent hidden_size: got {given[-1]}, expected {expected[-1]}"
    return f"Input batch size {expected[0]} doesn't match hidden{k} batch size {given[0]}"


class _Cell(nn.RNNCellBase):
    _choice = AUTO  # `accelerate` can force another

    def __del__(self) -> None:
        release_idle()

    def __prepare_scriptable__(self) -> Any:
        return refuse_forced(self)


class RNNCell(_Cell, nn.RNNCell):
    """`torch.nn.RNNCell` on Recurra's kernels, wherever they are the faster."""

    _stock_forward = renamed(nn.RNNCell.forward, "_stock_forward")

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        if is_scripting() or self.nonlinearity not in ["tanh", "relu"]:
            result: Tensor = self._stock_forward(input, hx)
        else:
            mode = "RNN_TANH" if self.nonlinearity == "tanh" else "RNN_RELU"
            result = _step(self, mode, input, hx)
        return result


class LSTMCell(_Cell, nn.LSTMCell):
    """`torch.nn.LSTMCell` on Recurra's kernels, wherever they are the faster."""

    _stock_forward = renamed(nn.LSTMCell.forward, "_stock_forward")

    def forward(
        self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, Tensor]:
        if is_scripting():
            result: tuple[Tensor, Tensor] = self._stock_forward(input, hx)
        else:
            result = _step(self, "LSTM", input, hx)
        return result


class GRUCell(_Cell, nn.GRUCell):
    """`torch.nn.GRUCell` on Recurra's kernels, wherever they are the faster."""

    _stock_forward = renamed(nn.GRUCell.forward, "_stock_forward")

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        if is_scripting():
            result: Tensor = self._stock_forward(input, hx)
        else:
            result = _step(self, "GRU", input, hx)
        return result
