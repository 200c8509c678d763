"""Decides when each value of a tile is computed, and where it waits for its users.

A thread takes one tile of a group of rows through time, in chunks of steps. What needs only the
parameters is done ahead of the run, and what needs no step is done when a group is entered. A
product with a shared matrix that needs no state is done before a chunk's loop, and one that no
state needs is done after it: both then span many records.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from recurra.backends.cpu.scan.buffers import Access, Buffer, Space
from recurra.backends.cpu.scan.fusion import (
    ROW_AXIS,
    STEP_AXIS,
    Nest,
    Write,
    copying,
    fuse,
    is_product,
    reducing,
    shared_by_rows,
)
from recurra.backends.cpu.scan.loop_planner import LoopPlanner
from recurra.backends.cpu.scan.loops import Loops
from recurra.graph.axes import views
from recurra.graph.axes.index_maps import IndexMap
from recurra.graph.nodes import OpNode, Shape, dependents, ordered
from recurra.graph.operations import Op

ROW, CHUNK = (ROW_AXIS,), (STEP_AXIS, ROW_AXIS)  # the axes of a section's nests


@dataclass
class TimeLoop:
    """One pass over the steps of a chunk."""

    before: list[Loops]
    each_step: list[Loops]
    after: list[Loops]
    descending: bool = False


@dataclass
class Sections:
    """A kernel's nests, by when they run."""

    planner: LoopPlanner
    known: dict[OpNode, Buffer] = field(default_factory=dict)  # leaves, and invariants
    prepare: list[Loops] = field(default_factory=list)
    enter: list[Loops] = field(default_factory=list)  # when some rows start, or start again
    checkpoint: list[Loops] = field(default_factory=list)  # their step is the chunk's number
    time_loops: list[TimeLoop] = field(default_factory=list)
    leave: list[Loops] = field(default_factory=list)
    _totals: list[tuple[Buffer, Access]] = field(default_factory=list)

    @property
    def running(self) -> list[Loops]:
        """All nests but those of `prepare`."""
        timed = (n for t in self.time_loops for n in (*t.before, *t.each_step, *t.after))
        return [*self.enter, *self.checkpoint, *timed, *self.leave]

    def copy(self, source: Buffer | float, to: Buffer, axes: Sequence[int] = ROW) -> Loops:
        """Between scratch and a port, only the rows that are running are copied."""
        given = source.whole if isinstance(source, Buffer) else source
        ports = Space.PORT in (to.space, getattr(source, "space", None))
        return self.planner.plan(copying(to.shape, given, to.whole), axes, ports)

    def add_invariants(self, roots: Iterable[OpNode]) -> None:
        """Computes ahead those values under `roots` that are the same at every step."""
        roots = list(roots)
        nodes = ordered(roots, self.known)
        for node, buffer in self.known.items():
            if self.planner.row_lanes and buffer.is_invariant and buffer.has_rows:
                self.known[node] = scratch(node.shape, is_invariant=True)
                self.enter.append(self.copy(buffer, self.known[node]))
        everything = [*self.known, *nodes]
        varying = dependents(
            everything, lambda n: n in self.known and not self.known[n].is_invariant
        )
        by_row = dependents(everything, lambda n: n in self.known and self.known[n].has_rows)
        for later, axes, nests in (by_row, (), self.prepare), (varying, ROW, self.enter):
            space = Space.SCRATCH if axes else Space.PACKED
            new = functools.partial(Buffer, space, has_rows=bool(axes), is_invariant=True)
            used = _bases([*roots, *(a for node in nodes if node in later for a in node.args)])
            cut = {n: new(n.shape) for n in used if n not in later and n not in self.known}
            writes = [Write(node, buffer.whole) for node, buffer in cut.items()]
            fresh = functools.partial(Buffer, space, has_rows=bool(axes))
            nests += self._planned(fuse(writes, self.known, fresh, axes), axes)
            self.known |= cut

    def add_time_loop(
        self,
        states: Mapping[OpNode, tuple[Buffer, Buffer, OpNode]],
        writes: Sequence[Write],
        known: Mapping[OpNode, Buffer],
        descending: bool = False,
    ) -> None:
        """`states` has, for each leaf, the buffers of its old and its new value, and the new value.

        If the new value's buffer has no steps, the value ends each step in the old one.
        """
        planner = self.planner
        known = {**self.known, **known, **{leaf: old for leaf, (old, _, _) in states.items()}}
        updates = [Write(value, new.whole) for _, new, value in states.values()]
        nodes = ordered(_values([*writes, *updates]), known)
        early, late, after = self._hoisted(nodes, known, states, writes)
        writes = [write for write in writes if write not in after]
        staged: list[Loops] = []
        flushed: list[tuple[Buffer, Write]] = []
        if planner.row_lanes:  # only whole-chunk copies touch the ports
            for node in _bases(
                [*_values([*writes, *updates]), *(a for n in nodes for a in n.args)]
            ):
                if (port := known.get(node)) and port.space is Space.PORT and port.has_steps:
                    known[node] = scratch(node.shape, True)
                    staged.append(self.copy(port, known[node], CHUNK))
            for k, write in enumerate(writes):
                if write.to.buffer.space is Space.PORT and write.to.buffer.has_steps:
                    flushed.append((scratch(write.value.shape, True), write))
                    writes[k] = Write(write.value, flushed[-1][0].whole)

        in_loop = [node for node in nodes if node not in early and node not in late]
        loop_uses = _bases([*_values([*writes, *updates]), *(a for n in in_loop for a in n.args)])
        late_uses = _bases([*_values(after), *(a for n in nodes if n in late for a in n.args)])
        ahead = {n: scratch(n.shape, True) for n in (*loop_uses, *late_uses) if n in early}
        before = self._over_chunk([Write(n, b.whole) for n, b in ahead.items()], known)
        known |= ahead
        kept = {
            node: scratch(node.shape, True)
            for node in late_uses
            if node in states or (node not in late and node not in known)
        }
        writes += [Write(node, buffer.whole) for node, buffer in kept.items()]
        news = [new for _, new, _ in states.values()]
        nests = fuse([*writes, *updates], known, scratch, ROW, news)
        for old, new, _ in states.values():
            if not new.has_steps and _can_update_in_place(nests, old, new):
                new.home = old
            elif not new.has_steps:
                nests.append(copying(old.shape, new.whole, old.whole))
        each_step = self._planned(nests, ROW)
        last = self._over_chunk(after, known | kept)
        for buffer, write in flushed:
            last.append(planner.plan(copying(buffer.shape, buffer.whole, *write[1:3]), CHUNK, True))
        self.time_loops.append(TimeLoop(staged + before, each_step, last, descending))

    def _hoisted(
        self,
        nodes: list[OpNode],
        known: Mapping[OpNode, Buffer],
        states: Mapping[OpNode, tuple[Buffer, Buffer, OpNode]],
        writes: Sequence[Write],
    ) -> tuple[set[OpNode], set[OpNode], list[Write]]:
        """The nodes that go before the loop, those that go after it, and the writes that do."""
        if self.planner.row_lanes or self.planner.one_step:
            return set(), set(), []
        shared = shared_by_rows(known)
        products = {
            node
            for node in nodes
            if node.op is Op.AXIS_SUM
            and node.args[0] not in known
            and is_product(node.args[0], shared)
            and not shared.isdisjoint(_bases(node.args[0].args))
        }
        stateful = dependents([*states, *nodes], states.__contains__)
        early = set(ordered([n for n in nodes if n in products and n not in stateful], known))
        urgent = early.union(ordered([value for _, _, value in states.values()], known))
        late = dependents(nodes, lambda node: node in products and node not in urgent)
        after = [w for w in writes if late.intersection(_values([w])) or self.is_deferred(w)]
        factors = [node.args[0] for node in late if node in products]
        factors += [w.value for w in after if self.is_deferred(w)]
        return early, late | {node for node in factors if node not in urgent}, after

    def is_deferred(self, write: Write) -> bool:
        """Whether it adds up a product over all steps, as a weight's gradient does."""
        if self.planner.row_lanes or self.planner.one_step or write.to.buffer.has_steps:
            return False
        shared = shared_by_rows(self.known)
        return write.adds and not write.lookup and is_product(write.value, shared)

    def _over_chunk(self, writes: list[Write], known: Mapping[OpNode, Buffer]) -> list[Loops]:
        """A product's factors are first copied from ports, so that all records lie evenly."""
        known, copies = dict(known), []
        shared = shared_by_rows(known)
        for node in ordered(_values(writes), known):
            for factor in _bases(node.args) if is_product(node, shared) else ():
                if (port := known.get(factor)) and port.space is Space.PORT and port.has_steps:
                    known[factor] = scratch(factor.shape, True)
                    copies.append(self.copy(port, known[factor], CHUNK))
        fresh = functools.partial(scratch, has_steps=True)
        return copies + self._planned(fuse(writes, known, fresh, CHUNK), CHUNK)

    def _planned(self, nests: list[Nest], axes: Sequence[int]) -> list[Loops]:
        return [self.planner.plan(nest, axes) for nest in nests]

    def finish(self) -> None:
        """Clears and delivers the sums in scratch, and packs the invariants as nests asked."""
        for total, to in self._totals:
            axes = ROW if total.has_rows else ()
            self.enter.append(self.copy(0.0, total, axes))
            self.leave.append(
                self.planner.plan(copying(total.shape, total.whole, to, True), axes, True)
            )
        for packing in self.planner.packings:
            (statement,) = packing.nest.statements
            source = packing.nest.reads[0].buffer
            nests = self.enter if statement.to.buffer.has_rows else self.prepare
            makers = (
                k
                for k, n in enumerate(nests)
                if any(s.to.buffer is source for s in n.nest.statements)
            )
            nests.insert(max(makers, default=-1) + 1, packing)

    def adding(self, terms: Iterable[OpNode], to: Access) -> list[Write]:
        """Writes that add terms to a port. Sums over time are made in scratch where that pays."""
        shared = shared_by_rows(self.known)
        alike: dict[object, Write] = {}  # those that can be one write
        for term in terms:
            for write in _distributed(term, to, not self.planner.row_lanes):
                apart = write.lookup or is_product(write.value, shared)
                key = len(alike) if apart else (write.value.shape, write.to)
                alike[key] = (
                    write._replace(value=alike[key].value + write.value) if key in alike else write
                )
        writes = list(alike.values())
        for k, write in enumerate(writes):
            if not (to.buffer.has_steps or write.lookup or self.is_deferred(write)):
                moving, rank = write.to.map.moving, len(write.value.shape)
                shape = tuple(write.value.shape[axis] for axis in moving)
                has_rows = to.buffer.has_rows or bool(self.planner.row_lanes)
                total = Buffer(Space.SCRATCH, shape, has_rows)
                writes[k] = write._replace(to=Access(total, IndexMap.selecting(moving, rank)))
                self._totals.append((total, Access(to.buffer, write.to.map.keeping(moving))))
        return writes


def scratch(shape: Shape, has_steps: bool = False, is_invariant: bool = False) -> Buffer:
    return Buffer(Space.SCRATCH, shape, True, has_steps, is_invariant=is_invariant)


def _distributed(term: OpNode, to: Access, scatters: bool) -> Iterator[Write]:
    """Adds a term piece by piece, so that no sum of pieces or of products is ever stored."""
    base, index = views.seen_through(term)
    if term.op is Op.PLACE:
        for piece, within in views.pieces(term):
            yield from _distributed(piece, Access(to.buffer, within.then(to.map)), scatters)
    elif term.op is Op.VIEW and base.width == term.width and (back := index.inverse()):
        yield from _distributed(base, Access(to.buffer, back.then(to.map)), scatters)
    elif term.op is Op.AXIS_SUM:
        operand, target = reducing(term, to)[:2]
        yield from (
            _distributed(operand, target, scatters)
            if operand.op is Op.ADD
            else [Write(operand, target, True)]
        )
    elif term.op is Op.ADD and any(is_product(a, ()) or a.op is Op.ADD for a in term.args):
        for a in term.args:
            yield from _distributed(a, to, scatters)
    elif (
        term.op is Op.SCATTER
        and scatters
        and (axis := to.map.axis_of(term.attr.axis)) is not None
        and to.buffer.shape[axis] == term.shape[term.attr.axis]
    ):
        target = Access(to.buffer, term.attr.map.then(to.map))
        yield Write(term.args[0], target, True, lookup=(term.args[1], axis))
    else:
        yield Write(term, to, True)


def _values(writes: Iterable[Write]) -> list[OpNode]:
    return [node for write in writes for node in write.operands]


def _bases(nodes: Iterable[OpNode]) -> list[OpNode]:
    """What must lie in memory for `nodes` to be read."""
    bases = dict.fromkeys(views.seen_through(node)[0] for node in nodes)
    return [node for node in bases if node.op is not Op.CONSTANT]


def _can_update_in_place(nests: list[Nest], old: Buffer, new: Buffer) -> bool:
    """Whether no element of the old value is read once its new one has been written."""
    writers = [
        (k, s) for k, nest in enumerate(nests) for s in nest.statements if s.to.buffer is new
    ]
    first, statement = writers[0]
    alone = len(writers) == 1 and not statement.reduced and not statement.adds
    for k, nest in enumerate(nests[first:], first):
        tables = [term.attr[0] for term in nest.terms if term.op is Op.TAKE]
        for access in nest.reads:
            same = k == first and alone and access.map == statement.to.map and access not in tables
            if access.buffer is old and not same:
                return False
    return True
