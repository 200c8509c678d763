"""Staging: which work leaves the time loop, and in what order a step's work is done.

Products and row sums need whole rows of their operands, so they cut a step into stages. The
element-wise work between them is fused into maps, each value in the first map that needs it.
"""

from __future__ import annotations

import enum
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from recurra.graph.nodes import Node, dependents, ordered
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
class Map:
    """Element-wise work of one width, and the row sums of it."""

    width: int
    reads: list[Node] = field(default_factory=list)  # from memory
    nodes: list[Node] = field(default_factory=list)  # computed, operands first
    results: list[Node] = field(default_factory=list)  # new states and saves that it delivers


@dataclass(eq=False)
class Products:
    """Products of the same operands and width: one matrix product."""

    nodes: list[Node]

    @property
    def reads(self) -> tuple[Node, ...]:
        return self.nodes[0].args


Stage = Map | Products


class Staged(NamedTuple):
    step: Step  # with "copy" nodes where a value must be put into memory before it is used
    sections: dict[Section, list[Stage]]


def stage(step: Step) -> Staged:
    step = _with_copies(step)
    ready = _levels(step)
    plans = _planned_maps(step, ready)
    products: dict[tuple[Level, object], list[Node]] = defaultdict(list)
    for node in step.nodes:
        if node.op is Op.PRODUCT:
            products[ready[node], _family(node)].append(node)

    carried = {carry.new for carry in step.carries}
    results = carried | {save.value for save in step.saves}
    owner: dict[Node, tuple[Section, Map]] = {}
    stages: list[tuple[tuple[Level, int], Stage]] = []
    for (level, width), roots in sorted(plans.items(), key=lambda item: item[0]):
        current = Map(width)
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
        if one.nodes or (isinstance(one, Map) and one.results):
            sections[level.section].append(one)
    return Staged(step, sections)


def _family(product: Node) -> object:
    return product.args, product.width, product.attr.transposed, product.attr.bias is None


def _extend(
    current: Map, root: Node, owner: dict[Node, tuple[Section, Map]], section: Section
) -> None:
    """Adds to a map what it takes to have `root`."""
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


def _levels(step: Step) -> dict[Node, Level]:
    """The first map that can use each value. Products run ahead of the maps of their level."""
    recurrent = dependents(step.nodes, lambda node: node.op is Op.STATE)
    feeds_state = set(ordered(carry.new for carry in step.carries))
    ready: dict[Node, Level] = {}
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
    """Products, gradients and outputs read whole rows from memory, side by side and per step."""
    ready = _levels(step)
    family = Counter(_family(node) for node in step.nodes if node.op is Op.PRODUCT)
    new: dict[Node, Node] = {}

    def copy(node: Node) -> Node:
        return Node(Op.COPY, node.width, (new[node],))

    def whole(node: Node, in_loop: bool = False) -> Node:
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
        new[node] = Node(node.op, node.width, tuple(args), node.attr)

    def result(node: Node) -> Node:
        return copy(node) if node.op is Op.SUM or node.op.cost is Cost.FREE else new[node]

    return replace(
        step,
        carries=tuple(carry._replace(new=result(carry.new)) for carry in step.carries),
        outputs=tuple(output._replace(value=whole(output.value)) for output in step.outputs),
        saves=tuple(save._replace(value=result(save.value)) for save in step.saves),
        gradients=tuple(Gradient(g.target, *map(whole, g.factors)) for g in step.gradients),
    )


def _planned_maps(step: Step, ready: dict[Node, Level]) -> dict[tuple[Level, int], list[Node]]:
    """The values that the map of each level and width must produce."""
    plans: dict[tuple[Level, int], list[Node]] = defaultdict(list)
    # Values that any map up to the end of a section may produce: (earliest, section, value)
    flexible: list[tuple[Level, Section, Node]] = []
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
