"""Sizes a kernel's groups of rows and chunks of steps, and gives each buffer its memory."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from recurra.backends.cpu.abi import LINE
from recurra.backends.cpu.hardware import Hardware
from recurra.backends.cpu.scan.buffers import Buffer, Space
from recurra.backends.cpu.scan.loops import Loops
from recurra.backends.cpu.scan.sections import Sections

_L1_SHARE = 16 << 10  # bytes
_PRODUCT_ROWS = 6, 48  # the least and the most in a group, if they share a matrix
_PRODUCT_RECORDS, _MOST_RECORDS = 96, 256  # in a chunk
# A chunk has at least so many steps if states are large, since each has a checkpoint of them.
_LARGE_STATE, _LARGE_STATE_STEPS = 2 << 10, 16


@dataclass(frozen=True)
class KernelPlan:
    sections: Sections
    tile_counts: tuple[int, ...]
    ports: Mapping[str, Buffer]  # in the order of a call's slots; a buffer of each
    starts: Mapping[Buffer, int]  # elements, into the scratch or into a tile's packed memory
    scratch_size: int  # elements
    packed_size: int  # for each tile
    rows: int  # the most in a group
    records: int  # the most in a chunk
    step_cycles: float  # roughly, for one step of one row of one tile
    entry_cycles: float

    def steps(self, rows: int) -> int:
        """The most in a chunk, in a call of so many rows."""
        return self.records // (self.sections.planner.row_lanes or max(min(rows, self.rows), 1))


def allocated(sections: Sections, tile_counts: tuple[int, ...], hardware: Hardware) -> KernelPlan:
    sections.finish()
    planner = sections.planner
    buffers = _buffers([*sections.prepare, *sections.running])
    own = [buffer for buffer in buffers if buffer.space is Space.SCRATCH and buffer.has_rows]
    row_bytes, record_bytes = (
        planner.itemsize * sum(b.size for b in own if b.has_steps == timed) or 1
        for timed in (False, True)
    )
    each_step = [nest for time_loop in sections.time_loops for nest in time_loop.each_step]
    hoisted = [nest for t in sections.time_loops for nest in (*t.before, *t.after)]
    room = hardware.l2_bytes // 2
    rows = min(max(_L1_SHARE // row_bytes, 1), 16)
    if any(
        loops.nest.is_product and not all(a.buffer.has_rows for a in loops.nest.reads)
        for loops in each_step
    ):
        rows = min(max(room // row_bytes, _PRODUCT_ROWS[0]), _PRODUCT_ROWS[1])
    rows = 1 if planner.one_row else planner.row_lanes or rows
    records = min(room // record_bytes, _MOST_RECORDS)
    if any(loops.nest.is_product for loops in hoisted):
        records = max(min(records, 2 * _PRODUCT_RECORDS), _PRODUCT_RECORDS)
    saved = sum(s.to.buffer.size for loops in sections.checkpoint for s in loops.nest.statements)
    many = saved * math.prod(tile_counts) > _LARGE_STATE or planner.row_lanes
    records = rows if planner.one_step else max(records, rows * (_LARGE_STATE_STEPS if many else 2))

    starts, ends, line = {}, dict.fromkeys(Space, 0), LINE // planner.itemsize
    sizes = {}
    for buffer in buffers:
        size = -(-buffer.size // 2) if buffer.halves else buffer.size
        if buffer.has_rows:  # a chunk's states have one step more than it
            size = planner.row_stride(buffer) * (rows + records * buffer.has_steps)
        sizes[buffer] = -(-size // line) * line
    if planner.one_row and planner.one_step:  # a whole model has hundreds of values in one step
        lasting = {*_buffers([*sections.prepare, *sections.enter, *sections.leave, *hoisted])}
        passing = {b: sizes[b] for b in own if b not in lasting and not b.has_steps}
        starts = _overlaid(each_step, passing)
        ends[Space.SCRATCH] = max((at + sizes[b] for b, at in starts.items()), default=0)
    for buffer in (buffer for buffer in buffers if buffer not in starts):
        starts[buffer] = ends[buffer.space]
        ends[buffer.space] += sizes[buffer]
    per_row = planner.row_lanes or 1
    return KernelPlan(
        sections,
        tile_counts,
        {buffer.port: buffer for buffer in buffers if buffer.space is Space.PORT},
        starts,
        ends[Space.SCRATCH],
        ends[Space.PACKED],
        rows,
        records,
        sum(_cycles(loops, per_row) for loops in (*each_step, *hoisted)),
        sum(_cycles(loops, per_row) for loops in (*sections.enter, *sections.leave)),
    )


def _overlaid(nests: list[Loops], sizes: Mapping[Buffer, int]) -> dict[Buffer, int]:
    """Starts for some buffers: each takes the first room that no buffer in use has."""
    used = [[buffer for buffer in _buffers([loops]) if buffer in sizes] for loops in nests]
    last = {buffer: k for k, buffers in enumerate(used) for buffer in buffers}
    starts: dict[Buffer, int] = {}
    live: list[Buffer] = []
    for k, buffers in enumerate(used):
        for buffer in (buffer for buffer in buffers if buffer not in starts):
            start = 0
            for other in sorted(live, key=starts.__getitem__):
                if start + sizes[buffer] > starts[other]:
                    start = max(start, starts[other] + sizes[other])
            starts[buffer] = start
            live.append(buffer)
        live = [buffer for buffer in live if last[buffer] > k]
    return starts


def _cycles(loops: Loops, row_lanes: int) -> float:
    by_row = loops.special is None and any(
        not isinstance(n, int) and n.name != "steps" for n in loops.extents
    )
    return loops.cycles if by_row else loops.cycles / row_lanes


def _buffers(nests: Iterable[Loops]) -> list[Buffer]:
    return list(dict.fromkeys(a.buffer.owner for loops in nests for a in loops.addresses))
