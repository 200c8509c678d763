"""The functions of the cell language. They work on each element unless they say otherwise."""

from recurra.graph import axes_rewrite as _axes_rewrite
from recurra.graph.axes import formulas as _formulas
from recurra.graph.indexing import einsum as _einsum
from recurra.graph.nodes import OpNode as _OpNode
from recurra.graph.operations import Op as _Op
from recurra.graph.value import Axes as _Axes
from recurra.graph.value import Value
from recurra.graph.value import as_shaped as _as_shaped
from recurra.graph.value import at_least_vector as _at_least_vector
from recurra.graph.value import chosen_axes as _chosen_axes
from recurra.graph.value import elementwise as _elementwise
from recurra.graph.value import is_vector as _is_vector

__all__ = [
    "Value",
    "atan",
    "clip",
    "concat",
    "cos",
    "einsum",
    "elu",
    "erf",
    "exp",
    "expm1",
    "floor",
    "gelu",
    "hard_sigmoid",
    "leaky_relu",
    "log",
    "log1p",
    "log_sigmoid",
    "logsumexp",
    "maximum",
    "minimum",
    "normalize",
    "outer",
    "relu",
    "sigmoid",
    "silu",
    "sin",
    "softmax",
    "softplus",
    "softsign",
    "sqrt",
    "tanh",
    "where",
]


def where(condition: Value, if_true: Value | float, if_false: Value | float) -> Value:
    """Selects, so a NaN on the side not taken does not reach the result."""
    return _elementwise(_Op.WHERE, condition, if_true, if_false)


def minimum(a: Value | float, b: Value | float) -> Value:
    return _elementwise(_Op.MIN, a, b)


def maximum(a: Value | float, b: Value | float) -> Value:
    return _elementwise(_Op.MAX, a, b)


def clip(x: Value, low: Value | float, high: Value | float) -> Value:
    """Limits `x`. The gradient passes on the closed interval."""
    below = x < low  # one condition selects x, so the tape keeps one mask and not two
    return where(where(below, 1, x > high), where(below, low, high), x)


def floor(x: Value) -> Value:
    """Rounds down to a whole number. Its gradient is zero."""
    return _elementwise(_Op.FLOOR, x)


def sqrt(x: Value) -> Value:
    return _elementwise(_Op.SQRT, x)


def exp(x: Value) -> Value:
    return _elementwise(_Op.EXP, x)


def expm1(x: Value) -> Value:
    return _elementwise(_Op.EXPM1, x)


def log(x: Value) -> Value:
    return _elementwise(_Op.LOG, x)


def log1p(x: Value) -> Value:
    return _elementwise(_Op.LOG1P, x)


def sin(x: Value) -> Value:
    return _elementwise(_Op.SIN, x)


def cos(x: Value) -> Value:
    return _elementwise(_Op.COS, x)


def atan(x: Value) -> Value:
    return _elementwise(_Op.ATAN, x)


def erf(x: Value) -> Value:
    return _elementwise(_Op.ERF, x)


def tanh(x: Value) -> Value:
    return _elementwise(_Op.TANH, x)


def sigmoid(x: Value) -> Value:
    return _elementwise(_Op.SIGMOID, x)


def relu(x: Value) -> Value:
    return where(x <= 0, 0, x)


def leaky_relu(x: Value, slope: float = 0.01) -> Value:
    return where(x > 0, x, slope * x)


def elu(x: Value, alpha: float = 1.0) -> Value:
    return where(x > 0, x, alpha * expm1(where(x > 0, 0, x)))


def softplus(x: Value) -> Value:
    positive = x > 0
    return where(positive, x, 0) + log1p(exp(where(positive, -x, x)))


def log_sigmoid(x: Value) -> Value:
    return -softplus(-x)


def softsign(x: Value) -> Value:
    x = clip(x, -1e30, 1e30)  # infinity over infinity would be NaN
    return x / (1 + abs(x))


def silu(x: Value) -> Value:
    near = clip(x, -800, 800)  # beyond, the sigmoid is 0 or 1, and infinity times 0 would be NaN
    return where(x > 800, x, near * sigmoid(near))


def gelu(x: Value) -> Value:
    """The tanh form of GELU (PyTorch's `approximate="tanh"`)."""
    near = clip(x, -30, 30)  # as in silu; the cube must not overflow either
    return where(x > 30, x, near * sigmoid(1.5957691216057308 * (near + 0.044715 * near**3)))


def hard_sigmoid(x: Value, slope: float = 0.2, offset: float = 0.5) -> Value:
    return clip(slope * x + offset, 0, 1)


def normalize(x: Value, epsilon: float = 1e-5) -> Value:
    """Gives mean 0 and variance 1 along the last axis: LayerNorm without its gain and bias."""
    axis = -1 if x.shape else None
    centred = x - x.mean(axis, keepdims=True)
    return centred * (1 / sqrt((centred * centred).mean(axis, keepdims=True) + epsilon))


def softmax(x: Value, axis: int = -1) -> Value:
    """Exponentials that add up to 1 along an axis."""
    return Value(*_formulas.softmax(_as_shaped(x), [axis]))


def logsumexp(x: Value, axis: _Axes = None, keepdims: bool = False) -> Value:
    """`log(exp(x).sum(axis, keepdims))`, without overflow."""
    axes = _chosen_axes(value := _as_shaped(x), axis)
    # The axes have length 1 by now, so the sum only drops them.
    return Value(*_formulas.logsumexp(value, axes).reduce(_Op.AXIS_SUM, axes, keepdims))


def concat(*values: Value, axis: int = -1) -> Value:
    """Joins values end to end along an axis."""
    if not values:
        raise ValueError("concat needs at least one value")
    parts = [_at_least_vector(_as_shaped(value)) for value in values]
    if parts[0].axis(axis) == 0 and all(map(_is_vector, parts)):
        width = sum(part.node.width for part in parts)
        return Value(_OpNode(_Op.CONCAT, width, tuple(part.node for part in parts)), (width,))
    return Value(*_axes_rewrite.joined(parts, axis))


def outer(a: Value, b: Value) -> Value:
    """The outer product of the last axes. Any axes before those broadcast."""
    return a[..., :, None] * b[..., None, :]


def einsum(subscripts: str, *values: Value) -> Value:
    """NumPy's `einsum`, with an explicit result: `einsum("gij,gj->gi", weights, x)`."""
    return Value(*_einsum(subscripts, [_as_shaped(value) for value in values]))
