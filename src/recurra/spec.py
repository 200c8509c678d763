"""What a stack of recurrent layers is, apart from its weights."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, fields
from functools import cached_property
from types import MappingProxyType
from typing import Any

import numpy as np

from recurra.graph.cell import Cell
from recurra.graph.noise import with_input_dropout, with_recurrent_dropout, with_zoneout
from recurra.graph.step import lower
from recurra.graph.trace import Parameter, Trace, trace
from recurra.limits import MAX_LAYERS, checked_choice, checked_size

CHOICES = {
    "direction": ("forward", "reverse", "bidirectional"),
    "layout": ("time_major", "batch_major", "packed"),
    "bias": ("both", "input", "recurrent", "none"),
    "merge": ("concat", "sum"),
    "dtype": ("float32", "float64"),
}


@dataclass(frozen=True)
class Spec:
    """A cell, its sizes and how its layers are stacked. The dropouts act only in training."""

    cell: Cell
    input_size: int
    hidden_size: int
    num_layers: int = 1
    _: KW_ONLY
    direction: str = "forward"
    layout: str = "time_major"
    bias: str = "both"
    merge: str = "concat"
    dtype: str = "float32"
    dropout: float = 0.0  # between layers, drawn at every step
    input_dropout: float = 0.0  # on each layer's input, drawn once a sequence
    recurrent_dropout: float = 0.0  # on the first state as products read it, drawn once a sequence
    zoneout: float | tuple[float, ...] = 0.0  # for all states, or for each

    def __post_init__(self) -> None:
        if not isinstance(self.cell, Cell):
            raise TypeError(
                "cell must be a cell such as recurra.cells.LSTM(), or a function decorated "
                f"with @recurra.cell(...); got {self.cell!r}"
            )
        tidy: dict[str, Any] = {
            "input_size": checked_size("input_size", self.input_size),
            "hidden_size": checked_size("hidden_size", self.hidden_size),
            "num_layers": checked_size("num_layers", self.num_layers, MAX_LAYERS),
            "zoneout": self._checked_zoneout(),
        }
        for name in ("dropout", "input_dropout", "recurrent_dropout"):
            tidy[name] = _checked_rate(name, getattr(self, name))
        given: Any = self.dtype
        if isinstance(given, np.dtype) or given in (np.float32, np.float64):
            tidy["dtype"] = np.dtype(self.dtype).name
        self.__dict__.update(tidy)
        for name, choices in CHOICES.items():
            checked_choice(name, getattr(self, name), choices)
        if self.merge != "concat" and self.directions == 1:
            raise ValueError(f"merge={self.merge!r} needs direction='bidirectional'")
        for layer in range(min(self.num_layers, 2)):  # a cell that cannot be run is refused here
            lower(self._trace(layer, training=True))
        if self._plain_trace(self.num_layers - 1).output.width != self._pass_width:
            raise ValueError("layers of a cell whose output width follows its input cannot stack")

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @property
    def directions(self) -> int:
        return 2 if self.direction == "bidirectional" else 1

    @cached_property
    def output_size(self) -> int:
        return self._pass_width * (self.directions if self.merge == "concat" else 1)

    @cached_property
    def state_sizes(self) -> tuple[int, ...]:
        return tuple(state.width or self.hidden_size for state in self.cell.states)

    @cached_property
    def parameters(self) -> Mapping[str, Parameter]:
        """Every weight's shape and initial value, by its full name, such as `weight_ih_l0`."""
        return MappingProxyType(
            {
                (name := parameter.name + self._suffix(layer, direction)): parameter._replace(
                    name=name
                )
                for layer in range(self.num_layers)
                for direction in range(self.directions)
                for parameter in self._plain_trace(layer).parameters
            }
        )

    @cached_property
    def _pass_width(self) -> int:
        return self._plain_trace(0).output.width

    def _suffix(self, layer: int, direction: int) -> str:
        return f"_l{layer}_reverse" if direction else f"_l{layer}"

    def _plain_trace(self, layer: int) -> Trace:
        width = self.output_size if layer else self.input_size
        return trace(self.cell, width, self.hidden_size, self.bias)

    def _trace(self, layer: int, training: bool) -> Trace:
        result = self._plain_trace(layer)
        if training:
            result = with_recurrent_dropout(result, self.recurrent_dropout)
            result = with_input_dropout(result, self.dropout if layer else 0, self.input_dropout)
        rates = self.zoneout
        each = rates if isinstance(rates, tuple) else (rates,) * len(result.carries)
        return with_zoneout(result, each, training)

    def _checked_zoneout(self) -> float | tuple[float, ...]:
        if not isinstance(self.zoneout, tuple | list):
            return _checked_rate("zoneout", self.zoneout)
        if len(self.zoneout) != (count := len(self.cell.states)):
            raise ValueError(f"zoneout has {len(self.zoneout)} rates; expected 1 or {count}")
        return tuple(_checked_rate("zoneout", rate) for rate in self.zoneout)


def _checked_rate(name: str, rate: Any) -> float:
    if isinstance(rate, bool) or not isinstance(rate, numbers.Real) or not 0 <= float(rate) <= 1:
        raise ValueError(f"{name} must be a number from 0 to 1, got {rate!r}")
    return float(rate)
