"""ONNX's RNN, GRU and LSTM, at every opset that changed them."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from recurra.base.checks import Weights
from recurra.base.limits import checked_size
from recurra.cells import GRU, LSTM, RNN, Activation
from recurra.graph.cell import Cell
from recurra.ops.activations import GATES, OPTIONS, onnx_name, read_activations
from recurra.ops.operator import Operator
from recurra.ops.parameters import Parameter, Settings
from recurra.ops.ports import Port, Ports, Size
from recurra.ops.registry import ONNX_DOMAIN
from recurra.stack.spec import CHOICES, Spec
from recurra.weights.features import activations_of, cells_of, require_same_maths
from recurra.weights.table import LAYOUTS
from recurra.weights.transfer import read, without_forget_bias

_VERSIONS = {"RNN": (1, 7, 14, 22), "GRU": (1, 3, 7, 14, 22), "LSTM": (1, 7, 14, 22)}


def attributes_of(spec: Spec) -> tuple[str, dict[str, Any]]:
    """The operator and the attributes of each layer's node, for x in ONNX's default layout."""
    spec = without_forget_bias(spec)
    require_same_maths(LAYOUTS["onnx"], spec)
    cell: Any = cells_of(spec)[0]
    name = type(cell).__name__
    attributes: dict[str, Any] = {"hidden_size": spec.hidden_size, "direction": spec.direction}
    used = [one for cell in cells_of(spec) for one in activations_of(cell).values()]
    if (names := list(map(onnx_name, used))) != [*OPTIONS[name].values()] * spec.directions:
        attributes["activations"] = names
    for field in ("alpha", "beta"):
        if values := [value for one in used if (value := getattr(one, field)) is not None]:
            attributes[f"activation_{field}"] = values
    if cell.gate_clip is not None:
        attributes["clip"] = cell.gate_clip
    if name == "GRU":
        attributes["linear_before_reset"] = int(cell.reset == "after")
    if name == "LSTM" and cell.coupling != "none":
        attributes["input_forget"] = 1
    return name, attributes


def _parameters(name: str, version: int) -> list[Parameter]:
    flags = {
        "output_sequence": version < 7,  # says whether Y is required; it is always given
        "layout": version >= 14,
        "linear_before_reset": name == "GRU" and version >= 3,
        "input_forget": name == "LSTM",
    }
    return [
        Parameter("hidden_size", int),
        Parameter("direction", str, "forward", CHOICES["direction"]),
        Parameter("activations", tuple[str, ...], ()),
        Parameter("activation_alpha", tuple[float, ...], ()),
        Parameter("activation_beta", tuple[float, ...], ()),
        Parameter("clip", float),
        *(Parameter(flag, int, 0, (0, 1)) for flag, exists in flags.items() if exists),
    ]


def sizes_of(settings: Settings) -> dict[str, Size]:
    """The sizes D and H that `direction` and `hidden_size` fix, in ONNX and OpenVINO."""
    sizes = {"D": Size(2 if settings.get("direction") == "bidirectional" else 1, "direction")}
    if settings["hidden_size"] is not None:
        sizes["H"] = Size(checked_size("hidden_size", settings["hidden_size"]), "hidden_size")
    return sizes


def _ports(name: str, settings: Settings) -> Ports:
    batch_major, gates = settings.get("layout"), GATES[name]
    x, y, state = ("N T I", "N T D H", "N D H") if batch_major else ("T N I", "T D N H", "D N H")
    states = "hc" if name == "LSTM" else "h"
    inputs = [
        Port("X", "sequence", x),
        Port("W", "weight", f"D {gates}H I"),
        Port("R", "weight", f"D {gates}H H"),
        Port("B", "weight", f"D {2 * gates}H", optional=True),
        Port("sequence_lens", "lengths", "N", optional=True),
        *(Port(f"initial_{one}", "state", state, optional=True) for one in states),
        *([Port("P", "weight", "D 3H", optional=True)] if name == "LSTM" else []),
    ]
    outputs = [Port("Y", "sequence", y), *(Port(f"Y_{one}", "state", state) for one in states)]
    return Ports(inputs, outputs, sizes_of(settings))


def activations_in(name: str, settings: Settings, directions: int) -> list[Activation]:
    """Those of each direction in turn."""
    usual = [*OPTIONS[name].values()] * directions
    names = settings["activations"] or usual
    alphas, betas = settings["activation_alpha"], settings["activation_beta"]
    if name == "RNN" and len(names) == 2:  # its default has two entries, whatever the direction
        names = names[:directions]
    if len(names) != len(usual):
        raise ValueError(
            f"activations has {len(names)} entries; expected {len(usual)} for a "
            f"{settings['direction']} {name}"
        )
    return read_activations(names, alphas, betas)


def _cell(name: str, settings: Settings, activations: list[Activation], peepholes: bool) -> Cell:
    options: dict[str, Any] = dict(zip(OPTIONS[name], activations, strict=True))
    if (clip := settings["clip"]) is not None and not clip > 0:
        raise ValueError(f"clip must be above 0, got {clip}")
    if name == "LSTM":
        coupling = "forget_from_input" if settings["input_forget"] else "none"
        return LSTM(peepholes=peepholes, coupling=coupling, gate_clip=clip, **options)
    if name == "GRU":
        reset = "after" if settings.get("linear_before_reset") else "before"
        return GRU(reset=reset, gate_clip=clip, **options)
    return RNN(gate_clip=clip, **options)


def _build(
    name: str, settings: Settings, sizes: Mapping[str, int], arrays: Weights, dtype: str
) -> tuple[Spec, Weights]:
    activations, count = activations_in(name, settings, sizes["D"]), len(OPTIONS[name])
    cells = [
        _cell(name, settings, activations[start : start + count], "P" in arrays)
        for start in range(0, len(activations), count)
    ]
    spec = Spec(
        cells[0],
        sizes["I"],
        sizes["H"],
        direction=settings["direction"],
        reverse_cell=cells[1] if sizes["D"] == 2 else None,
        layout="batch_major" if settings.get("layout") else "time_major",
        bias="both" if "B" in arrays else "none",
        dtype=dtype,
    )
    return spec, read(LAYOUTS["onnx"], spec, arrays)


OPERATORS = [
    Operator(
        ONNX_DOMAIN,
        name,
        version,
        _parameters(name, version),
        partial(_ports, name),
        partial(_build, name),
        zeroes_empty_rows=True,
    )
    for name, versions in _VERSIONS.items()
    for version in versions
]
