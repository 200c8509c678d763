"""A kernel: the code that packs one pass's weights, and the time loop of one group of rows."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from contextlib import nullcontext
from typing import NamedTuple

from recurra.backends.cpu import abi
from recurra.backends.cpu.kernel import transfer
from recurra.backends.cpu.kernel.frame import WHOLE, Frame
from recurra.backends.cpu.kernel.layout import KernelLayout
from recurra.backends.cpu.kernel.packing import emit_pack
from recurra.backends.cpu.kernel.phases import Operation, Operations, phases
from recurra.backends.cpu.kernel.work_sharing import claimed
from recurra.jit.flow import Module, Variable, loop, when, while_
from recurra.jit.ir import I64, PTR, IrValue, Pointer, at_least, at_most, const, select, stack

ENTRIES = ("time_loop", "pack")


def generate(layout: KernelLayout) -> Module:
    module = Module()

    def pack(call: IrValue, one: IrValue, packed: IrValue, start: IrValue, stop: IrValue) -> None:
        bases = {"packed": Pointer(packed, layout.element)}
        emit_pack(
            Frame(layout, bases, const(I64, 1), (start, stop)), abi.Call(call), abi.PassRecord(one)
        )

    def time_loop(call: IrValue, one: IrValue, group: IrValue, team: IrValue) -> None:
        context = transfer.LoopArguments(abi.Call(call), abi.PassRecord(one), abi.RowGroup(group))
        TimeLoop(module, layout, context, abi.Team(team)).emit()

    module.define([PTR, PTR, PTR, I64, I64], pack, export="pack")
    module.define([PTR] * 4, time_loop, export="time_loop")
    return module


class _Task(NamedTuple):
    frame: Frame
    emitters: list[Callable[[Frame], None]]
    condition: IrValue | None = None


class TimeLoop:
    """Emits the time loop of one group of rows.

    Every thread of a team runs all of this code, and does the shares that it claims.
    So the control flow may depend only on what no thread writes: the call's sizes, its lengths
    and its resets. `steps`, if given, promises one row that ascends through exactly that many.
    """

    def __init__(
        self,
        module: Module,
        layout: KernelLayout,
        context: transfer.LoopArguments,
        team: abi.Team,
        steps: int = 0,
    ) -> None:
        self.steps = steps
        self.layout, self.context, self.team = layout, context, team
        self.operations = Operations(module, layout, context)
        self.descending = context.one.descending.differs(0)
        call, element = context.call, layout.element
        scratch = Pointer(context.group.scratch, element)
        bases = {space: scratch + start for space, start in layout.scratch()[0].items()}
        if "operands" in bases:  # a team shares its first thread's scratch, but for this
            bases["operands"] = bases["operands"].bytes_on(team.index * call.scratch_stride)
        bases["packed"] = Pointer(context.group.packed, element)
        tape = Pointer(call.slot(abi.Fixed.TAPE).data, element) + abi.TAPE_HEADER
        bases["tape"] = tape + context.one.tape_start * call.total
        self.frame = Frame(layout, bases, context.group.count, None)

    def emit(self) -> None:
        context, step = self.context, self.layout.step

        def begin(frame: Frame) -> None:
            for leaf, initial, _ in step.carries:
                transfer.load_state(leaf, initial, frame, context)

        def end(frame: Frame) -> None:
            for carry in step.carries:
                transfer.store_state(carry.leaf, frame, context)
            for output in step.outputs:
                transfer.pad(output, frame, context)

        self._shared(_Task(self.frame, [begin]))
        start, stop = context.group.start, at_most(context.group.lengths[0], context.group.stop)
        low, high = Variable(start), Variable(stop)  # the steps that are left
        tape = Variable(self._tape_position(select(self.descending, stop, start)))
        counts = stack(I64, 2 * abi.GROUP_ROWS) + abi.GROUP_ROWS
        with while_(lambda: low.value < high.value):
            chunk, records = self._next_chunk(low, high, counts)
            position = select(self.descending, tape.value - records, tape.value)
            tape.set(select(self.descending, position, position + records))
            self._chunk(chunk, self._moved(self.frame, records, tape=position))
        self._shared(_Task(self.frame, [end]))

    def _tape_position(self, step: IrValue) -> IrValue:
        group, position = self.context.group, Variable(self.context.group.tape_position)
        if self.layout.step.tape:
            with loop(0, group.count) as k:
                taken = at_most(group.lengths[k], step) - self.context.call.span_start
                position.add(at_least(taken, 0))
        return position.value

    def _next_chunk(
        self, low: Variable, high: Variable, counts: Pointer
    ) -> tuple[transfer.Chunk, IrValue]:
        """Takes as many steps as fit. `counts` has room on both sides."""
        if self.steps:
            low.set(stop := const(I64, self.steps))
            return transfer.Chunk(const(I64, 0), stop, None), stop
        first = select(self.descending, high.value - 1, low.value)
        sign = select(self.descending, -1, 1)
        taken, records, count = Variable(0), Variable(0), Variable(self.context.live(first))

        def fits() -> IrValue:
            room = records.value + count.value <= self.layout.variant.records
            return room & (taken.value < high.value - low.value)

        with while_(fits):
            counts[taken.value * sign] = count.value
            records.add(count.value)
            taken.add(1)
            count.set(self.context.live(first + taken.value * sign))
        start = select(self.descending, high.value - taken.value, first)
        low.add(select(self.descending, 0, taken.value))
        high.add(select(self.descending, -taken.value, 0))
        return transfer.Chunk(start, start + taken.value, counts + (start - first)), records.value

    def _chunk(self, chunk: transfer.Chunk, frame: Frame) -> None:
        """Where it is safe, the phases next to the loop join its first and its last step.

        That saves two barriers, which counts when a stream takes one step at a time.
        """
        operations, current = self.operations, Variable(0)
        before, after = phases(operations.before(chunk)), phases(operations.after(chunk))
        inner = phases(operations.loop(current))
        lead: list[Operation] = []
        trail: list[Operation] = []
        if inner and len(before) > 1 and len(phases(before[-1] + inner[0])) == 1:
            lead = before.pop()
        if inner and after and len(phases(lead + inner[-1] + after[0])) == 1:
            trail = after.pop(0)

        for phase in before:
            self._shared(_Task(frame, [operation.emit for operation in phase]))
        if inner:
            done, steps = Variable(0), chunk.stop - chunk.start  # `done` counts records
            with loop(0, steps) as k:
                current.set(step := select(self.descending, chunk.stop - 1 - k, chunk.start + k))
                count = chunk.count(step)
                record = select(self.descending, frame.rows - done.value - count, done.value)
                own = self._at_step(step, self._moved(frame, count, chunk=record, tape=record))
                tasks = [[_Task(own, [operation.emit for operation in phase])] for phase in inner]
                tasks[0].insert(0, _Task(frame, [o.emit for o in lead], k.equals(0)))
                tasks[-1].append(_Task(frame, [o.emit for o in trail], k.equals(steps - 1)))
                self._cross_boundary(step, own, ~self.descending)
                if self.layout.isa.zeroes_tiny_states:
                    self._shared(_Task(own, [transfer.zero_tiny_states]))
                for together in tasks:
                    self._shared(*together)
                self._cross_boundary(step, own, self.descending)
                done.add(count)
        for phase in after:
            self._shared(_Task(frame, [operation.emit for operation in phase]))

    def _at_step(self, step: IrValue, frame: Frame) -> Frame:
        swapped = ((step + self.context.one.descending) & 1).differs(0)
        even, odd = frame.bases["old"], frame.bases["new"]
        states = {"old": select(swapped, odd, even), "new": select(swapped, even, odd)}
        bases = {space: Pointer(base, self.layout.element) for space, base in states.items()}
        return dataclasses.replace(frame, bases=frame.bases | bases)

    def _cross_boundary(self, step: IrValue, frame: Frame, now: IrValue) -> None:
        """Resets the rows that have a boundary between this step and the one before it."""
        view = transfer.ArrayView(self.context.call, abi.Fixed.RESET)
        with when(view.present & now & (step.differs(0) | self.context.one.reverse.equals(0))):
            flags, rows = view.at_step(step), self.context.group.rows

            def reset(frame: Frame) -> None:
                with loop(0, frame.rows) as k, when(flags[rows[k] * view.row_stride].differs(0)):
                    for leaf, initial, _ in self.layout.step.carries:
                        transfer.fill_state(leaf, initial, frame, k)

            self._shared(_Task(frame, [reset]))

    def _moved(self, frame: Frame, rows: IrValue, **records: IrValue) -> Frame:
        strides = self.layout.strides
        bases = {space: frame.bases[space] + n * strides[space] for space, n in records.items()}
        return dataclasses.replace(frame, bases=frame.bases | bases, rows=rows)

    def _shared(self, *tasks: _Task) -> None:
        """One phase: all of its shares are done when it ends."""
        size = self.team.size
        with claimed(self.team, size) if self.layout.splittable else nullcontext() as item:
            share = None if item is None else (item * WHOLE // size, (item + 1) * WHOLE // size)
            for frame, emitters, condition in tasks:
                with nullcontext() if condition is None else when(condition):
                    for emit in emitters:
                        emit(dataclasses.replace(frame, share=share))
