"""Writes a planned kernel: the loops over tiles, groups of rows, chunks and steps."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

from recurra.backends.cpu import abi
from recurra.backends.cpu.kernel.frame import WHOLE
from recurra.backends.cpu.scan.buffers import RECORDS, ROWS, STEPS, Buffer, Space
from recurra.backends.cpu.scan.loops import Loops
from recurra.backends.cpu.scan.memory import KernelPlan
from recurra.backends.cpu.scan.nest_code import Number, call_nest
from recurra.backends.cpu.scan.sections import TimeLoop
from recurra.graph.axes.index_maps import row_major
from recurra.jit.flow import Module, loop, when
from recurra.jit.ir import F32, F64, I64, PTR, IrValue, Pointer, at_least, at_most, const
from recurra.jit.record import Integer, Record

ENTRIES = ("time_loop", "pack")
FIRST_PORT = len(abi.Fixed) + 2  # the slots of a Job and of its chunks come first
_CHUNKS_BETWEEN_FLUSHES = 16  # of the sums in scratch, which would lose precision
_STEPS_AHEAD, _MOST_LINES_AHEAD = 4, 16  # of prefetching


class Job(Record):
    """A call. It is followed by the elements between the slices' copies of each port, or 0."""

    groups = Integer()
    group_rows = Integer()
    first_chunk = Integer()  # the chunks to run now
    end_chunk = Integer()


class Chunk(Record):
    start = Integer()
    steps = Integer()
    rows = Integer()  # that are running. They come first


class TileCode:
    """Writes the work on one tile. `port` gives a port's address, step stride and row stride.

    Those are read at once, for the `used` ports, or else for all.
    """

    def __init__(
        self,
        module: Module,
        plan: KernelPlan,
        tile: Number,
        packed: IrValue,
        scratch: IrValue,
        port: Callable[[str], tuple[IrValue, Number, Number]],
        used: Iterable[str] | None = None,
    ) -> None:
        self.module, self.plan, self.planner = module, plan, plan.sections.planner
        self.element = F64 if self.planner.itemsize == 8 else F32
        self._bases = {
            Space.PACKED: Pointer(packed, self.element) + tile * plan.packed_size,
            Space.SCRATCH: Pointer(scratch, self.element),
        }
        self._numbers: dict[str, Number] = {}
        self._ports: dict[str, Pointer] = {}
        places = zip(plan.tile_counts, row_major(plan.tile_counts), strict=True)
        indices = [tile // apart % count for count, apart in places]
        for name in plan.ports if used is None else used:
            buffer = plan.ports[name]
            address, self._numbers[f"step:{name}"], self._numbers[f"row:{name}"] = port(name)
            offset = sum(k * apart for k, apart in zip(indices, buffer.tile_strides, strict=False))
            self._ports[name] = Pointer(address, self.element) + offset

    def select_rows(self, first: Number, count: Number) -> None:
        self._first_row, self._numbers[ROWS] = first, count

    def run(self, nests: Iterable[Loops], step: Number = 0, in_chunk: Number = 0) -> None:
        """`step` is the step of the ports, and `in_chunk` that of the scratch."""

        def start_of(buffer: Buffer) -> Pointer:
            stride = self.planner.step_stride(buffer)
            apart = (
                stride if isinstance(stride, int) else self._numbers[stride.name] * stride.factor
            )
            if buffer.space is not Space.PORT:
                start = self._bases[buffer.space] + self.plan.starts[buffer.owner]
                return start + (in_chunk + buffer.shift) * apart if buffer.has_steps else start
            start = self._ports[buffer.port] + buffer.start
            if buffer.has_rows:
                start += self._first_row * self._numbers[f"row:{buffer.port}"]
            return start + step * apart if buffer.has_steps else start

        def number(name: str) -> IrValue:
            value = self._numbers[name]
            return const(I64, value) if isinstance(value, int) else value

        for loops in nests:
            call_nest(self.module, loops, self.element, start_of, number)

    def run_chunk(self, number: Number, start: Number, steps: Number) -> None:
        self._numbers |= {STEPS: steps, RECORDS: steps * self._numbers[ROWS]}
        self.run(self.plan.sections.checkpoint, number)
        for time_loop in self.plan.sections.time_loops:
            self.run(time_loop.before, start)
            with loop(0, steps) as k:
                in_chunk = steps - 1 - k if time_loop.descending else k
                self._prefetch(time_loop, start + in_chunk)
                self.run(time_loop.each_step, start + in_chunk, in_chunk)
            self.run(time_loop.after, start)

    def _prefetch(self, time_loop: TimeLoop, step: Number) -> None:
        """A tile's steps lie too far apart in a port for the processor to foresee the next."""
        if not self.plan.tile_counts or self.planner.one_step:
            return
        accessed = (a.buffer for loops in time_loop.each_step for a in loops.addresses)
        ahead = step + (-_STEPS_AHEAD if time_loop.descending else _STEPS_AHEAD)
        for buffer in dict.fromkeys(accessed):
            if buffer.space is Space.PORT and buffer.has_steps and buffer.strides is not None:
                span = 1 + sum(
                    (n - 1) * s for n, s in zip(buffer.shape, buffer.strides, strict=True)
                )
                start = self._ports[buffer.port] + buffer.start
                start += self._first_row * self._numbers[f"row:{buffer.port}"]
                start += ahead * self._numbers[f"step:{buffer.port}"]
                line = abi.LINE // self.planner.itemsize
                for offset in range(0, min(span, _MOST_LINES_AHEAD * line), line):
                    (start + offset).prefetch(2)


def generate(plan: KernelPlan, prepares_only: bool = False) -> Module:
    """The two functions of a pass, as the runtime's driver calls them. A slice is its one row."""
    module, tiles = Module(), math.prod(plan.tile_counts)
    itemsize, names = plan.sections.planner.itemsize, list(plan.ports)
    descending = plan.sections.time_loops[-1].descending

    def tile_code(
        call: abi.Call,
        tile: Number,
        packed: IrValue,
        scratch: IrValue,
        slice_: Number,
        used: Iterable[str] | None = None,
    ) -> TileCode:
        copies = Pointer(call.slot(FIRST_PORT - 2).data, I64) + len(Job.fields)

        def port(name: str) -> tuple[IrValue, Number, Number]:
            k, shift = names.index(name), itemsize.bit_length() - 1
            slot = call.slot(FIRST_PORT + k)
            return (
                slot.data + copies[k] * slice_ * itemsize,
                slot.step_stride.signed_shift(shift),
                slot.row_stride.signed_shift(shift),
            )

        return TileCode(module, plan, tile, packed, scratch, port, used)

    def pack(address: IrValue, _: IrValue, packed: IrValue, start: IrValue, stop: IrValue) -> None:
        with loop(start * tiles // WHOLE, stop * tiles // WHOLE) as tile:
            for loops in plan.sections.prepare:  # LLVM is slow to keep hundreds of ports at hand
                used = [a.buffer.port for a in loops.addresses if a.buffer.space is Space.PORT]
                tile_code(abi.Call(address), tile, packed, packed, 0, used).run([loops])

    def time_loop(address: IrValue, _: IrValue, rows: IrValue, __: IrValue) -> None:
        call, group = abi.Call(address), abi.RowGroup(rows)
        job, chunks = Job(call.slot(FIRST_PORT - 2).data), call.slot(FIRST_PORT - 1).data
        items, slice_ = job.groups * tiles, group.accumulator
        count = job.end_chunk - job.first_chunk
        with loop(slice_ * items // call.slices, (slice_ + 1) * items // call.slices) as item:
            code = tile_code(call, item % tiles, group.packed, group.scratch, slice_)
            first_row = item // tiles * job.group_rows

            def number(k: IrValue) -> IrValue:
                return job.end_chunk - 1 - k if descending else job.first_chunk + k

            def live(k: IrValue) -> IrValue:
                chunk = Chunk.at(chunks, number(at_least(at_most(k, count - 1), 0)))
                return at_most(at_least(chunk.rows - first_row, 0), job.group_rows)

            with loop(0, count) as k, when((running := live(k)) > 0):
                chunk, phase = Chunk.at(chunks, number(k)), k % _CHUNKS_BETWEEN_FLUSHES
                code.select_rows(first_row, running)
                with when(phase.equals(0) | running.differs(live(k - 1))):
                    code.run(plan.sections.enter)
                code.run_chunk(number(k), chunk.start, chunk.steps)
                ends = phase.equals(_CHUNKS_BETWEEN_FLUSHES - 1) | k.equals(count - 1)
                with when(ends | running.differs(live(k + 1))):
                    code.run(plan.sections.leave)

    module.define([PTR, PTR, PTR, I64, I64], pack, export="pack")
    module.define([PTR] * 4, (lambda *_: None) if prepares_only else time_loop, export="time_loop")
    return module
