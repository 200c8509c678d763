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

from recurra.base.memory import release_idle
from recurra.torch.execution import arguments, choice, context, fast_path, route
from recurra.torch.execution.checks import ArgumentError
from recurra.torch.execution.description import AUTO, describe_stock
from recurra.torch.execution.scripting import refuse_forced, renamed
from recurra.torch.execution.stack import Stack, stack_of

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
            return arguments.leaf(cell, input, hx, {})
        if not isinstance(input, Tensor):
            raise TypeError(f"input must be a tensor, got {type(input).__name__}")
        if not as_layer and not is_compiling() and context.tracing():
            return cell._stock_forward(input, hx)
        as_layer = as_layer or ((context.autocasting() or context.transforming()) and input.is_cpu)
    pair = mode == "LSTM"
    weights, states = arguments.live_weights(cell, _NAMES), arguments.as_states(hx, 1 + pair)
    asks = not as_layer and (inferring or not is_compiling())
    if not (asks and (final := _on_kernels(cell, mode, input, weights, states, inferring))):
        _check_shapes(cell, input, hx, states)
        if as_layer:
            final = _as_layer(cell, mode, input, weights, states)
        else:
            states = states or [input.new_zeros(*input.shape[:-1], cell.hidden_size)] * (1 + pair)
            if input.dim() == 2:
                return _OPERATORS[mode](input, states if pair else states[0], *weights)
            rows = [state[None] for state in states]
            result = _OPERATORS[mode](input[None], rows if pair else rows[0], *weights)
            final = [state[0] for state in (result if pair else [result])]
    return tuple(final) if pair else final[0]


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
    if inferring:
        rows, place = x.shape[0] if x.dim() == 2 else 1, _CPU
    else:  # no size makes such a step ours
        rows, place = 1, _CPU if x.is_cpu else choice.place(x)
    sizes = cell.input_size, cell.hidden_size
    stack, chosen = _ask(mode, sizes, bias, x.dtype, place, rows, not inferring)
    if choice.listener.get() is not None:
        choice.tell(stack, chosen)
    if chosen.backend != "cpu":
        return ()
    if final := fast_path.step(stack, x, weights if bias else weights[:2], states):
        return final
    stack.report("PyTorch's own kernels", "its tensors are not all dense, and of one dtype")
    return ()


@functools.lru_cache(maxsize=1024)
def _ask(
    mode: str,
    sizes: tuple[int, int],
    bias: bool,
    dtype: torch.dtype,
    place: tuple[str, int, bool],
    rows: int,
    gradients: bool,
) -> tuple[Stack, choice.Chosen]:
    stack = stack_of(
        describe_stock(mode, *sizes, bias), False, False, dtype is torch.float64, False
    )
    return stack, choice.ask(stack, place, dtype, (1, rows), gradients, single_step=True)


def _as_layer(
    cell: Any, mode: str, input: Tensor, weights: list[Tensor], states: Sequence[Tensor]
) -> Sequence[Tensor]:
    """As a sequence of one step, which brings the layers' rules for autocast and torch.func."""
    weights = [weight for weight in weights if weight is not None]
    options = len(weights) > 2, 1, False, 0, 0.0, 0.0, 0.0, 0.0, cell._choice
    description = describe_stock(mode, cell.input_size, cell.hidden_size, *options)
    x, *states = [t[None] if t.dim() == 2 else t[None, None] for t in (input, *states)]
    _, *final = route.run(description, False, False, [x, *weights, *states])
    return [state[0] if input.dim() == 2 else state[0, 0] for state in final]


def _check_shapes(cell: Any, input: Tensor, hx: Any, states: Sequence[Tensor]) -> None:
    shape, width = tuple(input.shape), cell.input_size
    if len(shape) not in (1, 2) or shape[-1] != width:
        problem = f"input has shape {shape}; expected (batch, {width}) or ({width},)"
    else:
        expected = (*shape[:-1], cell.hidden_size)
        for state in states:
            if state.shape != expected:
                break
        else:
            return
        problem = (
            f"hx has shape {tuple(state.shape)}; expected {expected} for input of shape {shape}"
        )
    try:  # callers may match on torch.nn's words
        cell._stock_forward(input, hx)
    except (RuntimeError, ValueError) as error:
        problem += f" ({error})"
    raise ArgumentError(problem)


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
