"""`Frame`: one call of a whole model, as recurrences that run one after another on one row.

Stages meet in named buffers. A stage reads the buffer of each leaf and writes that of each output.
A state's buffer is filled by an earlier stage, and updated in place. VECTOR leaves are the weights.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from recurra.graph.axes import views
from recurra.graph.axes.recurrence import Named, Recurrence, leaf, varying_leaves
from recurra.graph.nodes import OpNode, Shape, dependents, ordered
from recurra.graph.operations import Op

LARGEST_INTEGER = (1 << 24) - 1  # integers are held as float32, which is exact this far


class Argument(NamedTuple):
    """An input or an output of the model."""

    name: str  # the model's
    buffer: str
    shape: Shape
    dtype: str

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Stage(NamedTuple):
    recurrence: Recurrence
    steps: int = 1


class Frame(NamedTuple):
    inputs: tuple[Argument, ...]
    outputs: tuple[Argument, ...]
    stages: tuple[Stage, ...]


class InnerLoop(NamedTuple):
    """A time loop within a frame. Later work reads its outputs and final states as INPUT leaves."""

    body: Recurrence  # it may also use any of the frame's earlier values
    steps: int
    operands: tuple[Named, ...]  # for its own leaves: the first states, and the whole sequences


def staged(
    outputs: Sequence[Named], guards: Sequence[OpNode], loops: Sequence[InnerLoop]
) -> tuple[Stage, ...]:
    """Cuts a frame's graph at its loops, which come in order. Each value is computed early."""
    roots = [*(output.value for output in outputs), *guards]
    cuts = _Cuts()
    for one in _needed(roots, loops):
        cuts.add_loop(one)
    for output in outputs:
        cuts.write(output)
    for guard in guards:
        cuts.guards[cuts.round_of(guard)].append(guard)
    return cuts.stages()


def _needed(roots: Sequence[OpNode], loops: Sequence[InnerLoop]) -> list[InnerLoop]:
    """The loops without the outputs, states and operands that nothing reads."""
    read, kept = {*varying_leaves(roots)}, []
    for body, steps, operands in reversed(loops):
        outputs = tuple(output for output in body.outputs if output.name in read)
        read.update(varying_leaves([*(output.value for output in outputs), *body.guards]))
        while True:
            updates = tuple(u for u in body.updates if u.leaf.attr.name in read)
            if read.issuperset(more := varying_leaves(update.new for update in updates)):
                break
            read.update(more)
        if outputs or updates or body.guards:
            used = tuple(operand for operand in operands if operand.name in read)
            read.update(varying_leaves(operand.value for operand in used))
            kept.append(InnerLoop(Recurrence(updates, outputs, body.guards), steps, used))
    return kept[::-1]


def _varies(node: OpNode) -> bool:
    return node.op is Op.INPUT


class _Cuts:
    """Work is done in rounds: a stage of one step, and then the loops that it has made ready."""

    def __init__(self) -> None:
        self.guards: dict[int, list[OpNode]] = defaultdict(list)
        self._outputs: dict[int, list[Named]] = defaultdict(list)
        self._loops: dict[int, dict[int, list[Recurrence]]] = defaultdict(dict)  # then by steps
        self._ready: dict[str, int] = {}  # the round that can first read a loop's result
        self._rounds: dict[OpNode, int] = {}  # -1 for what depends on weights alone
        self._buffers: dict[OpNode, str] = {}

    def round_of(self, root: OpNode) -> int:
        for node in ordered([root], self._rounds):
            own = self._ready.get(node.attr.name, 0) if _varies(node) else -1
            self._rounds[node] = max([own, *(self._rounds[a] for a in node.args)])
        return max(self._rounds[root], 0)

    def write(self, output: Named) -> None:
        self._outputs[self.round_of(output.value)].append(output)

    def add_loop(self, one: InnerLoop) -> None:
        own, body = {operand.name for operand in one.operands}, one.body
        inside = dependents(
            body.nodes, lambda node: node.op in (Op.INPUT, Op.STATE) and node.attr.name in own
        )
        used = [*body.roots, *(a for node in body.nodes if node in inside for a in node.args)]
        outer = dict.fromkeys(views.seen_through(node)[0] for node in used if node not in inside)
        last = max(map(self.round_of, [*outer, *(value for _, value in one.operands)]), default=0)
        for operand in one.operands:
            self.write(operand)
        fixed = {node: self._stored(node, Op.FIXED) for node in outer if self._rounds[node] >= 0}
        body = body.mapped(views.rewritten(body.roots, fixed))
        self._loops[last].setdefault(one.steps, []).append(body)
        self._ready |= dict.fromkeys(body.result_names, last + 1)

    def _stored(self, node: OpNode, op: Op) -> OpNode:
        """A leaf through which a later stage reads a value."""
        if _varies(node):
            return leaf(op, node.attr.name, node.shape)
        if node not in self._buffers:
            self._buffers[node] = f"kept{len(self._buffers)}"
            self.write(Named(self._buffers[node], node))
        return leaf(op, self._buffers[node], node.shape)

    def stages(self) -> tuple[Stage, ...]:
        result: list[Stage] = []
        for number in range(max(self._ready.values(), default=0), -1, -1):
            # Loops of one length share a stage, so that each hides the others' latency.
            result += (Stage(_joined(each), steps) for steps, each in self._loops[number].items())
            step = Recurrence((), tuple(self._outputs[number]), tuple(self.guards[number]))
            if step.roots:
                earlier = {node: self._stored(node, Op.INPUT) for node in self._edge(step, number)}
                result.append(Stage(step.mapped(views.rewritten(step.roots, earlier))))
        return tuple(result[::-1])

    def _edge(self, step: Recurrence, number: int) -> Iterable[OpNode]:
        """The values of earlier rounds that a round reads."""
        used = (a for node in step.nodes if self._rounds[node] == number for a in node.args)
        bases = (views.seen_through(node)[0] for node in used)
        return dict.fromkeys(node for node in bases if 0 <= self._rounds[node] < number)


def _joined(bodies: Sequence[Recurrence]) -> Recurrence:
    parts = zip(*((body.updates, body.outputs, body.guards) for body in bodies), strict=True)
    return Recurrence(*(tuple(itertools.chain(*part)) for part in parts))
