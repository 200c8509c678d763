"""`Recurrence`: a step with axes, in the form that back ends run, forward or backward.

Its leaves and its outputs have distinct names. A call has an array for each, with the node's
elements in row-major order along the last axis:

    INPUT, and the outputs    [steps, rows, width]
    STATE, FIXED              [rows, width]; a state's is its value before the first step
    VECTOR                    [width], for all steps and rows

Integers and booleans are held as floating-point numbers.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from recurra.base.caching import cached_property
from recurra.graph.axes import views
from recurra.graph.nodes import Columns, OpNode, Shape, ordered
from recurra.graph.operations import Op

ARRAYS = (Op.INPUT, Op.STATE, Op.FIXED, Op.VECTOR)


def leaf(op: Op, name: str, shape: Shape) -> OpNode:
    """`op` is one of `ARRAYS`."""
    return OpNode(op, shape, attr=Columns(name))


def varying_leaves(roots: Iterable[OpNode]) -> list[str]:
    """The names of the inputs and the states that the roots depend on."""
    return [node.attr.name for node in ordered(roots) if node.op in (Op.INPUT, Op.STATE)]


class Update(NamedTuple):
    """A STATE leaf, and its value for the next step, of the same shape."""

    leaf: OpNode
    new: OpNode


class Named(NamedTuple):
    name: str
    value: OpNode


@dataclass(frozen=True)
class Recurrence:
    updates: tuple[Update, ...]
    outputs: tuple[Named, ...]
    guards: tuple[OpNode, ...] = ()  # of any shape. A run reports it if one is ever not zero

    @property
    def roots(self) -> list[OpNode]:
        return [*(u.new for u in self.updates), *(o.value for o in self.outputs), *self.guards]

    @property
    def result_names(self) -> list[str]:
        """Those of the outputs, and then of the states."""
        return [*(o.name for o in self.outputs), *(u.leaf.attr.name for u in self.updates)]

    @cached_property
    def nodes(self) -> list[OpNode]:
        """Every node, operands first."""
        return ordered([*(update.leaf for update in self.updates), *self.roots])

    @cached_property
    def leaves(self) -> dict[str, OpNode]:
        return {node.attr.name: node for node in self.nodes if node.op in ARRAYS}

    @cached_property
    def digest(self) -> str:
        """Names this computation, alike in every process."""
        number = {node: k for k, node in enumerate(self.nodes)}
        text = (
            [(node, [number[a] for a in node.args]) for node in self.nodes],
            [number[node] for node in self.roots],
            [len(self.updates), *(output.name for output in self.outputs)],
        )
        return hashlib.sha256(repr(text).encode()).hexdigest()

    def mapped(self, new: Mapping[OpNode, OpNode]) -> Recurrence:
        """The recurrence of the given counterparts of its states and roots."""
        return Recurrence(
            tuple(Update(new.get(u.leaf, u.leaf), new[u.new]) for u in self.updates),
            tuple(Named(name, new[value]) for name, value in self.outputs),
            tuple(new[guard] for guard in self.guards),
        )

    @cached_property
    def plain(self) -> Recurrence:
        """Without what only the derivative needs, and with a guard for each look-up."""
        result = self.mapped(views.rewritten(self.roots, {}, plain=True))
        checks = [_is_outside(node) for node in result.nodes if node.op is Op.TAKE]
        return Recurrence(result.updates, result.outputs, (*result.guards, *checks))


def _is_outside(take: OpNode) -> OpNode:
    table, index = take.args
    index = views.without_axes(index, {*range(len(index.shape))} - {*views.moving_axes(index)})
    inside = index.apply("max", 0).apply("min", table.shape[take.attr.axis] - 1).apply("floor")
    return 1 - inside.apply("equal", index)
