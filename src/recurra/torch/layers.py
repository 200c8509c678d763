"""RNN, LSTM and GRU: torch.nn's own classes with another `forward`."""

from typing import Any

from torch import nn
from torch.fx import Proxy

from recurra.base.memory import release_idle
from recurra.torch.execution import arguments
from recurra.torch.execution.arguments import Lengths, Steps
from recurra.torch.execution.description import AUTO, describe_stock, forced, spelled
from recurra.torch.execution.scripting import NOISE_OPTIONS, OneState, TwoStates


class _Layer(nn.RNNBase):
    """All that a layer needs is in torch.nn's attributes, so changing its class is enough."""

    input_dropout = 0.0
    recurrent_dropout = 0.0
    zoneout: Any = 0.0
    _choice = AUTO

    def __init__(
        self, *args: Any, backend: str = "auto", algorithm: str = "auto", **kwargs: Any
    ) -> None:
        options = {name: kwargs.pop(name) for name in NOISE_OPTIONS if name in kwargs}
        super().__init__(*args, **kwargs)
        for name, rate in options.items():
            setattr(self, name, tuple(rate) if isinstance(rate, list) else rate)
        if (choice := forced(backend, algorithm)) != AUTO:
            self._choice = choice
        self._describe()  # refuses a bad rate now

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
            extras = {"lengths": lengths, "reset": reset, "all_states": all_states or None}
            return arguments.leaf(self, input, hx, extras)
        description = self._describe()
        weights = arguments.live_weights(self, self._flat_weights_names)
        if lengths is None and reset is None and not all_states:
            call = description, self.training, input, weights, hx, self.batch_first
            if results := arguments.quickly(*call):
                return results
        hidden = self.hidden_size
        layer = arguments.Layer(
            description,
            weights,
            self.input_size,
            self.num_layers * (2 if self.bidirectional else 1),
            (self.proj_size or hidden, hidden) if self.mode == "LSTM" else (hidden,),
            self.batch_first,
            self.training,
        )
        return arguments.call(layer, input, hx, lengths, reset, {}, all_states)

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
            self.input_dropout,
            self.recurrent_dropout,
            self.zoneout,
            self._choice,
        )

    def __del__(self) -> None:
        release_idle()

    def extra_repr(self) -> str:
        rates = [f"{name}={getattr(self, name)}" for name in NOISE_OPTIONS if getattr(self, name)]
        return ", ".join([super().extra_repr(), *rates, *spelled(self._choice)])


class RNN(_Layer, OneState, nn.RNN):
    """`torch.nn.RNN`, plus variational dropout, zoneout, and a choice of back end."""


class LSTM(_Layer, TwoStates, nn.LSTM):
    """`torch.nn.LSTM`, plus variational dropout, zoneout, and a choice of back end."""


class GRU(_Layer, OneState, nn.GRU):
    """`torch.nn.GRU`, plus variational dropout, zoneout, and a choice of back end."""
