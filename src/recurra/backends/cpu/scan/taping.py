"""Decides what the forward kernel keeps for the backward one: values on a tape, and states."""

from collections import Counter

from recurra.graph.axes.recurrence import Recurrence
from recurra.graph.nodes import OpNode, ordered
from recurra.graph.operations import Op

_WORTH_TAPING = 8  # terms in a sum


def to_tape(step: Recurrence, backward: list[OpNode]) -> list[OpNode]:
    """The results of large sums that change with time, if the backward kernel needs them.

    Where one has a single element-wise user, that is kept instead, and may serve for two.
    """
    users = Counter(a for node in step.nodes for a in node.args) + Counter(step.roots)
    direct = {a for node in ordered(backward, set(step.nodes)) for a in node.args} | set(backward)
    varying: set[OpNode] = set()
    costly: set[OpNode] = set()
    for node in step.nodes:
        if node.op in (Op.INPUT, Op.STATE) or not varying.isdisjoint(node.args):
            varying.add(node)
        if node.op is Op.AXIS_SUM and node.args[0].width >= _WORTH_TAPING * node.width:
            costly |= {node} & varying
        elif node.op in (Op.ADD, Op.SUB) and any(
            a in costly and users[a] == 1 and a not in direct for a in node.args
        ):
            costly.add(node)
    needed = _needed(step, backward, costly)
    return [node for node in step.nodes if node in costly and node in needed]


def to_replay(step: Recurrence, backward: list[OpNode], taped: list[OpNode]) -> list[OpNode]:
    """The states that the backward kernel must find again, from checkpoints."""
    needed = _needed(step, backward, set(taped))
    return [state for state, _ in step.updates if state in needed]


def _needed(step: Recurrence, roots: list[OpNode], given: set[OpNode]) -> set[OpNode]:
    """The nodes that `roots` read, through the states' updates too, as far as the `given` ones."""
    updates, found, stack = dict(step.updates), set(), list(roots)
    while stack:
        if (node := stack.pop()) not in found:
            found.add(node)
            stack += [updates[node]] if node in updates else () if node in given else node.args
    return found
