"""The symbolic value that a cell's Python code computes with.

Arithmetic, splits and sums of vectors build the few operations that every back end has. Anything
else is built by `Shaped`, and makes the cell one with axes.
"""

from __future__ import annotations

import itertools
import math
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from recurra.base.limits import MAX_AXES, MAX_ELEMENTS, MAX_NODES
from recurra.graph.axes import functions
from recurra.graph.axes.shaped import Shaped, broadcast_shape, pointwise
from recurra.graph.indexing import indexed
from recurra.graph.nodes import OpNode, Shape, apply
from recurra.graph.operations import Op

Axes = int | Sequence[int] | None


def as_shaped(operand: Value | float) -> Shaped:
    if isinstance(operand, Value):
        return Shaped(operand.node, operand.shape)
    if isinstance(operand, numbers.Real):
        return Shaped.full((), float(operand))
    if isinstance(operand, tuple | list):
        raise TypeError(
            f"a {type(operand).__name__} stands where one value is expected; list the values one "
            "by one, as in `concat(x, h)` and `return h, c`"
        )
    raise TypeError(
        f"a cell computes with its own values and plain numbers, not {type(operand).__name__}; "
        "declare arrays with p.linear or p.vector, or p.array"
    )


def is_vector(value: Shaped) -> bool:
    """Whether both it and its node have at most one axis."""
    return len(value.shape) < 2 and len(value.node.shape) < 2


def at_least_vector(value: Shaped) -> Shaped:
    return Shaped(value.node, value.shape or (1,))


def chosen_axes(value: Shaped, axis: Axes) -> list[int]:
    """What NumPy's argument `axis` means."""
    if axis is None:
        return [*range(len(value.shape))]
    given = axis if isinstance(axis, Sequence) else [axis]
    axes = [value.axis(operator.index(each)) for each in given]
    if len(set(axes)) < len(axes):
        raise ValueError(f"axis={axis!r} names an axis twice")
    return axes


def elementwise(op: Op, *operands: Value | float) -> Value:
    values = list(map(as_shaped, operands))
    if not all(map(is_vector, values)):
        return Value(*pointwise(op, *values))
    return Value(apply(op, *(v.node for v in values)), broadcast_shape(*(v.shape for v in values)))


def _integers(arguments: tuple[Any, ...]) -> list[int]:
    """As NumPy takes them: one by one, or in one sequence."""
    is_packed = len(arguments) == 1 and isinstance(arguments[0], Sequence)
    return list(map(operator.index, arguments[0] if is_packed else arguments))


def _binary(op: Op, swap: bool = False) -> Callable[[Value, Value | float], Value]:
    def method(self: Value, other: Value | float) -> Value:
        return elementwise(op, other, self) if swap else elementwise(op, self, other)

    return method


class Value:
    """One row's value inside a cell. It has a shape, and broadcasts as NumPy's arrays do."""

    __slots__ = ("node", "shape")
    __array_ufunc__ = None  # a NumPy scalar on the left defers to our operators

    def __init__(self, node: OpNode, shape: Shape) -> None:
        if len(shape) > MAX_AXES or (len(shape) > 1 and node.width > MAX_ELEMENTS):
            raise ValueError(
                f"a value has shape {shape}, and the limit is {MAX_AXES} axes and "
                f"{MAX_ELEMENTS} elements"
            )
        self.node, self.shape = node, shape

    @property
    def width(self) -> int:
        """The length of the last axis."""
        return self.shape[-1] if self.shape else 1

    @property
    def T(self) -> Value:
        return self.transpose()

    def reshape(self, *shape: int | Sequence[int]) -> Value:
        """One length may be -1, for what the others leave."""
        lengths = _integers(shape)
        if lengths.count(-1) > 1 or not all(n > 0 or n == -1 for n in lengths):
            raise ValueError(f"cannot reshape a value of shape {self.shape} to {tuple(lengths)}")
        rest, over = divmod(self.node.width, abs(math.prod(lengths)))
        return Value(
            *as_shaped(self).reshape(tuple(rest if n < 0 and not over else n for n in lengths))
        )

    def transpose(self, *axes: int | Sequence[int]) -> Value:
        """Puts all the axes in the given order, or reverses them."""
        return Value(*as_shaped(self).permute(_integers(axes) or range(len(self.shape))[::-1]))

    def split(self, parts: int | Sequence[int], axis: int = -1) -> tuple[Value, ...]:
        """Cuts an axis into `parts` equal pieces, or into pieces of the listed lengths."""
        whole = at_least_vector(as_shaped(self))
        sizes = _piece_sizes(whole.shape[whole.axis(axis)], parts)
        spans = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        if not is_vector(whole):
            return tuple(Value(*whole.slice(axis, range(a, b))) for a, b in spans)
        return tuple(Value(OpNode(Op.SLICE, b - a, (self.node,), a), (b - a,)) for a, b in spans)

    def __getitem__(self, key: Any) -> Value:
        """Integers, slices, None and `...`; and one value, whose elements are looked up."""
        items = key if isinstance(key, tuple) else (key,)
        given = [as_shaped(item) if isinstance(item, Value) else item for item in items]
        return Value(*indexed(as_shaped(self), given))

    def sum(self, axis: Axes = None, keepdims: bool = False) -> Value:
        whole = as_shaped(self)
        if (axes := chosen_axes(whole, axis)) and is_vector(whole):
            return Value(self.node.sum(), (1,) if keepdims else ())
        return Value(*whole.reduce(Op.AXIS_SUM, axes, keepdims))

    def mean(self, axis: Axes = None, keepdims: bool = False) -> Value:
        total = self.sum(axis, keepdims)
        return total / (self.node.width // total.node.width)

    def max(self, axis: Axes = None, keepdims: bool = False) -> Value:
        """Elements that tie for the largest share the gradient."""
        whole = as_shaped(self)
        return Value(*whole.reduce(Op.AXIS_MAX, chosen_axes(whole, axis), keepdims))

    def min(self, axis: Axes = None, keepdims: bool = False) -> Value:
        return -(-self).max(axis, keepdims)

    def argmax(self, axis: int | None = None, keepdims: bool = False) -> Value:
        """The index of the first largest element: along an axis, or in row-major order."""
        if axis is None:
            return self.reshape(-1).argmax(0).reshape((1,) * len(self.shape) if keepdims else ())
        return Value(*functions.argmax(as_shaped(self), operator.index(axis), keepdims))

    def detach(self) -> Value:
        """The same numbers, through which no gradient passes."""
        return Value(*as_shaped(self).detach())

    __add__, __radd__ = _binary(Op.ADD), _binary(Op.ADD, swap=True)
    __sub__, __rsub__ = _binary(Op.SUB), _binary(Op.SUB, swap=True)
    __mul__, __rmul__ = _binary(Op.MUL), _binary(Op.MUL, swap=True)
    __truediv__, __rtruediv__ = _binary(Op.DIV), _binary(Op.DIV, swap=True)
    __lt__, __gt__ = _binary(Op.LESS), _binary(Op.LESS, swap=True)
    __le__, __ge__ = _binary(Op.LESS_EQUAL), _binary(Op.LESS_EQUAL, swap=True)
    __and__, __or__ = _binary(Op.MIN), _binary(Op.MAX)  # of comparisons, which are 1 or 0

    def __eq__(self, other: Value | float) -> Value:  # type: ignore[override]
        return elementwise(Op.EQUAL, self, other)

    def __ne__(self, other: Value | float) -> Value:  # type: ignore[override]
        return ~(self == other)

    def __invert__(self) -> Value:
        return self == 0

    def __neg__(self) -> Value:
        return elementwise(Op.NEG, self)

    def __pos__(self) -> Value:
        return self

    def __abs__(self) -> Value:
        return elementwise(Op.ABS, self)

    def __pow__(self, exponent: float) -> Value:
        if not isinstance(exponent, numbers.Real):
            raise TypeError("an exponent must be a plain number; write exp(y * log(x))")
        if exponent < 0:
            return 1 / self**-exponent
        if exponent == 0.5:
            return elementwise(Op.SQRT, self)
        if exponent % 1:
            zero = self == 0  # kept from the logarithm, whose gradient there would give NaN
            logarithm = elementwise(Op.LOG, elementwise(Op.WHERE, zero, 1, self))
            return elementwise(Op.WHERE, zero, 0, elementwise(Op.EXP, logarithm * exponent))
        result = Value(*Shaped.full(self.shape, 1))
        for bit in f"{int(exponent):b}":
            result = result * result * (self if bit == "1" else 1)
        return result

    def __matmul__(self, other: Value) -> Value:
        if not isinstance(other, Value):
            self.__rmatmul__(other)
        return Value(*functions.matmul(as_shaped(self), as_shaped(other)))

    def __rmatmul__(self, other: Any) -> NoReturn:
        raise TypeError(
            "a product with a matrix is written p.linear(name, value), "
            "or with @ between two of the cell's values"
        )

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "a cell's values are not known while it is traced, so they cannot decide an `if`, "
            "`while`, `and`, `or`, min() or max(); use where, minimum or maximum from recurra.math"
        )

    def _no_number(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            "a cell's values cannot be turned into numbers or arrays, or be iterated over; "
            "use the functions of recurra.math, and .split()"
        )

    __float__ = __index__ = __array__ = __iter__ = _no_number

    def __repr__(self) -> str:
        return f"Value(shape={self.shape})"


def _piece_sizes(length: int, parts: int | Sequence[int]) -> list[int]:
    count = len(parts) if isinstance(parts, Sequence) else operator.index(parts)
    if isinstance(parts, Sequence):
        sizes = list(map(operator.index, parts))
        if sum(sizes) != length or min(sizes) < 1:
            raise ValueError(f"cannot split a value of width {length} into widths of {sizes}")
    elif count < 1 or length % count:
        raise ValueError(f"cannot split a value of width {length} into {count} equal parts")
    if count > MAX_NODES:
        raise ValueError(f"a split into {count} parts is over {MAX_NODES} operations")
    return sizes if isinstance(parts, Sequence) else [length // count] * count
