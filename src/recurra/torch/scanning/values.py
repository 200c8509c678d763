"""`Value`: a tensor of the graph, with Python's operators, so that rules read like their maths."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from recurra.graph.axes import functions, shaped
from recurra.graph.axes.shaped import Shaped
from recurra.graph.nodes import Shape
from recurra.graph.operations import Op

Axes = int | Iterable[int] | None


@dataclass(frozen=True, eq=False)
class Value:
    """A comparison gives 1 or 0. `&`, `|` and `~` are for such values."""

    shaped: Shaped
    is_bool: bool = False
    is_whole: bool = False  # known to hold whole numbers
    counts: bool = False  # known to hold 0, 1, 2, ...

    @property
    def shape(self) -> Shape:
        return self.shaped.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def apply(self, name: str, *others: Operand) -> Value:
        return Value(self.shaped.apply(name, *(lifted(other).shaped for other in others)))

    def _test(self, name: str, other: Operand) -> Value:
        return Value(self.apply(name, other).shaped, is_bool=True)

    def _moved(self, result: Shaped) -> Value:
        return Value(result, self.is_bool, self.is_whole)

    def __add__(self, other: Operand) -> Value:
        return self.apply("add", other)

    def __radd__(self, other: float) -> Value:
        return lifted(other) + self

    def __sub__(self, other: Operand) -> Value:
        return self.apply("sub", other)

    def __rsub__(self, other: float) -> Value:
        return lifted(other) - self

    def __mul__(self, other: Operand) -> Value:
        return self.apply("mul", other)

    def __rmul__(self, other: float) -> Value:
        return lifted(other) * self

    def __truediv__(self, other: Operand) -> Value:
        return self.apply("div", other)

    def __rtruediv__(self, other: float) -> Value:
        return lifted(other) / self

    def __matmul__(self, other: Value) -> Value:
        return Value(functions.matmul(self.shaped, other.shaped))

    def __neg__(self) -> Value:
        return self.apply("neg")

    def __abs__(self) -> Value:
        return self.apply("abs")

    def __lt__(self, other: Operand) -> Value:
        return self._test("less", other)

    def __le__(self, other: Operand) -> Value:
        return self._test("less_equal", other)

    def __gt__(self, other: Operand) -> Value:
        return lifted(other) < self

    def __ge__(self, other: Operand) -> Value:
        return lifted(other) <= self

    def __and__(self, other: Value) -> Value:
        return self._test("mul", other)

    def __or__(self, other: Value) -> Value:
        return self._test("max", other)

    def __invert__(self) -> Value:
        return lifted(1)._test("sub", self)

    def eq(self, other: Operand) -> Value:
        return self._test("equal", other)

    def truth(self) -> Value:
        return self if self.is_bool else ~self.eq(0)

    def exp(self) -> Value:
        return self.apply("exp")

    def log(self) -> Value:
        return self.apply("log")

    def sqrt(self) -> Value:
        return self.apply("sqrt")

    def floor(self) -> Value:
        return Value(self.detach().apply("floor").shaped, is_whole=True)

    def trunc(self) -> Value:
        if self.is_bool or self.is_whole:
            return self
        return Value(where(self < 0, -(-self).floor(), self.floor()).shaped, is_whole=True)

    def detach(self) -> Value:
        return self._moved(self.shaped.detach())

    def axes(self, axes: Axes) -> list[int]:
        """PyTorch's `dim` of a reduction, where none means all, and a number has an axis 0."""
        chosen = [axes] if isinstance(axes, int) else list(axes or range(self.ndim))
        return sorted(map(self.shaped.axis, chosen)) if self.ndim else []

    def count(self, axes: Axes) -> int:
        return math.prod(self.shape[k] for k in self.axes(axes))

    def reduce(self, op: Op, axes: Axes, keep: bool = False) -> Value:
        return Value(self.shaped.reduce(op, self.axes(axes), keep))

    def sum(self, axes: Axes = None) -> Value:
        """As in `mean`, `max` and `argmax`, the axes stay, at length 1."""
        return self.reduce(Op.AXIS_SUM, axes, True)

    def mean(self, axes: Axes = None) -> Value:
        return self.sum(axes) * (1 / self.count(axes))

    def max(self, axes: Axes = None) -> Value:
        return self._moved(self.shaped.reduce(Op.AXIS_MAX, self.axes(axes), True))

    def argmax(self, axis: int) -> Value:
        return Value(functions.argmax(self.shaped, axis, True), is_whole=True)

    def positions(self, axis: int) -> Value:
        """Each element's index along an axis, in a shape that broadcasts to this one."""
        return Value(functions.positions_along(self.shaped, axis), is_whole=True)

    def reshape(self, shape: Iterable[int]) -> Value:
        return self._moved(self.shaped.reshape(tuple(shape)))

    def expand(self, shape: Iterable[int]) -> Value:
        return self._moved(self.shaped.broadcast_to(tuple(shape)))

    def permute(self, axes: Sequence[int]) -> Value:
        return self._moved(self.shaped.permute(axes))

    def strided(self, shape: Iterable[int], strides: Sequence[int], offset: int = 0) -> Value:
        return self._moved(self.shaped.strided(tuple(shape), strides, offset))

    def unsqueeze(self, axis: int) -> Value:
        axis %= self.ndim + 1
        return self.reshape((*self.shape[:axis], 1, *self.shape[axis:]))

    def slice(self, axis: int, start: int, stop: int, step: int = 1) -> Value:
        return self._moved(self.shaped.slice(axis, range(start, stop, step)))

    def at(self, axis: int, index: int) -> Value:
        """The slice at one index. The axis stays, at length 1."""
        return self.slice(axis, index, index + 1)

    def slices(self, axis: int) -> list[Value]:
        return [self.at(axis, k) for k in range(self.shape[axis])]

    @property
    def mT(self) -> Value:
        return self.permute([*range(self.ndim - 2), -1, -2])


Operand = Value | float


def lifted(value: Operand) -> Value:
    return value if isinstance(value, Value) else Value(Shaped.full((), value))


def where(condition: Value, chosen: Operand, other: Operand) -> Value:
    chosen, other = lifted(chosen), lifted(other)
    result = condition.apply("where", chosen, other).shaped
    return Value(result, chosen.is_bool and other.is_bool, chosen.is_whole and other.is_whole)


def concat(values: Sequence[Value], axis: int) -> Value:
    result = shaped.concat([value.shaped for value in values], axis)
    return Value(result, all(v.is_bool for v in values), all(v.is_whole for v in values))


def shortened(x: Value, bits: int) -> Value:
    """Rounds the last `bits` of the significand away, by Veltkamp's splitting."""
    wide = x + x * 2.0**bits
    return wide - (wide - x)


def straight_through(value: Value, source: Value) -> Value:
    """`value`, with the gradient of `source`."""
    if source.shaped == (still := source.detach()).shaped:
        return value.detach()
    return value.detach() + where(abs(source) < math.inf, source - still, 0)
