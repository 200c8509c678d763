"""The formulas that the front ends share, written once for any of their value classes.

Most activations are not here: PyTorch, ONNX and the cell language each fix their own results, or
gradients, at the corners and at infinity.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, Self, TypeVar

from recurra.graph.operations import Op


class Operand(Protocol):
    """What the formulas need of a value. `Shaped` says what each method does."""

    def apply(self, name: str, *others: Self | float) -> Self: ...
    def reduce(self, op: Op, axes: Iterable[int], keep: bool = False) -> Self: ...
    def detach(self) -> Self: ...
    def __rtruediv__(self, other: float) -> Self: ...


X = TypeVar("X", bound=Operand)

# Element-wise functions that are no operation of the graph, for values with Python's operators.
ELEMENTWISE: dict[str, Callable[[Any], Any]] = {
    "reciprocal": lambda x: 1 / x,
    "tan": lambda x: x.apply("sin") / x.apply("cos"),
    "sinh": lambda x: (x.apply("expm1") - (-x).apply("expm1")) * 0.5,
    "cosh": lambda x: (x.apply("exp") + (-x).apply("exp")) * 0.5,
}


def softmax(x: X, axes: Sequence[int]) -> X:
    powers = x.apply("sub", _largest(x, axes)).apply("exp")
    return powers.apply("mul", 1 / powers.reduce(Op.AXIS_SUM, axes, True))


def log_softmax(x: X, axes: Sequence[int]) -> X:
    shifted = x.apply("sub", _largest(x, axes))
    return shifted.apply("sub", _log_of_sum(shifted, axes))


def logsumexp(x: X, axes: Sequence[int]) -> X:
    """The axes stay, at length 1."""
    top = _largest(x, axes)
    top = top.apply("abs").apply("less", math.inf).apply("where", top, 0)
    return _log_of_sum(x.apply("sub", top), axes).apply("add", top)


def standardised(x: X, mean: Callable[[X], X], epsilon: X | float) -> tuple[X, X, X]:
    """`x` with mean 0 and variance 1; its mean; and the inverse of its standard deviation."""
    centred = x.apply("sub", centre := mean(x))
    scale = 1 / mean(centred.apply("mul", centred)).apply("add", epsilon).apply("sqrt")
    return centred.apply("mul", scale), centre, scale


def _largest(x: X, axes: Sequence[int]) -> X:
    return x.reduce(Op.AXIS_MAX, axes, True).detach()


def _log_of_sum(exponents: X, axes: Sequence[int]) -> X:
    return exponents.apply("exp").reduce(Op.AXIS_SUM, axes, True).apply("log")
