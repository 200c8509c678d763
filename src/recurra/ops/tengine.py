"""Tengine's GRU, LSTM and RNN, as their parameters mean them.

`mxnet_flag` 0 has the maths and the weights of TensorFlow 1's cells, and 1 those of MXNet.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from recurra.base.checks import Weights
from recurra.base.limits import checked_size
from recurra.cells import GRU, LSTM, RNN
from recurra.graph.cell import Cell
from recurra.ops.activations import GATES
from recurra.ops.operator import Operator
from recurra.ops.parameters import Parameter, Settings
from recurra.ops.ports import Port, Ports, Size
from recurra.stack.spec import Spec
from recurra.weights.table import LAYOUTS
from recurra.weights.transfer import read

# Each operator's parameters, in the order of Tengine's files.
_SHARED = "clip output_len sequence_len input_size hidden_size"
_FIELDS = {
    "GRU": f"{_SHARED} has_clip has_gate_bias has_candidate_bias has_init_state mxnet_flag",
    "LSTM": f"forget_bias {_SHARED} cell_size has_peephole has_projection has_clip has_bias "
    "has_init_state forget_act input_act output_act cellin_act cellout_act mxnet_flag",
    "RNN": f"{_SHARED} has_clip has_bias has_init_state activation",
}
_ACTIVATION_CODES = {1: "sigmoid", 2: "tanh"}  # 0 leaves the usual one
_BIAS_FLAGS = {"has_bias": "all", "has_gate_bias": "gates", "has_candidate_bias": "candidate"}
_UNSET = 1  # the default of every size


def _parameter(name: str) -> Parameter:
    if name in ("clip", "forget_bias"):
        return Parameter(name, float, 0.0)
    if name.endswith(("_len", "_size")):
        return Parameter(name, int, _UNSET)
    return Parameter(name, int, 0, (0, 1, 2) if name.endswith("_act") else (0, 1))


def _ports(name: str, settings: Settings) -> Ports:
    mxnet, sizes = settings.get("mxnet_flag"), _sizes(settings)
    time_major = mxnet or name == "RNN"
    states = {"init_h": "P", "init_c": "H"} if name == "LSTM" else {"init_h": "H"}
    weights = _mxnet_weights(name, settings) if mxnet else _tensorflow_weights(name, settings)
    inputs = [Port("input", "sequence", "T N I" if time_major else "N T I"), *weights]
    if settings["has_init_state"]:
        inputs += [Port(state, "state", width) for state, width in states.items()]
    axes = "T N" if mxnet else "K N" if time_major else "N K"
    output = Port("output", "sequence", f"{axes} {states['init_h']}")
    return Ports(inputs, [output], sizes, kept=None if mxnet else "K")


def _sizes(settings: Settings) -> dict[str, Size]:
    def size(name: str) -> Size:
        return Size(checked_size(name, settings[name]), name)

    sizes = {"H": size("hidden_size"), "P": size("hidden_size"), "K": size("output_len")}
    if settings.get("has_projection"):
        sizes["H"] = size("cell_size")
    elif settings.get("cell_size", _UNSET) not in (_UNSET, settings["hidden_size"]):
        raise ValueError("cell_size differs from hidden_size, which needs has_projection")
    if settings["input_size"] != _UNSET:
        sizes["I"] = size("input_size")
    # MXNet's layers return every step, so output_len can only say how many there are.
    for name in ("sequence_len", *(["output_len"] if settings.get("mxnet_flag") else [])):
        if settings[name] != _UNSET and sizes.setdefault("T", size(name)).value != settings[name]:
            raise ValueError("with mxnet_flag 1, output_len must be 1 or equal sequence_len")
    return sizes


def _tensorflow_weights(name: str, settings: Settings) -> list[Port]:
    """Reads TensorFlow-style weights. Each optional one must be there exactly if flagged."""
    rows: list[tuple[str, str, str | None]]
    if name == "GRU":
        rows = [
            ("gates/kernel", "I+H 2H", None),
            ("gates/bias", "2H", "has_gate_bias"),
            ("candidate/kernel", "I+H H", None),
            ("candidate/bias", "H", "has_candidate_bias"),
        ]
    else:
        rows = [
            ("kernel", f"I+P {GATES[name]}H", None),
            ("bias", f"{GATES[name]}H", "has_bias"),
            *((f"w_{gate}_diag", "H", "has_peephole") for gate in "fio"),
            ("projection", "H P", "has_projection"),
        ]
    return [Port(n, "weight", shape) for n, shape, flag in rows if not flag or settings.get(flag)]


def _mxnet_weights(name: str, settings: Settings) -> list[Port]:
    """Reads MXNet-style weights: the fused `parameters` vector, or its separate arrays."""
    for flag in ("has_peephole", "has_projection"):
        if settings.get(flag):
            raise ValueError(f"{flag} needs mxnet_flag 0")
    units = f"{GATES[name]}H"
    shapes = {
        "i2h_weight": f"{units} I",
        "h2h_weight": f"{units} H",
        "i2h_bias": units,
        "h2h_bias": units,
        "parameters": f"{units}I+{units}H+{2 * GATES[name]}H",
    }
    return [Port(tensor, "weight", shape, optional=True) for tensor, shape in shapes.items()]


def _mxnet_bias(settings: Settings, arrays: Weights) -> str:
    if "parameters" in arrays:
        return "both"
    if missing := [name for name in ("i2h_weight", "h2h_weight") if name not in arrays]:
        raise ValueError(f"the weights {missing} are missing, and so is 'parameters'")
    if "i2h_bias" in arrays:
        return "both" if "h2h_bias" in arrays else "input"
    if "h2h_bias" in arrays:
        return "recurrent"
    if flags := _bias_flags(settings):
        raise ValueError(f"{flags[0]} is set, but i2h_bias and h2h_bias are missing")
    return "none"


def _bias_flags(settings: Settings) -> list[str]:
    return [flag for flag in _BIAS_FLAGS if settings.get(flag)]


def _cell(name: str, settings: Settings) -> Cell:
    if settings["has_clip"] and not settings["clip"] > 0:
        raise ValueError(f"clip must be above 0 when has_clip is set, got {settings['clip']}")
    clip = settings["clip"] if settings["has_clip"] else None
    if name == "RNN":
        return RNN(gate_clip=clip)
    if name == "GRU":
        if settings["mxnet_flag"]:
            return GRU(gate_clip=clip)
        flags = _bias_flags(settings)
        biases = _BIAS_FLAGS[flags[0]] if len(flags) == 1 else "all"
        return GRU(reset="before", gate_clip=clip, biases=biases)

    def activation(field: str, usual: str) -> str:
        return _ACTIVATION_CODES.get(settings[f"{field}_act"], usual)

    gates = {activation(gate, "sigmoid") for gate in ("forget", "input", "output")}
    if len(gates) > 1:
        raise ValueError("forget_act, input_act and output_act must name one activation")
    return LSTM(
        peepholes=bool(settings["has_peephole"]),
        proj_size=settings["hidden_size"] if settings["has_projection"] else 0,
        gate_activation=gates.pop(),
        candidate_activation=activation("cellin", "tanh"),
        output_activation=activation("cellout", "tanh"),
        gate_clip=clip,
        forget_bias=settings["forget_bias"],
    )


def _build(
    name: str, settings: Settings, sizes: Mapping[str, int], arrays: Weights, dtype: str
) -> tuple[Spec, Weights]:
    options: dict[str, Any]
    if settings.get("mxnet_flag"):
        fused = "parameters" in arrays
        layout = LAYOUTS["mxnet_fused"] if fused else replace(LAYOUTS["mxnet"], names=None)
        options = {"bias": _mxnet_bias(settings, arrays)}
    else:
        layout = LAYOUTS["tensorflow"]
        arrays = {n.replace("projection", "projection/kernel"): a for n, a in arrays.items()}
        options = {
            "bias": "input" if _bias_flags(settings) else "none",
            "layout": "time_major" if name == "RNN" else "batch_major",
            "output_len": sizes["K"],
        }
    spec = Spec(_cell(name, settings), sizes["I"], sizes["H"], dtype=dtype, **options)
    return spec, read(layout, spec, arrays)


OPERATORS = [
    Operator(
        "tengine",
        name,
        1,
        [*map(_parameter, fields.split())],
        partial(_ports, name),
        partial(_build, name),
    )
    for name, fields in _FIELDS.items()
]
