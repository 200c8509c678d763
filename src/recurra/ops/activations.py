"""Lists of activations, with their queues of alphas and betas, as ONNX and OpenVINO write them."""

from collections.abc import Sequence

from recurra.cells.activations import NAMES, Activation

# By the operator's cell, the options that its list gives in turn, and their defaults.
OPTIONS = {
    "RNN": {"activation": "Tanh"},
    "GRU": {"gate_activation": "Sigmoid", "candidate_activation": "Tanh"},
    "LSTM": {
        "gate_activation": "Sigmoid",
        "candidate_activation": "Tanh",
        "output_activation": "Tanh",
    },
}
GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def onnx_name(activation: Activation) -> str:
    return activation.name.title().replace("_", "")


_KNOWN = {onnx_name(one).lower(): one for one in map(Activation, NAMES)}


def read_activations(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> list[Activation]:
    """Parses names, in any case. Only an activation that has an alpha or a beta takes one."""
    alpha, beta, found = iter(alphas), iter(betas), []
    for name in names:
        if (usual := _KNOWN.get(name.strip().lower())) is None:
            known = ", ".join(map(onnx_name, _KNOWN.values()))
            raise ValueError(f"activations must be among {known}; got {name!r}")
        found.append(
            Activation(
                usual.name,
                None if usual.alpha is None else next(alpha, None),
                None if usual.beta is None else next(beta, None),
            )
        )
    return found
