"""The activations and clips that a shipped cell can be given."""

from __future__ import annotations

import math as _math
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from recurra import math
from recurra.base.limits import checked_choice
from recurra.graph.cell import shipped
from recurra.math import Value

Clip = float | tuple[float, float] | None

# name -> (function of x, alpha and beta, as far as it has them; ONNX's defaults for those)
_FUNCTIONS: dict[str, tuple[Callable[..., Value], tuple[float, ...]]] = {
    "relu": (math.relu, ()),
    "tanh": (math.tanh, ()),
    "sigmoid": (math.sigmoid, ()),
    "affine": (lambda x, alpha, beta: alpha * x + beta, (1.0, 0.0)),
    "leaky_relu": (math.leaky_relu, (0.01,)),
    "thresholded_relu": (lambda x, alpha: math.where(x <= alpha, 0, x), (1.0,)),
    "scaled_tanh": (lambda x, alpha, beta: alpha * math.tanh(beta * x), (1.0, 1.0)),
    "hard_sigmoid": (math.hard_sigmoid, (0.2, 0.5)),
    "elu": (math.elu, (1.0,)),
    "softsign": (math.softsign, ()),
    "softplus": (math.softplus, ()),
}
NAMES = tuple(_FUNCTIONS)


@shipped
@dataclass(frozen=True)
class Activation:
    """One of ONNX's eleven. `alpha` and `beta` left at None take ONNX's defaults.

    They stay None in an activation that has no such parameter. It can be called inside a cell.
    """

    name: str
    alpha: float | None = None
    beta: float | None = None

    def __post_init__(self) -> None:
        checked_choice("an activation's name", self.name, NAMES)
        defaults = dict(zip(("alpha", "beta"), _FUNCTIONS[self.name][1], strict=False))
        for field in ("alpha", "beta"):
            given = getattr(self, field)
            if field in defaults:
                value = defaults[field] if given is None else checked_finite(field, given)
                object.__setattr__(self, field, value)
            elif given is not None:
                raise ValueError(f"the activation {self.name!r} has no {field}; got {given!r}")

    def __call__(self, x: Value) -> Value:
        function, defaults = _FUNCTIONS[self.name]
        return function(x, *(self.alpha, self.beta)[: len(defaults)])


def as_activation(activation: Activation | str) -> Activation:
    return activation if isinstance(activation, Activation) else Activation(activation)


def checked_activation(name: str, value: Any) -> Activation | str:
    """The name alone where that says it all, so that equal cells compare equal."""
    if isinstance(value, Activation):
        return value.name if value == Activation(value.name) else value
    checked_choice(name, value, NAMES)
    return str(value)


def checked_finite(name: str, value: Any) -> float:
    if not _is_number(value):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not _math.isfinite(value):
        raise ValueError(f"{name} must be finite, got {value!r}")
    return float(value)


def checked_clip(name: str, value: Any) -> Clip:
    """None, a number `c` for `-c..c`, or a pair; the shortest of those that says the same."""
    if value is None:
        return None
    pair = (-value, value) if _is_number(value) else value
    if not isinstance(pair, tuple | list) or len(pair) != 2 or not all(map(_is_number, pair)):
        raise TypeError(f"{name} must be a number, a pair (low, high) or None; got {value!r}")
    low, high = map(float, pair)
    if _is_number(value) and not high > 0:
        raise ValueError(f"{name} must be above 0, or None for no clip; got {value!r}")
    if not low <= high or low == _math.inf or high == -_math.inf:
        raise ValueError(f"{name} must be a range (low, high) with low <= high; got {value!r}")
    if low != -high or not high:
        return low, high
    return None if high == _math.inf else high


def clipped(x: Value, clip: Clip) -> Value:
    if clip is None:
        return x
    return math.clip(x, *(clip if isinstance(clip, tuple) else (-clip, clip)))


def activated(activation: Activation | str, x: Value, clip: Clip = None) -> Value:
    return as_activation(activation)(clipped(x, clip))


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)
