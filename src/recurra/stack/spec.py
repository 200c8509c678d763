"""Spec: the description of a stack of recurrent layers, apart from its weights."""

from __future__ import annotations

import math
import numbers
from collections.abc import Hashable, Mapping
from dataclasses import KW_ONLY, InitVar, dataclass, field, fields
from types import MappingProxyType
from typing import Any

import numpy as np

from recurra.base.caching import cached_property
from recurra.base.limits import MAX_LAYERS, checked_choice, checked_size
from recurra.graph.axes_step import lower_axes
from recurra.graph.cell import Cell, Fixed, State, input_shape, spelled, state_shape
from recurra.graph.nodes import Shape
from recurra.graph.noise import scalars, with_input_dropout, with_recurrent_dropout, with_zoneout
from recurra.graph.parameters import Parameter
from recurra.graph.step import lower
from recurra.graph.trace import Setting, Trace
from recurra.stack.traced_cell import TracedCell, keeps_traces

CHOICES = {
    "direction": ("forward", "reverse", "bidirectional"),
    "layout": ("time_major", "batch_major", "packed"),
    "bias": ("both", "input", "recurrent", "none"),
    "merge": ("concat", "sum"),
    "merge_at": ("each_layer", "end"),
    "input_mode": ("linear", "skip"),
    "dtype": ("float32", "float64", "float16", "bfloat16"),
    "compute_dtype": ("float32", "float64"),
    "matmul_precision": ("highest", "high", "medium"),
}
WEIGHT_DTYPES = ("float16", "bfloat16", "int8")
_MAX_OUTPUT_LEN = 1 << 40
_LARGEST_BFLOAT16 = (2 - 2**-7) * 2.0**127


class _Implied(str):
    """A compute type that follows from `dtype`, and so follows it through `dataclasses.replace`."""


@keeps_traces
@dataclass(frozen=True, eq=False)
class Spec:
    """A cell, its sizes and how its layers are stacked. The dropouts act only in training.

    It traces the cell when it is made, and those graphs are what it runs, saves and compares. They
    go with it through copies, pickles and any `dataclasses.replace` that does not name the cell.
    """

    # Of `cell` and `reverse_cell`. `dataclasses.replace` hands it on; it must be declared first.
    _traced: InitVar[tuple[TracedCell, ...]] = field(default=(), kw_only=True)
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
    weight_dtype: str | None = None  # of the matrices, if quantized; for inference only
    matmul_precision: str = "highest"  # else float32 products may round operands, to 16 or 8 bits
    dropout: float = 0.0  # between layers, drawn at every step
    input_dropout: float = 0.0  # on each layer's input, drawn once a sequence
    recurrent_dropout: float = 0.0  # on the first state as products read it, drawn once a sequence
    zoneout: float | tuple[float, ...] = 0.0  # for all states, or for each

    def __post_init__(self, earlier: tuple[TracedCell, ...]) -> None:
        cells = {"cell": self.cell}
        if self.reverse_cell is not None:
            cells["reverse_cell"] = self.reverse_cell
        self.__dict__["_traced"] = tuple(_traced_cell(*named, earlier) for named in cells.items())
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
        self._trace()

    def __repr__(self) -> str:
        return spelled(self)

    def __eq__(self, other: object) -> bool:
        return self._key == other._key if type(other) is type(self) else NotImplemented

    def __hash__(self) -> int:
        return self._hash

    def __deepcopy__(self, memo: object = None) -> Spec:
        return self

    __copy__ = __deepcopy__

    def __getstate__(self) -> dict[str, Any]:
        """A cell is pickled by name, and may differ where it is loaded. So its graphs go too."""
        state, graphs = {each.name: getattr(self, each.name) for each in fields(self)}, {}
        for name, one in zip(_CELLS, traced_cells(self), strict=False):
            if one.shipped is None:
                graphs[name] = one.encoded()
            else:
                state[name] = one.shipped
        return state | {"graphs": graphs}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        graphs = self.__dict__.pop("graphs", {})  # version 0.1.0 stored none
        self.__dict__["fill"] = checked_fill(self.fill, self.dtype)
        self.__dict__["_traced"] = tuple(
            TracedCell(cell, TracedCell.decoded(cell, graphs[name]) if name in graphs else None)
            for name in _CELLS
            if (cell := state[name]) is not None
        )
        self._trace()

    @property
    def directions(self) -> int:
        return 2 if self.direction == "bidirectional" else 1

    @property
    def states(self) -> tuple[State, ...]:
        """The cell's states."""
        return traced_cells(self)[0].states

    @property
    def inputs(self) -> Mapping[str, int]:
        """The cell's further inputs by name, each with its elements for one step of one row."""
        return MappingProxyType({n: math.prod(shape) for n, shape in input_shapes(self).items()})

    @cached_property
    def output_size(self) -> int:
        """The width of the output, or of all outputs together if the cell has several."""
        return sum(output_sizes(self))

    @cached_property
    def state_shapes(self) -> tuple[Shape, ...]:
        """Of each state, for one row of one layer and direction."""
        return tuple(state_shape(state, self.hidden_size) for state in self.states)

    @cached_property
    def state_sizes(self) -> tuple[int, ...]:
        return tuple(map(math.prod, self.state_shapes))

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

    @cached_property
    def _key(self) -> Hashable:
        options = (getattr(self, name) for name in OPTIONS if name not in _CELLS)
        return *options, *(one.key() for one in traced_cells(self))

    @cached_property
    def _hash(self) -> int:
        return hash(self._key)

    def _trace(self) -> None:
        """Traces the first layer and the others. A cell that cannot be run is refused here."""
        for layer in range(min(self.num_layers, 2)):
            for direction, cell in enumerate(traced_cells(self)):
                cell.add(_setting(self, layer))
                if (traced := noisy_trace(self, layer, True, direction)).has_axes:
                    lower_axes(traced, False, True)
                else:
                    lower(traced, False)
                widths, expected = map(_output_widths, (traced, plain_trace(self, 0)))
                if widths != expected:
                    raise ValueError(
                        f"reverse_cell has outputs of width {', '.join(map(str, widths))}; "
                        f"expected {', '.join(map(str, expected))}, as cell has"
                        if direction
                        else "layers of a cell whose output width follows its input cannot stack"
                    )
        for cell in traced_cells(self):
            cell.finish()
        if self.weight_dtype and has_axes(self):
            raise ValueError(
                f"weight_dtype={self.weight_dtype!r} is not implemented for a cell with axes"
            )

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
            if self.directions == 1 and (
                isinstance(value := getattr(self, name), Cell) or value != usual
            ):
                raise ValueError(f"{name}={value!r} needs direction='bidirectional'")
        if self.reverse_cell is None:
            return
        first, second = traced_cells(self)
        if repr(first.states) != repr(second.states) or first.inputs != second.inputs:
            raise ValueError(
                "reverse_cell must declare the same states and inputs as cell; "
                f"got {self.reverse_cell!r} and {self.cell!r}"
            )
        if first.cell is second.cell or (first.shipped and first.shipped == second.shipped):
            self.__dict__.update(reverse_cell=None, _traced=(first,))

    def _checked_zoneout(self) -> float | tuple[float, ...]:
        if not isinstance(self.zoneout, tuple | list):
            return _checked_rate("zoneout", self.zoneout)
        if len(self.zoneout) != (count := len(self.states)):
            raise ValueError(f"zoneout has {len(self.zoneout)} rates; expected 1 or {count}")
        return tuple(_checked_rate("zoneout", rate) for rate in self.zoneout)


OPTIONS = tuple(each.name for each in fields(Spec))
_CELLS = ("cell", "reverse_cell")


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
    """The width of the first output of one direction of one layer."""
    return plain_trace(spec, 0).output.width


def output_sizes(spec: Spec) -> list[int]:
    """The width of each output, with its directions merged. Only the first feeds the next layer."""
    copies = spec.directions if spec.merge == "concat" else 1
    return [width * copies for width in _output_widths(plain_trace(spec, 0))]


def _output_widths(trace: Trace) -> list[int]:
    return [output.width for output in (trace.output, *trace.others)]


def input_shapes(spec: Spec) -> dict[str, Shape]:
    """Of each further input, for one step of one row."""
    return {name: input_shape(form) for name, form in traced_cells(spec)[0].inputs.items()}


def fixed_inputs(spec: Spec) -> list[str]:
    """The further inputs that are the same at every step."""
    return [name for name, form in traced_cells(spec)[0].inputs.items() if isinstance(form, Fixed)]


def has_axes(spec: Spec) -> bool:
    """Whether any layer needs more than the operations on vectors. All then run as recurrences."""
    return any(trace.has_axes for cell in traced_cells(spec) for trace in cell.traces.values())


def traced_cells(spec: Spec) -> tuple[TracedCell, ...]:
    """The spec's cell, and its reverse cell if it has one, as they were when it was made."""
    cells: tuple[TracedCell, ...] = spec.__dict__["_traced"]
    return cells


def plain_trace(spec: Spec, layer: int, direction: int = 0) -> Trace:
    """One pass's step, as its cell has it."""
    return traced_cells(spec)[-1 if direction else 0].traces[_setting(spec, layer)]


def _setting(spec: Spec, layer: int) -> Setting:
    if not layer:
        return spec.input_size, spec.hidden_size, spec.bias, spec.input_mode
    width = pass_width(spec) if spec.merge_at == "end" else output_sizes(spec)[0]
    return width, spec.hidden_size, spec.bias, "linear"


def noisy_trace(spec: Spec, layer: int, training: bool, direction: int = 0) -> Trace:
    """One pass's step with zoneout, and in `training` with dropout."""
    result = plain_trace(spec, layer, direction)
    if training:
        between, shared = spec.dropout if layer else 0, spec.merge_at != "end"
        result = with_recurrent_dropout(result, spec.recurrent_dropout)
        result = with_input_dropout(result, between, spec.input_dropout, shared)
    return with_zoneout(result, _zoneout_rates(spec), training)


def noise_scalars(spec: Spec) -> dict[str, float]:
    """The values of the scalars in `noisy_trace`."""
    names = "dropout", "input_dropout", "recurrent_dropout"
    return scalars({name: getattr(spec, name) for name in names}, _zoneout_rates(spec))


def _zoneout_rates(spec: Spec) -> tuple[float, ...]:
    rates = spec.zoneout
    return rates if isinstance(rates, tuple) else (rates,) * len(spec.states)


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


def _traced_cell(name: str, cell: Any, earlier: tuple[TracedCell, ...]) -> TracedCell:
    if not isinstance(cell, Cell):
        raise TypeError(
            f"{name} must be a cell such as recurra.cells.LSTM(), or a function decorated "
            f"with @recurra.cell(...); got {cell!r}"
        )
    return TracedCell(cell, next((one for one in earlier if one.cell is cell), None))


def _checked_rate(name: str, rate: Any) -> float:
    if isinstance(rate, bool) or not isinstance(rate, numbers.Real) or not 0 <= float(rate) <= 1:
        raise ValueError(f"{name} must be a number from 0 to 1, got {rate!r}")
    return float(rate)
