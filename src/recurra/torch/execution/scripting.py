"""What `torch.jit.script` compiles in place of a layer's `forward`: PyTorch's own operators.

A scripted module must run where Python is absent, so it cannot hold our kernels. The usual hook,
`__prepare_scriptable__`, would leave the stock layer in the live model; overloads do not.
"""

from types import FunctionType
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from recurra.torch.execution.description import AUTO, spelled

EXTRA_OPTIONS = ("input_dropout", "recurrent_dropout", "zoneout", "recompute")  # torch.nn lacks


def renamed(method: Any, name: str) -> Any:
    """A copy of `method`. TorchScript knows methods by name, and refuses a second `forward`."""
    copy = FunctionType(method.__code__, method.__globals__, name, method.__defaults__)
    copy.__annotations__ = method.__annotations__
    return copy


def refuse_forced(module: Any) -> Any:
    """Refuses to script a module with a forced back end, as TorchScript would ignore it."""
    if module._choice not in (AUTO, ("vendor", "auto")):
        forced = ", ".join(spelled(module._choice))
        raise RuntimeError(f"torch.jit.script cannot express {forced}; use torch.export")
    return module


class _Scriptable(nn.RNNBase):
    __overloads__ = {"forward": ["_script_padded", "_script_packed"]}  # noqa: RUF012

    def __prepare_scriptable__(self) -> Self:
        for option in EXTRA_OPTIONS:
            if getattr(self, option):
                raise RuntimeError(f"torch.jit.script cannot express {option}; use torch.export")
        refuse_forced(self)
        self._update_flat_weights()
        return self

    def __dir__(self) -> list[str]:
        """Hides the exported methods from `torch.jit.trace` if the layer has hooks.

        The tracer compiles a module that exports any, hooks included, and few hooks compile.
        """
        names: list[str] = super().__dir__()  # type: ignore[no-untyped-call]
        tracing = torch.jit._trace._trace_module_map is not None
        if tracing and (self._forward_hooks or self._forward_pre_hooks):
            return [name for name in names if name not in _Scriptable.__overloads__["forward"]]
        return names

    def _script_run(
        self,
        x: Tensor,
        batch_sizes: Tensor | None,
        order: Tensor | None,
        inverse: Tensor | None,
        hx: list[Tensor],
    ) -> tuple[Tensor, list[Tensor]]:
        unbatched, rows = batch_sizes is None and x.dim() == 2, 0 if self.batch_first else 1
        if unbatched:
            x, hx = x.unsqueeze(rows), [state.unsqueeze(1) for state in hx]
        self.check_input(x, batch_sizes)
        passes, batch, width = self.get_expected_hidden_size(x, batch_sizes)
        widths = [width, self.hidden_size] if self.mode == "LSTM" else [width]
        if len(hx) == 0:
            hx = [x.new_zeros([passes, batch, size]) for size in widths]
        for k, state in enumerate(hx):
            self.check_hidden_size(state, (passes, batch, widths[k]))
        if order is not None:
            hx = [state.index_select(1, order) for state in hx]

        weights: list[Tensor] = self._flat_weights  # type: ignore[assignment]
        h = hx[0]
        options = self.bias, self.num_layers, self.dropout, self.training, self.bidirectional
        if self.mode == "LSTM":
            hx = [h, hx[1]]  # the ONNX exporter takes only a list that is spelled out
            if batch_sizes is None:
                y, h, c = torch.lstm(x, hx, weights, *options, self.batch_first)
            else:
                y, h, c = torch.lstm(x, batch_sizes, hx, weights, *options)
            final = [h, c]
        else:
            if batch_sizes is None:
                if self.mode == "GRU":
                    y, h = torch.gru(x, h, weights, *options, self.batch_first)
                elif self.mode == "RNN_TANH":
                    y, h = torch.rnn_tanh(x, h, weights, *options, self.batch_first)
                else:
                    y, h = torch.rnn_relu(x, h, weights, *options, self.batch_first)
            elif self.mode == "GRU":
                y, h = torch.gru(x, batch_sizes, h, weights, *options)
            elif self.mode == "RNN_TANH":
                y, h = torch.rnn_tanh(x, batch_sizes, h, weights, *options)
            else:
                y, h = torch.rnn_relu(x, batch_sizes, h, weights, *options)
            final = [h]

        if inverse is not None:
            final = [state.index_select(1, inverse) for state in final]
        if unbatched:
            y, final = y.squeeze(rows), [state.squeeze(1) for state in final]
        return y, final


class OneState(_Scriptable):
    @torch.jit.export
    def _script_padded(self, input: Tensor, hx: Tensor | None = None) -> tuple[Tensor, Tensor]:
        y, final = self._script_run(input, None, None, None, [] if hx is None else [hx])
        return y, final[0]

    @torch.jit.export
    def _script_packed(
        self, input: PackedSequence, hx: Tensor | None = None
    ) -> tuple[PackedSequence, Tensor]:
        x, sizes, order, inverse = input
        y, final = self._script_run(x, sizes, order, inverse, [] if hx is None else [hx])
        return PackedSequence(y, sizes, order, inverse), final[0]


class TwoStates(_Scriptable):
    @torch.jit.export
    def _script_padded(
        self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        y, final = self._script_run(input, None, None, None, [] if hx is None else [hx[0], hx[1]])
        return y, (final[0], final[1])

    @torch.jit.export
    def _script_packed(
        self, input: PackedSequence, hx: tuple[Tensor, Tensor] | None = None
    ) -> tuple[PackedSequence, tuple[Tensor, Tensor]]:
        x, sizes, order, inverse = input
        y, final = self._script_run(x, sizes, order, inverse, [] if hx is None else [hx[0], hx[1]])
        return PackedSequence(y, sizes, order, inverse), (final[0], final[1])
