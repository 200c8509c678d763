"""The table of operations: what each one means, takes and costs, and its derivative.

Passes ask a row for its kind or its cost, so a new element-wise operation needs only its row here
and its code in each code generator. The names are those of saved files, and never change.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

import numpy as np

if TYPE_CHECKING:
    from recurra.graph.nodes import OpNode

# (the result's gradient, the result, *operands) -> each operand's gradient, or None
Derivative = Callable[..., tuple["OpNode | None", ...]]


class Kind(enum.Enum):
    """How the elements of a result depend on those of the operands."""

    LEAF = enum.auto()  # it has no operands
    ELEMENTWISE = enum.auto()  # each on those at its own position
    MOVEMENT = enum.auto()  # each is a copy of one
    REDUCTION = enum.auto()  # each on a whole row, or on all that lie along some axes


class Cost(enum.IntEnum):
    """What it takes to have a value again, given its operands."""

    FREE = enum.auto()  # nothing: it is made anew wherever it is needed, and never stored
    LOAD = enum.auto()  # it is fetched or drawn again
    CHEAP = enum.auto()  # about one instruction: better computed again than kept in memory
    SLOW = enum.auto()  # a division, a transcendental function, a reduction
    LOST = enum.auto()  # it is gone after its step, unless it is saved


LEAF, ELEMENTWISE, MOVEMENT, REDUCTION = Kind
FREE, LOAD, CHEAP, SLOW, LOST = Cost


def _sigmoid(x: Any) -> Any:
    return 1 / (1 + np.exp(-x))


def _erf(x: Any) -> Any:
    return np.vectorize(math.erf, [float])(x)


def _bell(a: OpNode) -> OpNode:
    return (-(a * a)).apply("exp") * (2 / math.sqrt(math.pi))


def _where(condition: Any, a: Any, b: Any) -> Any:
    return np.where(condition != 0, a, b)


def _sign(a: OpNode) -> OpNode:
    return a.full(0).apply("less", a) - a.apply("less", 0)


def _select(condition: OpNode, g: OpNode) -> tuple[OpNode, OpNode]:
    return condition.apply("where", g, 0), condition.apply("where", 0, g)


def _to_smaller(g: OpNode, a: OpNode, b: OpNode) -> tuple[OpNode, OpNode]:
    """All of `g` to the smaller operand, and half to each at a tie, as in PyTorch."""
    share = a.apply("equal", b).apply("where", g * 0.5, g)
    return _select(b.apply("less", a), share)[1], _select(a.apply("less", b), share)[1]


class Op(enum.StrEnum):
    """A row is: name, kind, arity, cost, meaning, derivative, and whether it is bounded."""

    kind: Kind
    arity: int | None  # None: one or more operands
    cost: Cost
    meaning: Callable[..., Any]  # of an element-wise operation, on NumPy arrays
    derivative: Derivative | None  # None: it passes no gradient on, or `derive` has its rule
    bounded: bool  # it squashes any operand into [-1, 1]

    def __new__(
        cls,
        name: str,
        kind: Kind = LEAF,
        arity: int | None = 0,
        cost: Cost = LOST,
        meaning: Any = None,
        derivative: Derivative | None = None,
        bounded: bool = False,
    ) -> Self:
        op = str.__new__(cls, name)
        op._value_, op.kind, op.arity, op.cost = name, kind, arity, cost
        op.meaning, op.derivative, op.bounded = meaning, derivative, bounded
        return op

    @property
    def stops_gradients(self) -> bool:
        return self is Op.DETACH or (self.is_elementwise and not self.derivative)

    # The comment says what the node's `attr` holds.
    CONSTANT = "constant", LEAF, 0, FREE  # the number
    SCALAR = "scalar", LEAF, 0, FREE  # the name of a number that a pass gives at run time
    INPUT = "input", LEAF, 0, LOST  # Columns of a per-step input
    STATE = "state", LEAF, 0, LOST  # Columns of a state, as the previous step left it
    VECTOR = "vector", LEAF, 0, LOAD  # Columns of a parameter, which all rows share
    NOISE = "noise", LEAF, 0, LOAD  # Noise: uniform random numbers in [0, 1)
    SAVED = "saved", LEAF, 0, LOST  # a slot of the tape

    PRODUCT = "product", REDUCTION, None, SLOW  # Product: the matrix's blocks, and the bias
    SUM = "sum", REDUCTION, 1, SLOW, None, lambda g, y, a: (g.broadcast(a.width),)

    BROADCAST = "broadcast", MOVEMENT, 1, FREE, None, lambda g, y, a: (g.sum(),)
    SLICE = "slice", MOVEMENT, 1, LOAD  # the first column. Lowering removes it
    CONCAT = "concat", MOVEMENT, None, LOAD  # lowering removes it
    COPY = "copy", MOVEMENT, 1, LOAD  # staging adds it, to put a value into memory

    # Only steps with axes have these; `axes.views` builds them, and `axes.derive` has their rules.
    FIXED = "fixed", LEAF, 0, LOAD  # Columns of an input that is constant over a sequence
    POSITION = "position", LEAF, 0, LOAD  # 0, 1, 2, ... along its one axis
    COTANGENT = "cotangent", LEAF, 0, LOST  # a number; stands for the gradient in a custom rule
    VIEW = "view", MOVEMENT, 1, FREE  # the IndexMap from its indices to the operand's
    PLACE = "place", MOVEMENT, None, SLOW  # an IndexMap for each operand, which is added to zeros
    TAKE = "take", MOVEMENT, 2, SLOW  # Lookup; of a table and an index
    SCATTER = "scatter", MOVEMENT, 2, SLOW  # Lookup; TAKE's derivative, in backward steps only
    AXIS_SUM = "axis_sum", REDUCTION, 1, SLOW  # the axes
    AXIS_MAX = "axis_max", REDUCTION, 1, SLOW  # the axes
    DETACH = "detach", MOVEMENT, 1, FREE  # its operand, with no gradient
    # Its first operand. The others are pairs: a value, and the gradient that this passes to it.
    SURROGATE = "surrogate", MOVEMENT, None, FREE  # the number of its COTANGENT

    ADD = "add", ELEMENTWISE, 2, CHEAP, np.add, lambda g, y, a, b: (g, g)
    SUB = "sub", ELEMENTWISE, 2, CHEAP, np.subtract, lambda g, y, a, b: (g, -g)
    MUL = "mul", ELEMENTWISE, 2, CHEAP, np.multiply, lambda g, y, a, b: (g * b, g * a)
    DIV = "div", ELEMENTWISE, 2, SLOW, np.divide, lambda g, y, a, b: (g / b, -(g / b * y))
    NEG = "neg", ELEMENTWISE, 1, CHEAP, np.negative, lambda g, y, a: (-g,)
    ABS = "abs", ELEMENTWISE, 1, CHEAP, np.abs, lambda g, y, a: (g * _sign(a),)
    MIN = "min", ELEMENTWISE, 2, CHEAP, np.minimum, lambda g, y, a, b: _to_smaller(g, a, b)
    MAX = "max", ELEMENTWISE, 2, CHEAP, np.maximum, lambda g, y, a, b: _to_smaller(g, b, a)
    LESS = "less", ELEMENTWISE, 2, CHEAP, np.less  # a comparison gives 1 or 0
    LESS_EQUAL = "less_equal", ELEMENTWISE, 2, CHEAP, np.less_equal
    EQUAL = "equal", ELEMENTWISE, 2, CHEAP, np.equal
    WHERE = "where", ELEMENTWISE, 3, CHEAP, _where, lambda g, y, c, a, b: (None, *_select(c, g))
    FLOOR = "floor", ELEMENTWISE, 1, CHEAP, np.floor
    SQRT = "sqrt", ELEMENTWISE, 1, SLOW, np.sqrt, lambda g, y, a: (g * 0.5 / y,)
    EXP = "exp", ELEMENTWISE, 1, SLOW, np.exp, lambda g, y, a: (g * y,)
    EXPM1 = "expm1", ELEMENTWISE, 1, SLOW, np.expm1, lambda g, y, a: (g * (y + 1),)
    LOG = "log", ELEMENTWISE, 1, SLOW, np.log, lambda g, y, a: (g / a,)
    LOG1P = "log1p", ELEMENTWISE, 1, SLOW, np.log1p, lambda g, y, a: (g / (a + 1),)
    TANH = "tanh", ELEMENTWISE, 1, SLOW, np.tanh, lambda g, y, a: (g * (1 - y * y),), True
    SIGMOID = "sigmoid", ELEMENTWISE, 1, SLOW, _sigmoid, lambda g, y, a: (g * (y - y * y),), True
    SIN = "sin", ELEMENTWISE, 1, SLOW, np.sin, lambda g, y, a: (g * a.apply("cos"),), True
    COS = "cos", ELEMENTWISE, 1, SLOW, np.cos, lambda g, y, a: (-(g * a.apply("sin")),), True
    ERF = "erf", ELEMENTWISE, 1, SLOW, _erf, lambda g, y, a: (g * _bell(a),), True
    ATAN = "atan", ELEMENTWISE, 1, SLOW, np.arctan, lambda g, y, a: (g / (a * a + 1),)

    @property
    def is_elementwise(self) -> bool:
        return self.kind is ELEMENTWISE

    @property
    def fuses(self) -> bool:
        """Whether a fused element-wise loop can compute it from its operands."""
        return self.kind is ELEMENTWISE or self.cost is FREE or self is Op.COPY


BY_NAME = {op.value: op for op in Op}
