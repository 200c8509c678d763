"""Plans a recurrence's kernels: a pure function of the step and the hardware.

Training keeps little. The forward kernel writes a checkpoint of the states at each chunk, and a
tape of the small results of large sums. For each chunk, the backward kernel replays the states from
their checkpoint into the cache, and then goes back through them.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from recurra.backends.cpu.hardware import Hardware
from recurra.backends.cpu.scan.buffers import Access, Buffer, Space, strides_in_order
from recurra.backends.cpu.scan.fusion import Write
from recurra.backends.cpu.scan.halves import Halves
from recurra.backends.cpu.scan.loop_planner import LoopPlanner
from recurra.backends.cpu.scan.memory import KernelPlan, allocated
from recurra.backends.cpu.scan.sections import Sections, scratch
from recurra.backends.cpu.scan.taping import to_replay, to_tape
from recurra.backends.cpu.scan.tiling import Tiling, tilings
from recurra.base.caching import cached_property
from recurra.graph.axes import views
from recurra.graph.axes.derive import derive
from recurra.graph.axes.index_maps import IndexMap, row_major
from recurra.graph.axes.recurrence import Recurrence, leaf
from recurra.graph.derive import gradient_port
from recurra.graph.nodes import OpNode, ordered
from recurra.graph.operations import Cost, Op

# Ports of the kernels' own. No name of a leaf starts with "#".
FAULTS, CHECKPOINTS, TAPE = "#faults", "#checkpoints", "#tape"
_MOST_WIDTH_ACROSS_ROWS, _MOST_PARAMETERS_ACROSS_ROWS = 256, 1024
_TYPICAL_STEPS = 64


class Options(NamedTuple):
    dtype: str
    wanted: frozenset[str] | None = None  # the leaves that need gradients; None for inference
    one_step: bool = False  # it is tuned for calls of one step, and takes each step by itself
    one_row: bool = False  # it takes each row by itself
    narrow: tuple[tuple[str, str], ...] = ()  # VECTOR leaves, each with a 16-bit type that holds it


@dataclass(frozen=True)
class ScanPlan:
    """A state's port is both read and written. It has a copy for each tile that repeats it."""

    tiling: Tiling
    forward: KernelPlan
    backward: KernelPlan | None
    constants: Mapping[str, list[int]]  # ports that the runner fills, alike in every call
    tape_widths: Mapping[str, int]  # of CHECKPOINTS and TAPE, if they are used
    overwritten: frozenset[str]  # the gradients that need no zeros to start from

    @property
    def kernels(self) -> list[KernelPlan]:
        return [kernel for kernel in (self.forward, self.backward) if kernel]

    def copies(self, state: str) -> int:
        pairs = zip(self.tiling.counts, self.tiling.windows[state].tile_strides, strict=True)
        return math.prod(count for count, stride in pairs if not stride)


def plan(recurrence: Recurrence, hardware: Hardware, options: Options) -> ScanPlan:
    """Takes the tiling, and the place for the vector axis, that promise the fewest cycles."""
    itemsize = 8 if options.dtype == "float64" else 4
    lanes = hardware.isa.vector_bytes // itemsize
    choices = [(tiling, 0) for tiling in tilings(recurrence, itemsize, lanes)]
    widest = max((node.width for node in recurrence.nodes), default=1)
    shared = sum(node.width for node in recurrence.leaves.values() if node.op is Op.VECTOR)
    small = widest <= _MOST_WIDTH_ACROSS_ROWS and shared <= _MOST_PARAMETERS_ACROSS_ROWS
    if small and not options.one_row:  # the rows may lie along the lanes
        is_tiny = widest <= 2 and len(recurrence.nodes) < 32
        choices.append((choices[0][0], lanes * (4 if is_tiny else 2)))

    def cycles(candidate: ScanPlan) -> float:
        steps, kernels = 1 if options.one_step else _TYPICAL_STEPS, candidate.kernels
        each = sum(kernel.step_cycles + kernel.entry_cycles / steps for kernel in kernels)
        idle = 1.5 if candidate.forward.sections.planner.row_lanes else 1  # where rows are few
        return each * candidate.tiling.count * idle

    return min((_Planner(*c, hardware, itemsize, options).result() for c in choices), key=cycles)


class _Planner:
    def __init__(
        self, tiling: Tiling, row_lanes: int, hardware: Hardware, itemsize: int, options: Options
    ) -> None:
        self.tiling, self.hardware, self.options = tiling, hardware, options
        self.settings = hardware.isa, itemsize, row_lanes, options.one_row, options.one_step
        self.narrow = {name: Halves(dtype, hardware.isa) for name, dtype in options.narrow}
        self.constants: dict[str, list[int]] = {}
        self.overwritten: set[str] = set()
        positions = {
            node: self._constant(f"#positions{node.width}", range(node.width), node.shape)
            for node in tiling.tile.nodes
            if node.op is Op.POSITION
        }
        tile = tiling.tile
        if positions:
            tile = tile.mapped(views.rewritten(tile.roots, positions))
        self.step, self.leaves = tile.plain, tile.leaves
        self.derived = None if options.wanted is None else derive(tile, options.wanted)
        self.tape: dict[OpNode, Buffer] = {}
        self.checkpoints: dict[OpNode, Buffer] = {}
        if self.derived:
            roots = [value for _, value in (*self.derived.updates, *self.derived.terms)]
            taped = [] if row_lanes else to_tape(self.step, roots)
            self.tape = self._records(TAPE, taped)
            self.checkpoints = self._records(CHECKPOINTS, to_replay(self.step, roots, taped))

    def result(self) -> ScanPlan:
        forward, count = self.forward, self.tiling.count
        backward = self._backward() if self.derived else None
        saved = {CHECKPOINTS: self.checkpoints, TAPE: self.tape}
        widths = {
            name: count * sum(n.width for n in nodes) for name, nodes in saved.items() if nodes
        }
        return ScanPlan(
            self.tiling, forward, backward, self.constants, widths, frozenset(self.overwritten)
        )

    def _constant(self, name: str, numbers: Iterable[int], shape: tuple[int, ...]) -> OpNode:
        self.constants[name] = list(numbers)
        return leaf(Op.VECTOR, name, shape)

    def _records(self, port: str, nodes: list[OpNode]) -> dict[OpNode, Buffer]:
        """Values side by side in a port of the kernels' own, one tile after another."""
        width, start, buffers = sum(node.width for node in nodes), 0, {}
        apart = tuple(width * stride for stride in row_major(self.tiling.counts))
        for node in nodes:
            buffers[node] = Buffer(
                Space.PORT, node.shape, True, True, None, port, apart, start=start
            )
            start += node.width
        return buffers

    def _port(self, name: str, node: OpNode, op: Op, port: str = "") -> Buffer:
        """The part of a leaf or an output, or of its gradient, that a tile has."""
        window = self.tiling.windows.get(name)
        strides, apart = window[1:] if window else (row_major(node.shape), ())
        if op is Op.STATE and window:
            lacking = [1 if s else n for n, s in zip(self.tiling.counts, apart, strict=True)]
            pairs = zip(apart, row_major(lacking), strict=True)
            apart = tuple(own or window.width * copies for own, copies in pairs)
        shape = node.shape, op is not Op.VECTOR, op is Op.INPUT
        is_invariant = op in (Op.VECTOR, Op.FIXED) and not port
        return Buffer(Space.PORT, *shape, strides, port or name, apart, is_invariant)

    def _state_strides(self, name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        strides, inner = self.tiling.windows[name].strides, self.tiling.innermost.get(name)
        return strides_in_order(shape, sorted(range(len(shape)), key=lambda k: strides[k] == inner))

    def _sections(self, roots: list[OpNode], given: Mapping[OpNode, Buffer]) -> Sections:
        """Sections that know the leaves under `roots`, and have computed the invariants."""
        sections = Sections(LoopPlanner(*self.settings, self.narrow), dict(given))
        for node in ordered(roots, given):
            if node.op is Op.STATE:
                sections.known[node] = scratch(node.shape)
            elif not node.args and node.op is not Op.CONSTANT:
                sections.known[node] = self._port(node.attr.name, node, node.op)
        sections.add_invariants(roots)
        return sections

    def _carried(self, sections: Sections, name: str, state: OpNode) -> tuple[Buffer, Buffer]:
        """A state's old and new value, which lie in its port when no thread has its rows."""
        old = replace(scratch(state.shape), strides=self._state_strides(name, state.shape))
        port = self._port(name, state, Op.STATE, state.attr.name)
        sections.enter.append(sections.copy(port, old))
        sections.leave.append(sections.copy(old, port))
        return old, replace(old)

    @cached_property
    def forward(self) -> KernelPlan:
        step = self.step
        guards = [1 - guard.apply("equal", 0) for guard in step.guards]
        sections = self._sections([*step.roots, *guards], {})
        states = {s: (*self._carried(sections, s.attr.name, s), new) for s, new in step.updates}
        writes = [Write(y, self._port(name, y, Op.INPUT).whole) for name, y in step.outputs]
        writes += [Write(node, buffer.whole) for node, buffer in self.tape.items()]
        faults = Buffer(Space.PORT, (), False, False, (), FAULTS)
        for guard in guards:
            everywhere = IndexMap.of_axes([None] * len(guard.shape), 0)
            writes += sections.adding([guard], Access(faults, everywhere))
        for state, port in self.checkpoints.items():
            port.strides = states[state][0].strides
            sections.checkpoint.append(sections.copy(states[state][0], port))
        sections.add_time_loop(states, writes, {})
        return allocated(sections, self.tiling.counts, self.hardware)

    def _backward(self) -> KernelPlan:
        assert self.derived
        step, counts = self.step, self.tiling.counts
        given, masked = dict(self.tape), {}
        for name, y in step.outputs:
            gradient = leaf(Op.INPUT, gradient_port(name), y.shape)
            given[gradient] = port = self._port(name, y, Op.INPUT, gradient_port(name))
            if 0 in port.tile_strides:  # several tiles repeat it, and one takes its gradient
                is_first = self._is_first(name, port.tile_strides)
                given[is_first] = Buffer(
                    Space.PORT, (), False, False, (), is_first.attr.name, row_major(counts), True
                )
                masked[gradient] = views.spread(is_first, y.shape, []).apply("where", gradient, 0)
        roots = [value for _, value in (*self.derived.updates, *self.derived.terms)]
        new = views.rewritten(roots, masked)
        news = {state: value for state, value in step.updates if state in self.checkpoints}
        sections = self._sections([*map(new.__getitem__, roots), *news.values()], given)

        history = self._replay(sections, news, [new[root] for root in roots])
        states = {
            state: (*self._carried(sections, old.attr.name, state), new[value])
            for (old, _), (state, value) in zip(step.updates, self.derived.updates, strict=True)
        }
        writes = []
        for name, node in self.leaves.items():
            terms = [new[term] for own, term in self.derived.terms if own == name]
            port = self._port(name, node, node.op, gradient_port(name))
            if terms and node.op is Op.INPUT and all(port.tile_strides):
                writes.append(Write(views.total(terms, node.shape), port.whole))
                self.overwritten.add(name)
            else:
                writes += sections.adding(terms, port.whole)
        sections.add_time_loop(states, writes, history, descending=True)
        return allocated(sections, counts, self.hardware)

    def _is_first(self, name: str, tile_strides: tuple[int, ...]) -> OpNode:
        """A leaf that is 1 in the first of the tiles that have the same part of an output."""
        counts = self.tiling.counts
        lacking = [
            (n, apart)
            for n, apart, s in zip(counts, row_major(counts), tile_strides, strict=True)
            if not s
        ]
        tiles = range(self.tiling.count)
        flags = (all(tile // apart % n == 0 for n, apart in lacking) for tile in tiles)
        return self._constant(f"#first:{name}", flags, ())

    def _replay(
        self, sections: Sections, news: Mapping[OpNode, OpNode], roots: list[OpNode]
    ) -> dict[OpNode, Buffer]:
        """Adds the loop that finds a chunk's states again. Gives what it leaves for each step."""
        states, history = {}, {}
        for state, value in news.items():
            port = self.checkpoints[state]
            history[state] = old = replace(scratch(state.shape, True), strides=port.strides)
            sections.checkpoint.append(sections.copy(port, old))
            states[state] = old, replace(old, home=old, shift=1), value
        for _, buffer, value in states.values():
            if value not in sections.known and value.op not in (Op.VIEW, Op.CONSTANT):
                history.setdefault(value, buffer)
        # What is slow, and is needed both to replay and to go back, is computed only once.
        replayed = ordered(news.values(), sections.known)
        slow = {n for n in replayed if n.op.cost is Cost.SLOW and n not in history}
        needed = ordered(roots, {*sections.known, *history, *slow})
        used = dict.fromkeys(a for a in (*roots, *(a for n in needed for a in n.args)) if a in slow)
        saved = {node: scratch(node.shape, True) for node in used}
        if states:
            sections.add_time_loop(states, [Write(n, b.whole) for n, b in saved.items()], {})
        return history | saved
