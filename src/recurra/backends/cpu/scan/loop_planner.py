"""Decides how a nest runs: its vector axis, its loops' order, its register tile, its layouts."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from recurra.backends.cpu.abi import LINE
from recurra.backends.cpu.hardware import Isa
from recurra.backends.cpu.scan.buffers import (
    RECORDS,
    ROWS,
    STEPS,
    Access,
    Buffer,
    Panels,
    Space,
    strides_in_order,
)
from recurra.backends.cpu.scan.fusion import ROW_AXIS, STEP_AXIS, Nest, copying
from recurra.backends.cpu.scan.halves import Halves
from recurra.backends.cpu.scan.loops import (
    Address,
    Amount,
    Dynamic,
    Loops,
    nest_cycles,
    term_cycles,
)
from recurra.graph.axes.index_maps import IndexMap, dot
from recurra.graph.operations import Op


@dataclass
class LoopPlanner:
    """Plans the nests of one kernel, in the order in which they run."""

    isa: Isa
    itemsize: int
    row_lanes: int = 0  # if not 0, scratch holds so many rows side by side, innermost
    one_row: bool = False
    one_step: bool = False
    narrow: Mapping[str, Halves] = field(default_factory=dict)  # how some ports are packed
    packings: list[Loops] = field(default_factory=list)  # copies of invariants that nests asked for
    _packed: dict[object, Buffer] = field(default_factory=dict)

    @property
    def lanes(self) -> int:
        return self.isa.vector_bytes // self.itemsize

    def row_stride(self, buffer: Buffer) -> int:
        """Of scratch. Rows that are a large power of two apart would share a few cache sets."""
        size = buffer.owner.size
        return size + (size * self.itemsize % 256 == 0) * LINE // self.itemsize

    def step_stride(self, buffer: Buffer) -> Amount:
        if not buffer.has_steps:
            return 0
        if buffer.space is Space.PORT:
            return Dynamic(f"step:{buffer.port}")
        if self.row_lanes or self.one_row:
            return buffer.owner.size * self.row_lanes or self.row_stride(buffer)
        return Dynamic(ROWS, self.row_stride(buffer))

    def plan(self, nest: Nest, section_axes: Sequence[int], live_rows: bool = False) -> Loops:
        """`live_rows` leaves out the lanes of rows that are not running."""
        extents: dict[int, Amount] = {}
        if STEP_AXIS in section_axes and not self.one_step:
            extents[STEP_AXIS] = Dynamic(STEPS)
        if ROW_AXIS in section_axes and not self.one_row:
            extents[ROW_AXIS] = (
                self.row_lanes if self.row_lanes and not live_rows else Dynamic(ROWS)
            )
        loops = self._best(nest, extents | dict(enumerate(nest.shape)), {})
        ports = [a.buffer for a in loops.addresses if a.buffer.space is Space.PORT]
        if self.row_lanes and live_rows and all(p.has_rows and not p.shape for p in ports):
            fixed = {ROWS: self.row_lanes} | {f"row:{port.port}": 1 for port in ports}
            special = self._best(nest, extents | {ROW_AXIS: self.row_lanes}, fixed)
            return replace(loops, special=(fixed, special), cycles=special.cycles)
        return loops

    def _best(self, nest: Nest, extents: dict[int, Amount], fixed: Mapping[str, int]) -> Loops:
        options: list[int | None] = [a for a in reversed(extents) if isinstance(extents[a], int)]
        if ROW_AXIS in options:
            options = [ROW_AXIS]
        if not options or (self.row_lanes and extents.get(ROW_AXIS) == Dynamic(ROWS)):
            options.append(None)
        plans = [_Attempt(self, nest, extents, fixed, vector) for vector in options]
        return min(plans, key=lambda attempt: attempt.loops.cycles).commit()

    def packed(
        self, access: Access, shape: Sequence[int], order: Sequence[int], panel: int
    ) -> Access:
        """A copy of what a nest of `shape` reads from an invariant, with its axes in `order`."""
        own = tuple(shape[axis] for axis in order)
        source = Access(access.buffer, access.map.keeping(order))
        panel *= panel < own[-1]
        if (key := (source, own, panel)) not in self._packed:
            has_rows = access.buffer.has_rows
            copy = Buffer(Space.SCRATCH if has_rows else Space.PACKED, own, has_rows)
            copy.halves = self.narrow.get(access.buffer.port)
            copy.strides = strides_in_order((*own[:-1], panel or own[-1]), range(len(own)))
            if panel:
                copy.panels = Panels(len(own) - 1, panel, math.prod(own[:-1]) * panel)
            extents: dict[int, Amount] = dict(enumerate(own))
            if has_rows and not self.one_row:
                extents[ROW_AXIS] = Dynamic(ROWS)
            nest = copying(own, source, copy.whole)
            self.packings.append(_Attempt(self, nest, extents, {}, len(own) - 1, False).commit())
            self._packed[key] = copy
        return Access(self._packed[key], IndexMap.selecting(order, len(shape)))


class _Attempt:
    """A nest's plan for one choice of the vector axis. Nothing changes until it is committed."""

    def __init__(
        self,
        planner: LoopPlanner,
        nest: Nest,
        extents: dict[int, Amount],
        fixed: Mapping[str, int],
        vector: int | None,
        may_pack: bool = True,
    ) -> None:
        self.planner, self.nest, self.fixed = planner, nest, fixed
        self.vector = len(nest.shape) if vector is None else vector  # a further axis, of length 1
        self.extents = extents | ({self.vector: 1} if vector is None else {})
        self.each_reduced = [s.reduced & {*extents} for s in nest.statements]
        self.reduced = max(self.each_reduced, key=len)
        self.layouts: dict[Buffer, tuple[int, ...]] = {}
        self.loads = [term.attr for term in nest.terms if term.op is Op.SAVED]
        self.unrolled = self._unrolled_axis()
        self.order = self._order()
        for statement in nest.statements:
            self._lay_out(statement.to)
        self.to_pack = [a for a in self.loads if may_pack and self._wants_packing(a)]
        self.loops = self._loops()

    def commit(self) -> Loops:
        for buffer, strides in self.layouts.items():
            buffer.strides = strides
        if not self.to_pack:
            return self.loops
        strips = self.vector not in self.reduced and bool(self.reduced)
        panel = self.loops.tiles[0][1] * self.loops.lanes * strips
        new = {}
        for access in self.to_pack:
            order = [a for a in self.order if a in access.map.moving and a != self.vector]
            new[access] = self.planner.packed(access, self.nest.shape, [*order, self.vector], panel)
        terms = [
            t._replace(attr=new.get(t.attr, t.attr)) if t.op is Op.SAVED else t
            for t in self.nest.terms
        ]
        self.nest, self.to_pack = replace(self.nest, terms=terms), []
        return self._loops()

    def _moves(self, access: Access) -> set[int]:
        has = {STEP_AXIS: access.buffer.has_steps, ROW_AXIS: access.buffer.has_rows}
        return {*access.map.moving, *(a for a in has if has[a])} & {*self.extents}

    def _unrolled_axis(self) -> int | None:
        """In a product, an axis along which the factor that has the vector axis stays the same."""
        if not self.nest.is_product or self.vector in self.reduced or len(self.loads) != 2:
            return None
        scalars, vectors = sorted(map(self._moves, self.loads), key=lambda m: self.vector in m)
        options = scalars - vectors - self.reduced if self.vector not in scalars else set()
        return max(options, key=lambda a: (_typical(self.extents[a]), a), default=None)

    def _sums_over(self, axis: int) -> int:
        return sum(axis in reduced for reduced in self.each_reduced)

    def _order(self) -> list[int]:
        """The loops, outermost first. They follow the memory of the largest value that is read."""
        laid = [a for a in self.loads if a.buffer.owner.strides is not None]
        main = max(laid, key=lambda a: (len(a.map.moving), not a.buffer.is_invariant), default=None)
        strides = main and main.buffer.owner.strides

        def depth(axis: int) -> tuple[int, ...]:
            role = 2 if axis == self.unrolled else int(axis == self.vector)
            stride = 0
            if main and strides and 0 <= axis < len(self.nest.shape):
                stride = abs(dot(main.map.steps[axis], strides))
            return self._sums_over(axis), role, min(axis, 0), -(stride or 1 << 62), axis

        order = sorted(self.extents, key=depth)
        if any(statement.to.buffer.panels for statement in self.nest.statements):
            order.sort(key=lambda axis: (axis >= 0, axis != self.vector))  # strip by strip
        return order

    def _lay_out(self, access: Access) -> None:
        """Gives a new buffer the order of the loops, with the vector axis innermost."""
        buffer = access.buffer.owner
        if buffer.strides is not None or buffer in self.layouts:
            return
        loops = sorted(self.order, key=lambda axis: axis == self.vector)
        depth = {
            target: n
            for n, axis in enumerate(loops)
            if 0 <= axis < len(self.nest.shape)
            for target, step in enumerate(access.map.steps[axis])
            if step
        }
        order = sorted(range(len(buffer.shape)), key=lambda target: depth.get(target, -1))
        self.layouts[buffer] = strides_in_order(buffer.shape, order)

    def _wants_packing(self, access: Access) -> bool:
        if not access.buffer.is_invariant or self.vector not in access.map.moving:
            return False
        if self.planner.row_lanes:
            return False
        if self.reduced and access.buffer.port in self.planner.narrow:
            return True
        streams = self.vector not in self.reduced and self.reduced & {*access.map.moving}
        return (
            bool(streams and not access.buffer.has_rows)
            or self._strides(access)[1][self.vector] != 1
        )

    def _strides(self, access: Access) -> tuple[tuple[int, ...], dict[int, Amount]]:
        """Along the buffer's axes, and along the nest's."""
        planner, buffer = self.planner, access.buffer
        own = self.layouts.get(buffer.owner, buffer.owner.strides)
        assert own is not None
        row: Amount = 0
        if buffer.has_rows and buffer.space is Space.PORT:
            row = self.fixed.get(f"row:{buffer.port}") or Dynamic(f"row:{buffer.port}")
        elif buffer.has_rows:
            row = 1 if planner.row_lanes else planner.row_stride(buffer)
            own = tuple(stride * (planner.row_lanes or 1) for stride in own)
        strides: dict[int, Amount] = {STEP_AXIS: planner.step_stride(buffer), ROW_AXIS: row}
        strides |= {axis: dot(step, own) for axis, step in enumerate(access.map.steps)}
        return own, {a: strides.get(a, 0) for a in self.extents}

    def _loops(self) -> Loops:
        accesses = dict.fromkeys([*self.nest.reads, *(s.to for s in self.nest.statements)])
        places = {access: self._strides(access) for access in accesses}
        for access in self.to_pack:  # only its vector axis is settled
            strides = places[access][1]
            strides |= dict.fromkeys(access.map.moving, Dynamic("unknown")) | {self.vector: 1}
        extents, order = self._merged([strides for _, strides in places.values()])
        addresses = {
            a: Address(
                a.buffer, dot(a.map.origin, own), tuple(map(strides.__getitem__, order)), own
            )
            for a, (own, strides) in places.items()
        }
        length = extents[self.vector]
        assert isinstance(length, int)
        lanes = min(self.planner.lanes, 1 << (length - 1).bit_length())
        loops = Loops(
            self.nest,
            tuple(extents[axis] for axis in order),
            addresses,
            tuple(frozenset(map(order.index, axes & {*order})) for axes in self.each_reduced),
            order.index(self.vector),
            lanes,
            None if self.unrolled is None else order.index(self.unrolled),
            self._tiles(-(-length // lanes), lanes, extents),
            0,
        )
        return replace(loops, cycles=nest_cycles(loops))

    def _merged(self, strides: list[dict[int, Amount]]) -> tuple[dict[int, Amount], list[int]]:
        """Makes one loop of two wherever every access runs through both at one pace."""
        extents, order = dict(self.extents), list(self.order)
        buffers = [a.buffer for a in (*self.nest.reads, *(s.to for s in self.nest.statements))]
        in_strips = any(buffer.panels for buffer in buffers) or (self.to_pack and self.reduced)
        for inner in reversed(self.order):
            for outer in reversed(order[: order.index(inner)]) if inner in order else ():
                length, other = extents[inner], extents[outer]
                if outer in (self.vector, self.unrolled) or (inner == self.vector and in_strips):
                    continue
                if self._sums_over(inner) != self._sums_over(outer):
                    continue
                if isinstance(length, int) and isinstance(other, int):
                    both: Amount = length * other
                elif (other, length) == (Dynamic(STEPS), Dynamic(ROWS)):
                    both = Dynamic(RECORDS)
                else:
                    continue
                if all(each[outer] == _times(each[inner], length) for each in strides):
                    extents[inner] = both
                    order.remove(outer)
        return extents, order

    def _tiles(
        self, vectors: int, lanes: int, extents: dict[int, Amount]
    ) -> tuple[tuple[int, int], ...]:
        """The register tiles: enough sums or functions side by side to hide their latency."""
        isa, nest = self.planner.isa, self.nest
        for statement in nest.statements:
            if panels := statement.to.buffer.panels:
                return ((1, panels.width // lanes),)
        if self.unrolled is not None:
            panel = min(isa.panel_widths[0], vectors)
            tallest = min(isa.accumulators // panel, 8)
            heights = [tallest, 2, 1]
            if isinstance(count := extents[self.unrolled], int):
                heights = [-(-count // -(-count // tallest))]
                heights += [count % heights[0]] * bool(count % heights[0])
            wide = (min(isa.accumulators // height, 8) // panel * panel for height in heights[1:])
            return tuple(zip(heights, [panel, *wide], strict=True))
        work = sum(map(term_cycles, nest.terms))
        if work > 1.5:
            return ((1, 1 if work > 120 else 2 if work > 8 else 4),)
        only_sums = self.vector not in self.reduced and all(self.each_reduced)
        return ((1, max(8 // len(nest.statements), 4) if only_sums else 4),)


def _times(stride: Amount, length: Amount) -> Amount | None:
    if isinstance(stride, Dynamic):
        return Dynamic(stride.name, stride.factor * length) if isinstance(length, int) else None
    return stride * length if isinstance(length, int) else stride and Dynamic(length.name, stride)


def _typical(extent: Amount) -> int:
    return extent if isinstance(extent, int) else 12
