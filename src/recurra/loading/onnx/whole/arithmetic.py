"""The element-wise operators."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from recurra.base.limits import dtype_named
from recurra.graph.axes import formulas
from recurra.loading.onnx import schema
from recurra.loading.onnx.whole.table import OPERATORS, operator
from recurra.loading.onnx.whole.tensor import FLOAT, Tensor

_LARGEST_MULTIPLIED_POWER = 16


def _unary(name: str) -> Callable[[Tensor], Tensor]:
    return lambda x: x.apply(name)


def _folded(name: str) -> Callable[..., Tensor]:
    return lambda *xs: functools.reduce(lambda a, b: a.apply(name, b), xs)


def _not(x: Tensor) -> Tensor:
    return x.apply("equal", 0)


def _sign(x: Tensor) -> Tensor:
    return x.apply("less", 0).where(-1, x.like(0).apply("less", x).where(1, x))


def softplus(x: Tensor) -> Tensor:
    return x.apply("max", 0) + (-x.apply("abs")).apply("exp").apply("log1p")


_SAME_NAME = "Abs Atan Cos Erf Exp Floor Log Neg Sigmoid Sin Sqrt Tanh"
_SAME_NAME_OF_SEVERAL = "Add Sub Mul Min Max Less Equal"
OPERATORS |= {name: _unary(name.lower()) for name in _SAME_NAME.split()}
OPERATORS |= {name: _folded(name.lower()) for name in _SAME_NAME_OF_SEVERAL.split()}
OPERATORS |= {name.capitalize(): function for name, function in formulas.ELEMENTWISE.items()}
OPERATORS |= {
    "Sum": _folded("add"),
    "Mean": lambda *xs: _folded("add")(*xs) / len(xs),
    "And": _folded("min"),
    "Or": _folded("max"),
    "Xor": lambda a, b: _not(a.apply("equal", b)),
    "Not": _not,
    "LessOrEqual": _folded("less_equal"),
    "Greater": lambda a, b: b.apply("less", a),
    "GreaterOrEqual": lambda a, b: b.apply("less_equal", a),
    "Where": lambda condition, a, b: condition.where(a, b),
    "IsNaN": lambda x: _not(x.apply("equal", x)),
    "Ceil": lambda x: -(-x).apply("floor"),
    "Sign": _sign,
    "Relu": lambda x: x.apply("max", 0),
    "PRelu": lambda x, slope: x.apply("less", 0).where(x * slope, x),
    "Softplus": softplus,
    "Softsign": lambda x: x / (x.apply("abs") + 1),
    "Mish": lambda x: x * softplus(x).apply("tanh"),
}


@operator("Cast")
def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    if to not in schema.DTYPES:  # the other two attributes concern only such types
        raise ValueError(f"it casts to the ONNX type {to}")
    return x.cast(dtype_named(schema.DTYPES[to]))


@operator("CastLike")
def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return x.cast(like.dtype)


@operator("Div")
def divide(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype.kind not in "iu":
        return a / b
    if a.constant is not None and b.constant is not None:
        return a.like((a.constant - np.fmod(a.constant, b.constant)) // b.constant)
    # Below 2 ** 24, rounding never carries a quotient up to the next whole number.
    return (a.cast(FLOAT) / b.cast(FLOAT)).cast(a.dtype)


@operator("Mod")
def modulo(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    if a.dtype.kind not in "iu":
        return a.like((np.fmod if fmod else np.mod)(a.known("operand"), b.known("operand")))
    rest = a - divide(a, b) * b
    opposed = _not(rest.apply("less", 0).apply("equal", b.apply("less", 0)))
    return rest if fmod else rest + opposed.apply("min", _not(_not(rest))).where(b, 0)


@operator("Pow")
def power(x: Tensor, y: Tensor) -> Tensor:
    if x.constant is not None and y.constant is not None:
        return x.like(np.power(x.constant.astype(float), y.constant))
    exponent = float(y.constant.flat[0]) if y.constant is not None and y.size == 1 else math.nan
    x = x.reshape(*(1,) * (y.rank - x.rank), *x.shape)
    if exponent.is_integer() and 0 < exponent <= _LARGEST_MULTIPLIED_POWER:
        return _folded("mul")(*[x] * int(exponent))
    if x.dtype != FLOAT:
        raise ValueError(f"it raises {x.dtype} to a power")
    if exponent == 0.5:
        return x.apply("sqrt")
    y = y.cast(FLOAT)
    size = (x.apply("abs").apply("log") * y).apply("exp")
    odd = (y - (y * 0.5).apply("floor") * 2).apply("equal", 1)
    negative = y.apply("equal", y.apply("floor")).where(odd.where(-size, size), math.nan)
    trivial = y.apply("equal", 0).apply("max", x.apply("equal", 1))
    return trivial.where(1, x.apply("less", 0).where(negative, size))


@operator("Round")
def round_(x: Tensor) -> Tensor:
    below = x.apply("floor")
    rest, is_even = x - below, (below * 0.5).apply("floor").apply("equal", below * 0.5)
    down = rest.apply("equal", 0.5).where(is_even, rest.apply("less", 0.5))
    return down.where(below, below + 1)


@operator("IsInf")
def is_inf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    low = x.apply("equal", -math.inf if detect_negative else math.nan)
    return low.apply("max", x.apply("equal", math.inf if detect_positive else math.nan))


@operator("Clip")
def clip(x: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None) -> Tensor:
    x = x if min is None else x.apply("max", min)
    return x if max is None else x.apply("min", max)


@operator("LeakyRelu")
def leaky_relu(x: Tensor, alpha: float = 0.01) -> Tensor:
    return x.apply("less", 0).where(x * alpha, x)


@operator("ThresholdedRelu")
def thresholded_relu(x: Tensor, alpha: float = 1.0) -> Tensor:
    return x.apply("less_equal", alpha).where(0, x)


@operator("Elu")
def elu(x: Tensor, alpha: float = 1.0) -> Tensor:
    return x.apply("less", 0).where(x.apply("expm1") * alpha, x)


@operator("Celu")
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return x.apply("less", 0).where((x / alpha).apply("expm1") * alpha, x)


@operator("Selu")
def selu(
    x: Tensor, *, alpha: float = 1.6732632423543772, gamma: float = 1.05070098735548
) -> Tensor:
    return elu(x, alpha) * gamma


@operator("HardSigmoid")
def hard_sigmoid(x: Tensor, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return clip(x * alpha + beta, 0, 1)


@operator("HardSwish")
def hard_swish(x: Tensor) -> Tensor:
    return x * hard_sigmoid(x, 1 / 6)


@operator("Swish")
def swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return x * (x * alpha).apply("sigmoid")


@operator("Gelu")
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    if approximate == "tanh":
        step = ((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)).apply("tanh")
    else:
        step = (x * math.sqrt(0.5)).apply("erf")
    return x * 0.5 * (step + 1)


@operator("DequantizeLinear")
def dequantize(x: Tensor, scale: Tensor, zero: Tensor | None = None, *, axis: int = 1) -> Tensor:
    shape: Any = (-1, *(1,) * len(x.shape[x.axis(axis) + 1 :])) if scale.size > 1 else ()
    offset = zero.cast(scale.dtype).reshape(*shape) if zero else 0
    return (x.cast(scale.dtype) - offset) * scale.reshape(*shape)
