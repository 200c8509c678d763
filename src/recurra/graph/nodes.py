"""Expression nodes. Each stands for a `[batch, width]` value within one step.

Nodes are interned, so equal expressions are one object and are computed once.

    op            args         attr
    constant                   the number
    input                      Columns of a per-step input
    state                      Columns of a state, as the previous step left it
    vector                     Columns of a vector parameter
    noise                      Noise: uniform random numbers in [0, 1)
    saved                      a slot of the tape
    product       operands     Product
    sum           value        (width 1)
    broadcast     value        (from width 1)
    slice         value        first column; gone after lowering
    concat        values       gone after lowering
    ELEMENTWISE   operands     (all of the node's width)
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Container, Iterable
from typing import Any, NamedTuple

import numpy as np

from recurra.base.threads import fork_safe_lock

# What each element-wise operation means. A comparison gives 1 or 0.
ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "abs": np.abs,
    "min": np.minimum,
    "max": np.maximum,
    "less": np.less,
    "less_equal": np.less_equal,
    "equal": np.equal,
    "where": lambda condition, a, b: np.where(condition != 0, a, b),
    "sqrt": np.sqrt,
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "tanh": np.tanh,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}
# About one instruction each: better computed again than kept in memory.
CHEAP = frozenset(
    {"add", "sub", "mul", "neg", "abs", "min", "max", "less", "less_equal", "equal", "where"}
)


class Columns(NamedTuple):
    """The part of a named array that starts at `offset`; the node gives the width."""

    name: str
    offset: int = 0


class Noise(NamedTuple):
    stream: int  # tells one step's random values apart
    per_step: bool  # False: one draw lasts the whole sequence
    per_direction: bool  # False: both directions of a layer see the same draw
    offset: int = 0


class Block(NamedTuple):
    """The part of a weight matrix that starts at `[row, column]`."""

    name: str
    row: int = 0
    column: int = 0


class Product(NamedTuple):
    """`bias + sum(operand @ block.T)`, or `operand @ block` if transposed; a block per operand."""

    blocks: tuple[Block, ...]
    bias: Columns | None = None
    transposed: bool = False


class Node:
    __slots__ = ("__weakref__", "args", "attr", "op", "width")
    op: str
    width: int
    args: tuple[Node, ...]
    attr: Any

    def __new__(cls, op: str, width: int, args: tuple[Node, ...] = (), attr: Any = None) -> Node:
        fresh = super().__new__(cls)
        fresh.op, fresh.width, fresh.args, fresh.attr = op, width, args, attr
        with _interning:
            return _interned.setdefault((op, width, args, repr(attr)), fresh)  # repr: -0.0 is not 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Node, (self.op, self.width, self.args, self.attr)

    def __repr__(self) -> str:
        return f"{self.op}[{self.width}]" + ("" if self.attr is None else f"<{self.attr!r}>")

    def __add__(self, other: Node | float) -> Node:
        return apply("add", self, other)

    def __sub__(self, other: Node | float) -> Node:
        return apply("sub", self, other)

    def __rsub__(self, other: float) -> Node:
        return apply("sub", other, self)

    def __mul__(self, other: Node | float) -> Node:
        return apply("mul", self, other)

    def __truediv__(self, other: Node | float) -> Node:
        return apply("div", self, other)

    def __neg__(self) -> Node:
        return apply("neg", self)


_interned: weakref.WeakValueDictionary[tuple[Any, ...], Node] = weakref.WeakValueDictionary()
_interning = fork_safe_lock()


def constant(value: float, width: int = 1) -> Node:
    return Node("constant", width, attr=float(value))


def broadcast(value: Node | float, width: int) -> Node:
    if not isinstance(value, Node):
        return constant(value, width)
    if value.width == width:
        return value
    if value.width != 1:
        raise ValueError(f"cannot combine values of widths {value.width} and {width}")
    if value.op == "constant":
        return constant(value.attr, width)
    return Node("broadcast", width, (value,))


def row_sum(value: Node) -> Node:
    return value if value.width == 1 else Node("sum", 1, (value,))


def apply(op: str, *operands: Node | float) -> Node:
    """An element-wise operation, simplified. Numbers and values of width 1 are broadcast."""
    width = max((a.width for a in operands if isinstance(a, Node)), default=1)
    args = tuple(broadcast(a, width) for a in operands)
    numbers = [a.attr if a.op == "constant" else None for a in args]
    if None not in numbers:
        with np.errstate(all="ignore"):
            return constant(ELEMENTWISE[op](*map(np.float64, numbers)), width)
    if (op, numbers[-1]) in (("add", 0), ("sub", 0), ("mul", 1), ("div", 1)):
        return args[0]
    if (op, numbers[0]) in (("add", 0), ("mul", 1)):
        return args[1]
    if op == "neg" and args[0].op == "neg":
        return args[0].args[0]
    if op == "add" and args[1].op == "neg":
        return Node("sub", width, (args[0], args[1].args[0]))
    return Node(op, width, args)


def ordered(roots: Iterable[Node], known: Container[Node] = ()) -> list[Node]:
    """The nodes under `roots`, operands first. The walk stops at `known` nodes and omits them."""
    done: dict[Node, None] = {}
    stack = list(roots)[::-1]
    while stack:
        node = stack[-1]
        if node in done or node in known:
            stack.pop()
        elif waiting := [a for a in node.args if a not in done and a not in known]:
            stack.extend(reversed(waiting))
        else:
            done[stack.pop()] = None
    return list(done)


def substitute(roots: Iterable[Node], replacements: dict[Node, Node]) -> dict[Node, Node]:
    """Maps every node under `roots` to its counterpart once `replacements` are made."""
    result = dict(replacements)
    for node in ordered(roots, replacements):
        result[node] = Node(node.op, node.width, tuple(result[a] for a in node.args), node.attr)
    return result


def dependents(nodes: Iterable[Node], is_source: Callable[[Node], bool]) -> set[Node]:
    """Those of the ordered `nodes` that are sources or are computed from one."""
    found: set[Node] = set()
    for node in nodes:
        if is_source(node) or any(a in found for a in node.args):
            found.add(node)
    return found
