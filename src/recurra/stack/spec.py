"""What a stack of recurrent layers is, apart from its weights."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, fields
from functools import cached_property
from types import MappingProxyType
from typing import Any

import numpy as np

from recurra.base.limits import MAX_LAYERS, checked_choice, checked_size
from recurra.graph.cell import Cell, spelled
from recurra.graph.noise import with_input_dropout, with_recurrent_dropout, with_zoneout
from recurra.graph.step import lower
from recurra.graph.trace import Parameter, Trace, trace

CHOICES = {
    "direction": ("forward", "reverse", "bidirectional"),
    "layout": ("time_major", "batch_major", "packed"),
    "bias": ("both", "input", "recurrent", "none"),
    "merge": ("concat", "sum"),
    "merge_at": ("each_layer", "end"),
    "input_mode": ("linear", "skip"),
    "dtype": ("float32", "float64", "float16", "bfloat16"),
    "compute_dtype": ("float32", "float64"),
}
WEIGHT_DTYPES = ("float16", "bfloat16", "int8")
_MAX_OUTPUT_LEN = 1 << 40
_LARGEST_BFLOAT16 = (2 - 2**-7) * 2.0**127


class _Implied(str):
    """A compute type that follows from `dtype`, and so follows it through `dataclasses.replace`."""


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
    merge_at: str = "each_layer"  # "end": two stacks, joined only after their last layers
    reverse_cell: Cell | None = None  # the second direction's cell, if it differs
    input_mode: str = "linear"  # "skip": the first layer adds x to every gate, with no matrix
    fill: float = 0.0  # the output past each row's length
    output_len: int | None = None  # the output holds only each row's last steps
    dtype: str = "float32"  # of x, y and the state
    compute_dtype: str = _Implied("float32")  # of weights and arithmetic; float64 if `dtype` is
    weight_dtype: str | None = None  # of the matrices, if narrower; for inference only
    dropout: float = 0.0  # between layers, drawn at every step
    input_dropout: float = 0.0  # on each layer's input, drawn once a sequence
    recurrent_dropout: float = 0.0  # on the first state as products read it, drawn once a sequence
    zoneout: float | tuple[float, ...] = 0.0  # for all states, or for each

    def __post_init__(self) -> None:
        _check_cell("cell", self.cell)
        tidy: dict[str, Any] = {
            "input_size": checked_size("input_size", self.input_size),
            "hidden_size": checked_size("hidden_size", self.hidden_size),
            "num_layers": checked_size("num_layers", self.num_layers, MAX_LAYERS),
            "zoneout": self._checked_zoneout(),
        }
        for name in ("dropout", "input_dropout", "recurrent_dropout"):
            tidy[name] = _checked_rate(name, getattr(self, name))
        if self.output_len is not None:
            tidy["output_len"] = checked_size("output_len", self.output_len, _MAX_OUTPUT_LEN)
        self.__dict__.update(tidy | self._checked_dtypes())
        for name, choices in CHOICES.items():
            checked_choice(name, getattr(self, name), choices)
        self.__dict__["fill"] = checked_fill(self.fill, self.dtype)
        self._check_directions()
        if self.input_mode == "skip" and self.input_size != self.hidden_size:
            raise ValueError(
                "input_mode='skip' needs input_size equal to hidden_size; "
                f"got {self.input_size} and {self.hidden_size}"
            )
        for layer in range(min(self.num_layers, 2)):  # a cell that cannot be run is refused here
            for direction in range(1 if self.reverse_cell is None else 2):
                lower(traced := noisy_trace(self, layer, True, direction))
                if traced.output.width != pass_width(self):
                    raise ValueError(
                        f"reverse_cell has outputs of width {traced.output.width}; "
                        f"expected {pass_width(self)}, as cell has"
                        if direction
                        else "layers of a cell whose output width follows its input cannot stack"
                    )

    def __repr__(self) -> str:
        return spelled(self)

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self.__dict__["fill"] = checked_fill(self.fill, self.dtype)

    @property
    def directions(self) -> int:
        return 2 if self.direction == "bidirectional" else 1

    @cached_property
    def output_size(self) -> int:
        return pass_width(self) * (self.directions if self.merge == "concat" else 1)

    @cached_property
    def state_sizes(self) -> tuple[int, ...]:
        return tuple(state.width or self.hidden_size for state in self.cell.states)

    @cached_property
    def parameters(self) -> Mapping[str, Parameter]:
        """Every weight's shape and initial value, by its full name, such as `weight_ih_l0`."""
        named = (
            parameter._replace(name=parameter.name + suffix(layer, direction))
            for layer in range(self.num_layers)
            for direction in range(self.directions)
            for parameter in plain_trace(self, layer, direction).parameters
        )
        return MappingProxyType({parameter.name: parameter for parameter in named})

    def _checked_dtypes(self) -> dict[str, Any]:
        data, compute, weight = map(_named, (self.dtype, self.compute_dtype, self.weight_dtype))
        implied = _Implied("float64" if data == "float64" else "float32")
        if compute is None or isinstance(compute, _Implied) or compute == implied:
            compute = implied
        elif compute == "float32":
            raise ValueError("compute_dtype='float32' is narrower than dtype='float64'")
        if weight is not None:
            checked_choice("weight_dtype", weight, WEIGHT_DTYPES)
            if compute == "float64":
                raise ValueError(f"weight_dtype={weight!r} needs float32 arithmetic, not float64")
        return {"dtype": data, "compute_dtype": compute, "weight_dtype": weight}

    def _check_directions(self) -> None:
        for name, usual in (
            ("merge", "concat"),
            ("merge_at", "each_layer"),
            ("reverse_cell", None),
        ):
            if self.directions == 1 and (value := getattr(self, name)) != usual:
                raise ValueError(f"{name}={value!r} needs direction='bidirectional'")
        if (other := self.reverse_cell) is None:
            return
        _check_cell("reverse_cell", other)
        if (other.states, dict(other.inputs)) != (self.cell.states, dict(self.cell.inputs)):
            raise ValueError(
                "reverse_cell must declare the same states and inputs as cell; "
                f"got {other!r} and {self.cell!r}"
            )
        if other == self.cell:
            self.__dict__["reverse_cell"] = None

    def _checked_zoneout(self) -> float | tuple[float, ...]:
        if not isinstance(self.zoneout, tuple | list):
            return _checked_rate("zoneout", self.zoneout)
        if len(self.zoneout) != (count := len(self.cell.states)):
            raise ValueError(f"zoneout has {len(self.zoneout)} rates; expected 1 or {count}")
        return tuple(_checked_rate("zoneout", rate) for rate in self.zoneout)


OPTIONS = tuple(field.name for field in fields(Spec))


def check_overrides(overrides: Mapping[str, Any]) -> None:
    for name in overrides.keys() - OPTIONS:
        raise TypeError(f"{name} is no option of a Spec; those are {', '.join(OPTIONS)}")


def suffix(layer: int, direction: int) -> str:
    """What the names of a pass's weights end in."""
    return f"_l{layer}_reverse" if direction else f"_l{layer}"


def moved_to(layer: int, name: str) -> str:
    """The name that a weight of layer 0 has in another layer."""
    return suffix(layer, 0).join(name.rsplit(suffix(0, 0), 1))


def pass_width(spec: Spec) -> int:
    """What one direction of one layer writes."""
    return plain_trace(spec, 0).output.width


def plain_trace(spec: Spec, layer: int, direction: int = 0) -> Trace:
    """One pass's step, as its cell has it."""
    cell = spec.reverse_cell if direction and spec.reverse_cell else spec.cell
    if not layer:
        return trace(cell, spec.input_size, spec.hidden_size, spec.bias, spec.input_mode)
    width = pass_width(spec) if spec.merge_at == "end" else spec.output_size
    return trace(cell, width, spec.hidden_size, spec.bias, "linear")


def noisy_trace(spec: Spec, layer: int, training: bool, direction: int = 0) -> Trace:
    """One pass's step with zoneout, and in `training` with dropout."""
    result = plain_trace(spec, layer, direction)
    if training:
        between, shared = spec.dropout if layer else 0, spec.merge_at != "end"
        result = with_recurrent_dropout(result, spec.recurrent_dropout)
        result = with_input_dropout(result, between, spec.input_dropout, shared)
    rates = spec.zoneout
    each = rates if isinstance(rates, tuple) else (rates,) * len(result.carries)
    return with_zoneout(result, each, training)


def checked_fill(fill: Any, dtype: str) -> float:
    """There is one NaN and one zero, so that specs with the same fill are equal."""
    is_number = isinstance(fill, numbers.Real) or type(fill).__name__ == "bfloat16"
    if isinstance(fill, bool) or not is_number:
        raise TypeError(f"fill must be a number, got {fill!r}")
    largest = _LARGEST_BFLOAT16 if dtype == "bfloat16" else float(np.finfo(dtype).max)
    if largest < abs(fill if isinstance(fill, int) else float(fill)) < math.inf:
        raise ValueError(f"fill is {fill!r}, which is beyond the range of {dtype}")
    return math.nan if math.isnan(fill) else float(fill) + 0.0


def _named(dtype: Any) -> Any:
    is_numpy = isinstance(dtype, type) and issubclass(dtype, np.generic)
    return np.dtype(dtype).name if is_numpy or isinstance(dtype, np.dtype) else dtype


def _check_cell(name: str, cell: Any) -> None:
    if not isinstance(cell, Cell):
        raise TypeError(
            f"{name} must be a cell such as recurra.cells.LSTM(), or a function decorated "
            f"with @recurra.cell(...); got {cell!r}"
        )


def _checked_rate(name: str, rate: Any) -> float:
    if isinstance(rate, bool) or not isinstance(rate, numbers.Real) or not 0 <= float(rate) <= 1:
        raise ValueError(f"{name} must be a number from 0 to 1, got {rate!r}")
    return float(rate)
