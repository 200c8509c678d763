"""OpenVINO's Cell and Sequence operators. A cell is one step of a sequence, with no T or D axis."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from recurra.base.checks import Weights
from recurra.cells import AUGRU, GRU, LSTM, RNN
from recurra.graph.cell import Cell
from recurra.ops.activations import GATES, OPTIONS, read_activations
from recurra.ops.onnx import sizes_of
from recurra.ops.operator import Operator
from recurra.ops.parameters import Parameter, Settings
from recurra.ops.ports import Port, Ports, Size
from recurra.stack.spec import CHOICES, Spec
from recurra.weights.table import LAYOUTS
from recurra.weights.transfer import read


class _Form(NamedTuple):
    cell: str
    sequence: bool
    version: int

    @property
    def family(self) -> str:
        return self.cell.removeprefix("AU")

    @property
    def has_peepholes(self) -> bool:
        """Whether this is the first LSTMCell, the only one with peepholes and their kin."""
        return self == ("LSTM", False, 1)


_CELL_VERSIONS = (("RNN", 1), ("GRU", 3), ("LSTM", 1), ("LSTM", 4), ("AUGRU", 1))
_SEQUENCE_VERSIONS = (("RNN", 5), ("GRU", 5), ("LSTM", 5), ("AUGRU", 1))


def _parameters(form: _Form) -> list[Parameter]:
    found = [
        Parameter("hidden_size", int),
        Parameter("activations", tuple[str, ...], [*map(str.lower, OPTIONS[form.family].values())]),
        Parameter("activations_alpha", tuple[float, ...], ()),
        Parameter("activations_beta", tuple[float, ...], ()),
        Parameter("clip", float, 0.0),
    ]
    if form.sequence:
        found.append(Parameter("direction", str, "forward", CHOICES["direction"]))
    if form.family == "GRU":
        found.append(Parameter("linear_before_reset", bool, False))
    if form.has_peepholes:
        formats = ("fico", "icof", "ifco", "ifoc", "iofc")
        found += [
            Parameter("input_forget", bool, False),
            Parameter("weights_format", str, "fico", formats),
        ]
    return found


def _ports(form: _Form, settings: Settings) -> Ports:
    steps, each = ("T", "D") if form.sequence else ("", "")
    gates, states = GATES[form.family], "HC" if form.cell == "LSTM" else "H"
    biases = gates + settings.get("linear_before_reset", False)
    inputs = [
        Port("X", "sequence", f"N {steps} I"),
        *(Port(one, "state", f"N {each} H", optional=True) for one in states),
        *([Port("sequence_lengths", "lengths", "N", optional=True)] if form.sequence else []),
        Port("W", "weight", f"{each} {gates}H I"),
        Port("R", "weight", f"{each} {gates}H H"),
        Port("B", "weight", f"{each} {biases}H", optional=True),
        *([Port("P", "weight", "3H", optional=True)] if form.has_peepholes else []),
        *([Port("A", "sequence", f"N {steps} A")] if form.cell == "AUGRU" else []),
    ]
    outputs = [
        *([Port("Y", "sequence", "N D T H")] if form.sequence else []),
        *(Port(f"{one}o", "state", f"N {each} H") for one in states),
    ]
    return Ports(inputs, outputs, sizes_of(settings) | {"A": Size(1, "the operator")})


def _cell(form: _Form, settings: Settings, peepholes: bool) -> Cell:
    wanted, names = OPTIONS[form.family], settings["activations"]
    if len(names) < len(wanted):
        raise ValueError(f"activations has {len(names)} entries; expected {len(wanted)}")
    # A model read from ONNX may list more, but the first serve both directions.
    alphas, betas = settings["activations_alpha"], settings["activations_beta"]
    activations = read_activations(names[: len(wanted)], alphas, betas)
    options: dict[str, Any] = dict(zip(wanted, activations, strict=True))
    if not settings["clip"] >= 0:
        raise ValueError(f"clip must be above 0, or 0 for none; got {settings['clip']}")
    options["gate_clip"] = settings["clip"] or None
    if form.cell == "RNN":
        return RNN(**options)
    if form.cell == "LSTM":
        coupling = "input_from_forget" if settings.get("input_forget") else "none"
        return LSTM(peepholes=peepholes, coupling=coupling, **options)
    reset = "after" if settings["linear_before_reset"] else "before"
    return (GRU if form.cell == "GRU" else AUGRU)(reset=reset, **options)


def _build(
    form: _Form, settings: Settings, sizes: Mapping[str, int], arrays: Weights, dtype: str
) -> tuple[Spec, Weights]:
    biased = "both" if settings.get("linear_before_reset") else "input"
    spec = Spec(
        _cell(form, settings, "P" in arrays),
        sizes["I"],
        sizes["H"],
        direction=settings.get("direction", "forward"),
        layout="batch_major",
        bias=biased if "B" in arrays else "none",
        dtype=dtype,
    )
    layout = replace(
        LAYOUTS["openvino"],
        scope="layer" if form.sequence else "pass",
        lstm=settings.get("weights_format", "fico").replace("c", "g"),
    )
    return spec, read(layout, spec, arrays)


OPERATORS = [
    Operator(
        "openvino",
        form.cell + ("Sequence" if form.sequence else "Cell"),
        form.version,
        _parameters(form),
        partial(_ports, form),
        partial(_build, form),
        zeroes_empty_rows=True,
    )
    for form in (
        *(_Form(cell, False, version) for cell, version in _CELL_VERSIONS),
        *(_Form(cell, True, version) for cell, version in _SEQUENCE_VERSIONS),
    )
]
