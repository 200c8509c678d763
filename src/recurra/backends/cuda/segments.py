"""Cuts a staged step into segments: the work between two of the host's products, one kernel each.

Inside a segment values stay in registers. This module decides which must cross to another, and
where in memory they do so. A persistent loop is one segment that does its own products.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from recurra.backends.cuda.places import Location, Source, aligned, on_tape
from recurra.backends.cuda.products import HostProduct, gradient_pieces, host_product
from recurra.graph.nodes import OpNode, ordered
from recurra.graph.operations import Cost, Op
from recurra.graph.stage import FusedLoop, Products, Section, stage
from recurra.graph.step import Step


class SpecialPorts(NamedTuple):
    """The ports that the time loop must not access directly, because of their windows."""

    windowed: frozenset[str] = frozenset()  # added to, or holding only the last steps
    overwritten: frozenset[str] = frozenset()  # read from a buffer that the layer also writes


@dataclass(eq=False)
class Segment:
    section: Section
    loads: dict[OpNode, Location] = field(default_factory=dict)  # a product still lacks its bias
    nodes: list[OpNode] = field(default_factory=list)  # computed, operands first
    stores: dict[Location, OpNode] = field(default_factory=dict)
    products: list[Products] = field(default_factory=list)  # done by the kernel itself
    then: HostProduct | None = None


class Segmented:
    """A step as a list of segments. `scratch` has the width of each temporary array."""

    def __init__(self, step: Step, ports: SpecialPorts, persistent: bool) -> None:
        self.step, sections = stage(step)
        self.segments: list[Segment] = []
        self.scratch: dict[Source, int] = {}
        self._ports = ports
        self._home: dict[OpNode, Segment] = {}  # the segment that has a value first
        self._results: dict[OpNode, Location] = {}  # of the host's products
        self._bundles: dict[tuple[tuple[OpNode, ...], bool], Source] = {}
        self._crossings: dict[tuple[OpNode, bool], Location] = {}

        for section, stages in sections.items():
            self._add_section(section, stages, persistent and section == Section.LOOP)
        self.loop = [segment for segment in self.segments if segment.section == Section.LOOP]
        self._add_results()
        self.gradients = gradient_pieces(self.step.gradients, self._factors)
        for segment in reversed(self.segments):  # each adds to what earlier ones must store
            self._resolve(segment)

    def _add_section(
        self, section: Section, stages: Sequence[FusedLoop | Products], persistent: bool
    ) -> None:
        self.segments.append(Segment(section))
        if section == Section.LOOP:
            self._home |= {carry.leaf: self.segments[-1] for carry in self.step.carries}
            if not persistent and not any(isinstance(one, Products) for one in stages):
                self.segments.append(Segment(section))  # a stepwise loop has a head and a tail
        for one in stages:
            if isinstance(one, Products) and persistent:
                self.segments[-1].products.append(one)
            elif isinstance(one, Products):
                self.segments[-1].then = self._host_product(one, section == Section.LOOP)
                self.segments.append(Segment(section))
            for node in one.nodes:
                if node.op.cost is not Cost.FREE:
                    self._home.setdefault(node, self.segments[-1])

    def _host_product(self, one: Products, per_turn: bool) -> HostProduct:
        first, *others = operands = tuple(map(_plain, one.reads))
        if first.op is Op.INPUT and not others and first.attr.name not in self._ports.windowed:
            place = _port(first)
        else:
            place = self._side_by_side(operands, per_turn)
        width = one.nodes[0].width
        results = Source("turns" if per_turn else "records", f"product {len(self.scratch)}")
        self.scratch[results] = aligned(width * len(one.nodes))
        self._results |= {node: Location(results, k * width) for k, node in enumerate(one.nodes)}
        return host_product(one, place, results)

    def _factors(self, values: Sequence[OpNode]) -> Location:
        return self._side_by_side(tuple(map(_plain, values)), False)

    def _side_by_side(self, values: tuple[OpNode, ...], per_turn: bool) -> Location:
        """An array of the data type for the host to read."""
        if (values, per_turn) not in self._bundles:
            name = f"operands {len(self.scratch)}"
            source = Source("turns" if per_turn else "records", name, zero_padded=not per_turn)
            self._bundles[values, per_turn], column = source, 0
            for value in values:
                segment = self._first_with(value)
                if per_turn and segment.section != Section.LOOP:
                    segment = self.segments[-1]
                segment.stores[Location(source, column)] = value
                column += value.width
            self.scratch[source] = aligned(column)
        return Location(self._bundles[values, per_turn])

    def _first_with(self, value: OpNode) -> Segment:
        return self._home.get(
            value.args[0] if value.op is Op.BROADCAST else value, self.segments[0]
        )

    def _add_results(self) -> None:
        for slot, value in self.step.saves:
            self._first_with(_plain(value)).stores[on_tape(self.step, slot)] = _plain(value)
        for (port, offset), value in self.step.outputs:
            segment = self._first_with(_plain(value))
            if segment.section != Section.LOOP or port in self._ports.windowed:
                segment = self.segments[-1]
            segment.stores[Location(Source("port", port), offset)] = _plain(value)

    def _resolve(self, segment: Segment) -> None:
        roots = list(segment.stores.values())
        if segment is self.loop[-1]:
            roots += [node for carry in self.step.carries for node in (carry.leaf, carry.new)]
        outside = {node for node in self.step.nodes if self._is_loaded(node, segment)}
        outside |= {c.leaf for c in self.step.carries if segment is not self.loop[0]}
        segment.nodes = ordered(roots, outside)
        for node in [*(a for user in segment.nodes for a in user.args), *roots]:
            if node in outside and node not in segment.loads:
                segment.loads[node] = self._place(node, segment)

    def _is_loaded(self, node: OpNode, segment: Segment) -> bool:
        in_memory = node.op in (Op.INPUT, Op.SAVED) or node in self._results
        return in_memory or self._home.get(node, segment) is not segment

    def _place(self, node: OpNode, reader: Segment) -> Location:
        in_loop = reader.section == Section.LOOP
        if node.op is Op.SAVED:
            return on_tape(self.step, node.attr)
        if node.op is Op.INPUT:
            careful = self._ports.windowed | self._ports.overwritten
            if node.attr.name not in careful or reader is self.segments[0]:
                return _port(node)
        elif (result := self._results.get(node)) and (in_loop or result.source.kind == "records"):
            return result
        writer = self._first_with(node)
        per_turn = in_loop and writer.section == Section.LOOP
        if (node, per_turn) not in self._crossings:
            source = Source("turns" if per_turn else "records", "values", wide=True)
            place = self._crossings[node, per_turn] = Location(source, self.scratch.get(source, 0))
            self.scratch[source] = place.column + aligned(node.width)
            writer.stores[place] = node
        return self._crossings[node, per_turn]


def _plain(value: OpNode) -> OpNode:
    """Staging's copies put values into memory, which here is the business of a store."""
    while value.op is Op.COPY:
        value = value.args[0]
    return value


def _port(node: OpNode) -> Location:
    return Location(Source("port", node.attr.name), node.attr.offset)
