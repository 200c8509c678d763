"""Expression nodes. Each stands for a `[batch, *shape]` value within one step.

Nodes are interned, so equal expressions are one object and are computed once. `operations` lists
what a node can be. No shape has an axis of length 1, so a value of width 1 has the shape `()`.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Container, Iterable
from typing import Any, NamedTuple

import numpy as np

from recurra.base.threads import fork_safe_lock
from recurra.graph.operations import BY_NAME, Op

Shape = tuple[int, ...]


class Columns(NamedTuple):
    """The part of a named array that starts at `offset`; the node gives the width."""

    name: str
    offset: int = 0


class Noise(NamedTuple):
    stream: int  # tells one step's random values apart
    per_step: bool  # False: one draw lasts the whole sequence
    per_direction: bool  # False: both directions of a layer see the same draw
    offset: int = 0


class WeightBlock(NamedTuple):
    """The part of a weight matrix that starts at `[row, column]`."""

    name: str
    row: int = 0
    column: int = 0


class Product(NamedTuple):
    """`bias + sum(operand @ block.T)`, or `operand @ block` if transposed; a block per operand."""

    blocks: tuple[WeightBlock, ...]
    bias: Columns | None = None
    transposed: bool = False


class OpNode:
    __slots__ = ("__weakref__", "args", "attr", "op", "shape", "width")
    op: Op
    shape: Shape
    width: int  # the number of elements
    args: tuple[OpNode, ...]
    attr: Any

    def __new__(
        cls, op: Op, size: int | Shape, args: tuple[OpNode, ...] = (), attr: Any = None
    ) -> OpNode:
        """`size` is a shape, or the width of a vector."""
        fresh, shape = super().__new__(cls), squeezed(size)
        fresh.op, fresh.args, fresh.attr = op, args, attr
        fresh.shape, fresh.width = shape, math.prod(shape)
        with _interning:
            return _interned.setdefault((op, shape, args, repr(attr)), fresh)  # repr: -0.0 is not 0

    def __reduce__(self) -> tuple[Any, ...]:
        return OpNode, (self.op, self.shape, self.args, self.attr)

    def __repr__(self) -> str:
        size = ", ".join(map(str, self.shape or [1]))
        return f"{self.op}[{size}]" + ("" if self.attr is None else f"<{self.attr!r}>")

    def apply(self, name: str, *others: OpNode | float) -> OpNode:
        """The named element-wise operation, with this node as its first operand."""
        return apply(BY_NAME[name], self, *others)

    def full(self, number: float) -> OpNode:
        """A constant of this node's shape."""
        return constant(number, self.shape)

    def on(self, args: Iterable[OpNode]) -> OpNode:
        """The same operation on other operands."""
        return OpNode(self.op, self.shape, tuple(args), self.attr)

    def broadcast(self, width: int) -> OpNode:
        if self.width == width:
            return self
        if self.width != 1:
            raise ValueError(f"cannot combine values of widths {self.width} and {width}")
        if self.op is Op.CONSTANT:
            return constant(self.attr, width)
        return OpNode(Op.BROADCAST, width, (self,))

    def sum(self) -> OpNode:
        """The sum of each row."""
        return self if self.width == 1 else OpNode(Op.SUM, 1, (self,))

    def __add__(self, other: OpNode | float) -> OpNode:
        return apply(Op.ADD, self, other)

    def __sub__(self, other: OpNode | float) -> OpNode:
        return apply(Op.SUB, self, other)

    def __rsub__(self, other: float) -> OpNode:
        return apply(Op.SUB, other, self)

    def __mul__(self, other: OpNode | float) -> OpNode:
        return apply(Op.MUL, self, other)

    def __truediv__(self, other: OpNode | float) -> OpNode:
        return apply(Op.DIV, self, other)

    def __neg__(self) -> OpNode:
        return apply(Op.NEG, self)


_interned: weakref.WeakValueDictionary[tuple[Any, ...], OpNode] = weakref.WeakValueDictionary()
_interning = fork_safe_lock()


def squeezed(size: int | Iterable[int]) -> Shape:
    return tuple(n for n in (size if isinstance(size, Iterable) else [size]) if n != 1)


def constant(value: float, size: int | Shape = 1) -> OpNode:
    return OpNode(Op.CONSTANT, size, attr=float(value))


def apply(op: Op, *operands: OpNode | float) -> OpNode:
    """An element-wise operation, simplified. Numbers and values of width 1 are broadcast."""
    shape = max((a.shape for a in operands if isinstance(a, OpNode)), key=math.prod, default=())
    args = tuple(
        a.broadcast(math.prod(shape)) if isinstance(a, OpNode) else constant(a, shape)
        for a in operands
    )
    numbers = [a.attr if a.op is Op.CONSTANT else None for a in args]
    if None not in numbers:
        with np.errstate(all="ignore"):
            return constant(op.meaning(*map(np.float64, numbers)), shape)
    if (op, numbers[-1]) in ((Op.ADD, 0), (Op.SUB, 0), (Op.MUL, 1), (Op.DIV, 1)):
        return args[0]
    if (op, numbers[0]) in ((Op.ADD, 0), (Op.MUL, 1)):
        return args[1]
    if op is Op.NEG and args[0].op is Op.NEG:
        return args[0].args[0]
    if op is Op.ADD and args[1].op is Op.NEG:
        return OpNode(Op.SUB, shape, (args[0], args[1].args[0]))
    return OpNode(op, shape, args)


def simplified(node: OpNode) -> OpNode:
    """The node as tracing would have built it from its operands."""
    if node.op.is_elementwise:
        return apply(node.op, *node.args)
    if node.op is Op.BROADCAST:
        return node.args[0].broadcast(node.width)
    return node.args[0].sum() if node.op is Op.SUM else node


def ordered(roots: Iterable[OpNode], known: Container[OpNode] = ()) -> list[OpNode]:
    """The nodes under `roots`, operands first. The walk stops at `known` nodes and omits them."""
    done: dict[OpNode, None] = {}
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


def substitute(roots: Iterable[OpNode], replacements: dict[OpNode, OpNode]) -> dict[OpNode, OpNode]:
    """Maps every node under `roots` to its counterpart once `replacements` are made."""
    result = dict(replacements)
    for node in ordered(roots, replacements):
        result[node] = node.on(result[a] for a in node.args)
    return result


def dependents(nodes: Iterable[OpNode], is_source: Callable[[OpNode], bool]) -> set[OpNode]:
    """Those of the ordered `nodes` that are sources or are computed from one."""
    found: set[OpNode] = set()
    for node in nodes:
        if is_source(node) or any(a in found for a in node.args):
            found.add(node)
    return found
