"""Staging: which work leaves the time loop, and in what order a step's work is done.

Products and row sums need whole rows of their operands, so they cut a step into stages. The
element-wise work between them is fused into loops, each value in the first loop that needs it.
"""

from __future__ import annotations

import enum
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from recurra.graph.nodes import OpNode, dependents, ordered
from recurra.graph.operations import Cost, Kind, Op
from recurra.graph.step import Gradient, Step


class Section(enum.IntEnum):
    BEFORE = 0  # needs no state: done for many steps at once, ahead of the loop
    LOOP = 1
    AFTER = 2  # no state needs it: done for many steps at once, behind the loop


class Level(NamedTuple):
    section: Section
    depth: int


@dataclass(eq=False)
class FusedLoop:
    """Element-wise operations of one width, and their row sums, computed in one loop."""

    width: int
    reads: list[OpNode] = field(default_factory=list)  # from memory
    nodes: list[OpNode] = field(default_factory=list)  # computed, operands first
    results: list[OpNode] = field(default_factory=list)  # new states and saves that it delivers


@dataclass(eq=False)
class Products:
    """Products of the same operands and width: one matrix product."""

    nodes: list[OpNode]

    @property
    def reads(self) -> tuple[OpNode, ...]:
        return self.nodes[0].args


Stage = FusedLoop | Products


class Staged(NamedTuple):
    step: Step  # with "copy" nodes where a value must be put into memory before it is used
    sections: dict[Section, list[Stage]]


def stage(step: Step) -> Staged:
    step = _with_copies(step)
    ready = _levels(step)
    plans = _planned_loops(step, ready)
    products: dict[tuple[Level, object], list[OpNode]] = defaultdict(list)
    for node in step.nodes:
        if node.op is Op.PRODUCT:
            products[ready[node], _family(node)].append(node)

    carried = {carry.new for carry in step.carries}
    results = carried | {save.value for save in step.saves}
    owner: dict[OpNode, tuple[Section, FusedLoop]] = {}
    stages: list[tuple[tuple[Level, int], Stage]] = []
    for (level, width), roots in sorted(plans.items(), key=lambda item: item[0]):
        current = FusedLoop(width)
        for root in roots:
            section, earlier = owner.get(root, (None, current))
            if earlier is current or (root in carried and section != Section.LOOP):
                _extend(current, root, owner, level.section)
                earlier = current
            if root in results and root.op is not Op.SUM and root not in earlier.results:
                earlier.results.append(root)
        stages.append(((level, width), current))
    for (level, _), nodes in products.items():
        nodes.sort(key=lambda node: node.attr.blocks)
        stages.append(((level, 0), Products(nodes)))

    sections: dict[Section, list[Stage]] = {section: [] for section in Section}
    for (level, _), one in sorted(stages, key=lambda item: item[0]):
        if one.nodes or (isinstance(one, FusedLoop) and one.results):
            sections[level.section].append(one)
    return Staged(step, sections)


def _family(product: OpNode) -> object:
    return product.args, product.width, product.attr.transposed, product.attr.bias is None


def _extend(
    current: FusedLoop,
    root: OpNode,
    owner: dict[OpNode, tuple[Section, FusedLoop]],
    section: Section,
) -> None:
    """Adds `root` to a fused loop, with the nodes and the reads that it needs."""
    have = {*current.reads, *current.nodes}
    stack = [root]
    while stack:
        node = stack[-1]
        if node in have:
            stack.pop()
            continue
        again = node.op.cost is Cost.FREE
        mine = node.op.fuses or (node is root and node.op is Op.SUM)
        if not mine or (node in owner and not again):
            current.reads.append(node)
        elif waiting := [a for a in node.args if a not in have]:
            stack += reversed(waiting)
            continue
        else:
            current.nodes.append(node)
            if not again:
                owner[node] = section, current
        have.add(node)


def _levels(step: Step) -> dict[OpNode, Level]:
    """The first level at which each value is ready. In a level, products run first."""
    recurrent = dependents(step.nodes, lambda node: node.op is Op.STATE)
    feeds_state = set(ordered(carry.new for carry in step.carries))
    ready: dict[OpNode, Level] = {}
    for node in step.nodes:
        level = max((ready[a] for a in node.args), default=Level(Section.BEFORE, 0))
        if node.op is Op.STATE:
            level = Level(Section.LOOP, 0)
        elif node.op.kind is Kind.REDUCTION:
            if level.section == Section.LOOP and node in recurrent and node not in feeds_state:
                level = Level(Section.AFTER, 0)
            level = Level(level.section, level.depth + 1)
        ready[node] = level
    return ready


def _with_copies(step: Step) -> Step:
    """Inserts a copy where a product, gradient or output needs a contiguous row in memory."""
    ready = _levels(step)
    family = Counter(_family(node) for node in step.nodes if node.op is Op.PRODUCT)
    new: dict[OpNode, OpNode] = {}

    def copy(node: OpNode) -> OpNode:
        return OpNode(Op.COPY, node.width, (new[node],))

    def whole(node: OpNode, in_loop: bool = False) -> OpNode:
        lies_whole = (
            node.op.is_elementwise
            or node.op in (Op.INPUT, Op.NOISE, Op.SAVED, Op.SUM)
            or (node.op is Op.STATE and in_loop)
            or (node.op is Op.PRODUCT and family[_family(node)] == 1)
        )
        return new[node] if lies_whole else copy(node)

    for node in step.nodes:
        in_loop = ready[node].section == Section.LOOP
        if node.op is Op.PRODUCT and len(node.args) > 1:
            args = [new[a] if a.op.is_elementwise else copy(a) for a in node.args]
        elif node.op is Op.PRODUCT:
            args = [whole(node.args[0], in_loop)]
        else:
            later = not in_loop or node.op is Op.BROADCAST  # it may be computed after the loop
            args = [copy(a) if a.op is Op.STATE and later else new[a] for a in node.args]
        new[node] = node.on(args)

    def result(node: OpNode) -> OpNode:
        return copy(node) if node.op is Op.SUM or node.op.cost is Cost.FREE else new[node]

    return replace(
        step,
        carries=tuple(carry._replace(new=result(carry.new)) for carry in step.carries),
        outputs=tuple(output._replace(value=whole(output.value)) for output in step.outputs),
        saves=tuple(save._replace(value=result(save.value)) for save in step.saves),
        gradients=tuple(Gradient(g.target, *map(whole, g.factors)) for g in step.gradients),
    )


def _planned_loops(step: Step, ready: dict[OpNode, Level]) -> dict[tuple[Level, int], list[OpNode]]:
    """The values that the fused loop of each level and width must produce."""
    plans: dict[tuple[Level, int], list[OpNode]] = defaultdict(list)
    # Values that any fused loop up to the end of a section may produce: (earliest, section, value)
    flexible: list[tuple[Level, Section, OpNode]] = []
    for node in step.nodes:
        section, depth = ready[node]
        if node.op is Op.SUM:
            plans[Level(section, depth - 1), node.args[0].width].append(node)
        for a in (a for a in node.args if a.op.fuses):
            if section == Section.AFTER and ready[a].section == Section.LOOP:
                if a.op is not Op.BROADCAST:
                    flexible.append((ready[a], Section.LOOP, a))
            elif node.op in (Op.PRODUCT, Op.BROADCAST):
                plans[ready[a], a.width].append(a)

    in_loop = Level(Section.LOOP, 0)
    flexible += [(max(ready[c.new], in_loop), Section.LOOP, c.new) for c in step.carries]
    stored = [output.value for output in step.outputs]
    stored += [factor for gradient in step.gradients for factor in gradient.factors]
    for value in [*(v for v in stored if v.op.fuses), *(save.value for save in step.saves)]:
        flexible.append((ready[value], max(ready[value].section, Section.LOOP), value))

    for earliest, last, value in sorted(flexible, key=lambda item: item[0], reverse=True):
        levels = [level for level, width in plans if width == value.width and level >= earliest]
        level = min((level for level in levels if level.section <= last), default=earliest)
        plans[level, value.width].append(value)
    return plans
