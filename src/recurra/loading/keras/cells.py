"""The cell that a Keras layer's configuration describes."""

import reprlib
from collections.abc import Mapping
from typing import Any

from recurra.cells import GRU, LSTM, RNN, Activation
from recurra.cells.keras_cell import ACTIVATIONS, KerasCell
from recurra.graph.cell import Cell

GATES = {"LSTM": 4, "GRU": 3, "SimpleRNN": 1}
OLD_HARD_SIGMOID = "hard_sigmoid of Keras 2"

_SHIPPED = {
    **{
        name: Activation(name)
        for name in ("tanh", "sigmoid", "relu", "elu", "softsign", "softplus")
    },
    "linear": Activation("affine"),
    "leaky_relu": Activation("leaky_relu", 0.2),
    "hard_sigmoid": Activation("hard_sigmoid", 1 / 6, 0.5),
    OLD_HARD_SIGMOID: Activation("hard_sigmoid", 0.2, 0.5),
}
_ALIASES = {None: "linear", "swish": "silu", "hard_swish": "hard_silu"}


def kind_with(gates: float) -> str:
    for kind, count in GATES.items():
        if count == gates:
            return kind
    raise ValueError(f"its kernels have {gates:g} gates, and so are none of {', '.join(GATES)}'s")


def cell_of(kind: str, config: Mapping[str, Any], reset_after: bool) -> Cell:
    """A shipped cell where one has these activations, since those convert to other formats."""
    main = _activation(config.get("activation", "tanh"))
    gate = _activation(config.get("recurrent_activation", "sigmoid"))
    if any(isinstance(one, str) and one not in _SHIPPED for one in (main, gate)):
        return KerasCell(f"{kind}Cell", _general(main), _general(gate), reset_after, ())
    main, gate = (_SHIPPED.get(one, one) if isinstance(one, str) else one for one in (main, gate))
    if kind == "SimpleRNN":
        return RNN(main)
    if kind == "LSTM":
        return LSTM(gate_activation=gate, candidate_activation=main, output_activation=main)
    reset = "after" if reset_after else "before"
    return GRU(reset=reset, gate_activation=gate, candidate_activation=main)


def _activation(entry: Any) -> Activation | str:
    match entry:
        case None | str():
            return _ALIASES.get(entry, entry) or "linear"
        case {"class_name": "LeakyReLU", "config": {"negative_slope": slope} | {"alpha": slope}}:
            return Activation("leaky_relu", slope)
        case {"class_name": "function", "module": str(module), "config": str(name)} if (
            module.startswith(("keras.", "tensorflow."))
        ):
            return name
        case {"class_name": "function", "config": name} | {"class_name": name}:
            entry = name
    raise _unknown(entry)


def _general(name: Activation | str) -> str:
    if not isinstance(name, str) or name not in ACTIVATIONS:
        raise _unknown(name)
    return name


def _unknown(activation: Any) -> ValueError:
    return ValueError(
        f"its activation {reprlib.repr(activation)} is none of Keras 3's "
        f"{', '.join(sorted(ACTIVATIONS))}: write the layer as a cell of your own"
    )
