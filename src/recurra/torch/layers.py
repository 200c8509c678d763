"""RNN, LSTM and GRU: torch.nn's own classes with another `forward`."""

import contextlib
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy
from torch.nn.utils.rnn import PackedSequence

from recurra.base.memory import release_idle
from recurra.torch.execution import arguments, choice, dynamo
from recurra.torch.execution.arguments import Lengths, Steps
from recurra.torch.execution.description import AUTO, describe_stock, forced, spelled
from recurra.torch.execution.scripting import EXTRA_OPTIONS, OneState, TwoStates
from recurra.torch.execution.weights import flat_weights

_STOCK_ERRORS = AttributeError, IndexError, RuntimeError, TypeError, ValueError


class _Layer(nn.RNNBase):
    """The layers' base. It reads only torch.nn's attributes, so a class swap accelerates one."""

    input_dropout = 0.0
    recurrent_dropout = 0.0
    zoneout: Any = 0.0
    recompute: int | None = None
    _choice = AUTO

    def __init__(
        self, *args: Any, backend: str = "auto", algorithm: str = "auto", **kwargs: Any
    ) -> None:
        options = {name: kwargs.pop(name) for name in EXTRA_OPTIONS if name in kwargs}
        super().__init__(*args, **kwargs)
        for name, value in options.items():
            setattr(self, name, tuple(value) if isinstance(value, list) else value)
        if (asked := forced(backend, algorithm)) != AUTO:
            self._choice = asked
        self._describe()  # refuses a bad option now

    def forward(
        self,
        input: Steps,
        hx: Any = None,
        *,
        lengths: Lengths | None = None,
        reset: Steps | None = None,
        all_states: bool = False,
    ) -> Any:
        if isinstance(input, Proxy):
            options = {"lengths": lengths, "reset": reset, "all_states": all_states or None}
            return arguments.fx_leaf(self, input, hx, **options)
        description, training = self._describe(), self.training
        if is_dynamo_compiling() and dynamo.breaks_graph(
            description, training, input, lengths, reset, all_states
        ):
            named: dict[str, Any] = {"lengths": lengths, "reset": reset, "all_states": all_states}
            return dynamo.outside(_Layer.forward, self, input, hx, **named)
        weights = flat_weights(self)
        if lengths is None and reset is None and not all_states:
            # torch.nn does not check the states of packed input.
            x, sizes = input[:2] if type(input) is PackedSequence and hx is None else (input, None)
            if choice.leaves_to_stock(
                description, training, self.batch_first, x, sizes, weights[0]
            ):
                # Bad input goes on to our own checks, which name the cause.
                with contextlib.suppress(*_STOCK_ERRORS):
                    return super().forward(input, hx)
        layer = description, 2 if self.mode == "LSTM" else 1, weights, training
        return arguments.call(*layer, self.batch_first, input, hx, lengths, reset, None, all_states)

    def _describe(self) -> str:
        return describe_stock(
            self.mode,
            self.input_size,
            self.hidden_size,
            self.bias,
            self.num_layers,
            self.bidirectional,
            self.proj_size,
            self.dropout,
            self._choice,
            self.input_dropout,
            self.recurrent_dropout,
            self.zoneout,
            self.recompute,
        )

    _slow_forward = arguments.traced_forward

    def __del__(self) -> None:
        release_idle()

    def extra_repr(self) -> str:
        options = [f"{name}={getattr(self, name)}" for name in EXTRA_OPTIONS if getattr(self, name)]
        return ", ".join([super().extra_repr(), *options, *spelled(self._choice)])


class RNN(_Layer, OneState, nn.RNN):
    """`torch.nn.RNN`, plus variational dropout, zoneout, `recompute` and a choice of back end."""


class LSTM(_Layer, TwoStates, nn.LSTM):
    """`torch.nn.LSTM`, plus variational dropout, zoneout, `recompute` and a choice of back end."""


class GRU(_Layer, OneState, nn.GRU):
    """`torch.nn.GRU`, plus variational dropout, zoneout, `recompute` and a choice of back end."""


dynamo.admit(_Layer)
