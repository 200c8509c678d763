"""The symbolic value that a cell's Python code computes with."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable
from typing import Any, NoReturn

from recurra.base.limits import MAX_NODES
from recurra.graph.nodes import OpNode, apply, constant
from recurra.graph.operations import Op


def as_node(operand: Value | float) -> OpNode:
    if isinstance(operand, Value):
        return operand.node
    if isinstance(operand, numbers.Real):
        return constant(float(operand))
    if isinstance(operand, tuple | list):
        raise TypeError(
            f"a {type(operand).__name__} stands where one value is expected; list the values one "
            "by one, as in `concat(x, h)` and `return h, c`"
        )
    raise TypeError(
        f"a cell computes with its own values and plain numbers, not {type(operand).__name__}; "
        "declare arrays with p.linear or p.vector"
    )


def elementwise(op: Op, *operands: Value | float) -> Value:
    return Value(apply(op, *map(as_node, operands)))


def _binary(op: Op, swap: bool = False) -> Callable[[Value, Value | float], Value]:
    def method(self: Value, other: Value | float) -> Value:
        return elementwise(op, other, self) if swap else elementwise(op, self, other)

    return method


class Value:
    """A `[batch, width]` value inside a cell. Numbers and values of width 1 broadcast."""

    __slots__ = ("node",)
    __array_ufunc__ = None  # a NumPy scalar on the left defers to our operators

    def __init__(self, node: OpNode) -> None:
        self.node = node

    @property
    def width(self) -> int:
        return self.node.width

    def split(self, parts: int) -> tuple[Value, ...]:
        """Cuts the row into `parts` equal pieces."""
        if operator.index(parts) < 1 or self.width % parts:
            raise ValueError(f"cannot split a value of width {self.width} into {parts} equal parts")
        if parts > MAX_NODES:
            raise ValueError(f"a split into {parts} parts is over {MAX_NODES} operations")
        width = self.width // parts
        return tuple(Value(OpNode(Op.SLICE, width, (self.node,), k * width)) for k in range(parts))

    def sum(self) -> Value:
        """The sum of each row, of width 1."""
        return Value(self.node.sum())

    def mean(self) -> Value:
        """The mean of each row, of width 1."""
        return self.sum() / self.width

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
        result = Value(constant(1, self.width))
        for bit in f"{int(exponent):b}":
            result = result * result * (self if bit == "1" else 1)
        return result

    def __matmul__(self, other: Any) -> NoReturn:
        raise TypeError("a product with a matrix is written p.linear(name, value)")

    __rmatmul__ = __matmul__

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "a cell's values are not known while it is traced, so they cannot decide an `if`, "
            "`while`, `and`, `or`, min() or max(); use where, minimum or maximum from recurra.math"
        )

    def _no_number(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            "a cell's values cannot be turned into numbers or arrays, or be indexed; "
            "use the functions of recurra.math, and .split()"
        )

    __float__ = __index__ = __array__ = __iter__ = __getitem__ = _no_number

    def __repr__(self) -> str:
        return f"Value(width={self.width})"
