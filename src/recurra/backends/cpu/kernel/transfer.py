"""Emits the gathers and scatters between the caller's strided arrays and the kernel's records."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from recurra.backends.cpu import abi
from recurra.backends.cpu.kernel.frame import Frame, Index, vector_loop
from recurra.backends.cpu.kernel.layout import Place
from recurra.graph import noise
from recurra.graph.nodes import Columns, OpNode
from recurra.graph.operations import Op
from recurra.graph.step import Output
from recurra.jit.flow import Variable, either, loop, when
from recurra.jit.ir import (
    F64,
    I32,
    I64,
    IrValue,
    Pointer,
    at_least,
    at_most,
    coerce,
    const,
    lane_numbers,
    select,
)
from recurra.jit.mode import without_tiny
from recurra.stack.schedule import final_port, initial_port


@dataclass(frozen=True)
class LoopArguments:
    """The arguments of a kernel's time loop."""

    call: abi.Call
    one: abi.PassRecord
    group: abi.RowGroup

    def live(self, step: IrValue) -> IrValue:
        """How many of the group's rows have this step."""
        count, lengths = Variable(self.group.count), self.group.lengths
        with when(lengths[count.value - 1] <= step):
            count.set(0)
            with loop(0, self.group.count) as position:
                count.add((lengths[position] > step).convert("zext", I64))
        return count.value


@dataclass(frozen=True)
class Chunk:
    """A range of steps. Its records are in time order, whichever way the pass runs."""

    start: IrValue
    stop: IrValue
    counts: Pointer | None  # the live rows of each step, from `start` on; None: one row

    def count(self, step: IrValue) -> IrValue:
        return const(I64, 1) if self.counts is None else self.counts[step - self.start]


class ArrayView:
    """Some columns of one of the call's arrays."""

    def __init__(self, call: abi.Call, slot: Index, column: Index = 0) -> None:
        array = call.slot(slot)
        self.present = array.data.differs(0)
        self.step_stride, self.row_stride = array.step_stride, array.row_stride
        self.column_stride = array.column_stride
        self.data = array.data + column * self.column_stride
        self.offsets = Pointer(call.slot(abi.Fixed.OFFSETS).data, I64)

    def at_step(self, step: IrValue) -> Pointer:
        distance = Variable(step * self.step_stride)
        with when(self.offsets.differs(0)):
            distance.set(self.offsets[step] * self.row_stride)
        return self.data + distance.value


class ColumnCopier:
    """Copies this thread's columns of one value from or to a caller's array."""

    def __init__(self, frame: Frame, context: LoopArguments, where: Columns, width: int) -> None:
        self.frame, self.context, self.width = frame, context, width
        self.port = abi.PortRecord.at(context.one.ports, frame.layout.ports.index(where.name))
        self.view = ArrayView(context.call, self.port.slot, self.port.offset + where.offset)
        self.rows, self.own = context.group.rows, frame.own_vectors(width)
        self.kept = where.name in frame.layout.variant.kept

    def located(self, rows: Pointer, step: IrValue, position: IrValue) -> Iterator[Pointer | None]:
        """Emits a branch for each case: a step's address, or None where `output_len` drops it."""
        if not self.kept:
            yield rows
            return
        dropped = at_least(self.context.group.lengths[position] - self.port.keep, 0)
        for held in either(step >= dropped):
            yield self.view.at_step(step - dropped) if held else None

    def pieces(self, rows: Pointer, position: IrValue) -> Iterator[tuple[Pointer, Index, int]]:
        """Writes loops over a row: (the caller's address, column, lanes; 0 for one element)."""
        layout, stride = self.frame.layout, self.view.column_stride
        row = Pointer(rows + self.rows[position] * self.view.row_stride, layout.element).opaque()
        for adjacent in either(stride.equals(layout.itemsize)):
            if adjacent:
                for vector, valid in vector_loop(self.width, layout.lanes, *self.own):
                    yield row + vector * layout.lanes, vector * layout.lanes, valid
                continue
            start, stop = (coerce(I64, edge * layout.lanes) for edge in self.own)
            with loop(start, at_most(stop, self.width)) as column:
                yield row.bytes_on(column * stride), column, 0

    def read(self, rows: Pointer, position: IrValue, *targets: Pointer) -> None:
        targets = tuple(target.opaque() for target in targets)
        for address, column, valid in self.pieces(rows, position):
            value = address.load(valid)
            for target in targets:
                (target + column).store(value.padded(self.frame.layout.lanes) if valid else value)

    def write(self, rows: Pointer, position: IrValue, source: Pointer, add: bool = False) -> None:
        source = source.opaque()
        for address, column, valid in self.pieces(rows, position):
            value = (source + column).load(valid)
            address.store(value + address.load(valid) if add else value)


def _steps(chunk: Chunk) -> Iterator[tuple[IrValue, IrValue, IrValue]]:
    """Writes a loop over a chunk's steps: (step, first record, live rows)."""
    record = Variable(0)
    with loop(chunk.start, chunk.stop) as step:
        count = chunk.count(step)
        yield step, record.value, count
        record.add(count)


def gather(node: OpNode, frame: Frame, context: LoopArguments, chunk: Chunk) -> None:
    if node.op is Op.NOISE:
        _draw(node, frame, context, chunk)
        return
    copier, home = ColumnCopier(frame, context, node.attr, node.width), frame.layout.home[node]
    for step, record, count in _steps(chunk):
        rows = copier.view.at_step(step)
        with loop(0, count) as position:
            for source in copier.located(rows, step, position):
                if source is None:
                    _fill(frame, home, record + position, node.width, 0)
                else:
                    copier.read(source, position, frame.at(home, record + position))
            frame.clear_padding([home], [record + position], copier.own)


def _draw(node: OpNode, frame: Frame, context: LoopArguments, chunk: Chunk) -> None:
    layout, one = frame.layout, context.one

    def low(value: IrValue) -> Any:
        return value.convert("trunc", I32)

    seed = low(context.call.seed), low(context.call.seed >> 32)
    for step, record, count in _steps(chunk):
        with loop(0, count) as position:
            row = low(context.group.rows[position])
            key = noise.row_key(node.attr, seed, low(one.layer), low(one.index), row, low(step))
            with loop(*frame.own_vectors(node.width)) as vector:
                first = low(vector * layout.lanes + node.attr.offset).splat(layout.lanes)
                units = first + lane_numbers(layout.lanes)
                bits = noise.random_integer(key.splat(layout.lanes), units)
                uniform = bits.convert("sitofp", layout.element) * 2.0**-noise.RANDOM_BITS
                frame.at(layout.home[node], record + position, vector).store(uniform)


def scatter(output: Output, frame: Frame, context: LoopArguments, chunk: Chunk) -> None:
    copier = ColumnCopier(frame, context, output.target, output.value.width)
    home = frame.layout.home[output.value]
    adds = copier.port.add.differs(0)
    for step, record, count in _steps(chunk):
        rows = copier.view.at_step(step)
        with loop(0, count) as position:
            for target in copier.located(rows, step, position):
                if target is not None:
                    for add in either(adds):
                        copier.write(target, position, frame.at(home, record + position), add)


def pad(output: Output, frame: Frame, context: LoopArguments) -> None:
    """Fills the steps past each row's length, within the call's range."""
    copier, group = ColumnCopier(frame, context, output.target, output.value.width), context.group
    count, lengths = context.group.count, context.group.lengths
    padded = copier.port.pad.differs(0) & copier.view.offsets.equals(0)
    stop = at_most(group.stop, copier.port.keep) if copier.kept else group.stop
    with when(padded), loop(at_least(lengths[count - 1], group.start), stop) as step:
        fill = copier.port.fill.convert("bitcast", F64)
        if frame.layout.element != F64:
            fill = fill.convert("fptrunc", frame.layout.element)
        rows = copier.view.at_step(step)
        with loop(context.live(step), count) as position:
            for address, _, valid in copier.pieces(rows, position):
                address.store(fill.splat(valid) if valid else fill)


def fill_state(leaf: OpNode, initial: float, frame: Frame, position: IrValue) -> None:
    """Both buffers get a state that is set, as a row may sit out an odd number of steps."""
    home = frame.layout.home[leaf]
    for place in (home, home._replace(space="new")):
        _fill(frame, place, position, leaf.width, initial)


def zero_tiny_states(frame: Frame) -> None:
    for leaf, _, _ in frame.layout.step.carries:
        with loop(0, frame.rows) as row, loop(*frame.own_vectors(leaf.width)) as vector:
            address = frame.at(frame.layout.home[leaf], row, vector)
            address.store(without_tiny(address.load(frame.layout.lanes)))


def _fill(frame: Frame, place: Place, record: IrValue, width: int, number: float) -> None:
    value = const(frame.layout.element.times(frame.layout.lanes), number)
    with loop(*frame.own_vectors(width)) as vector:
        frame.at(place, record, vector).store(value)


def _state_copier(
    leaf: OpNode, port: str, frame: Frame, context: LoopArguments
) -> tuple[ColumnCopier, Pointer]:
    copier = ColumnCopier(frame, context, Columns(port, leaf.attr.offset), leaf.width)
    return copier, copier.view.data + context.one.index * copier.view.step_stride


def load_state(leaf: OpNode, initial: float, frame: Frame, context: LoopArguments) -> None:
    copier, rows = _state_copier(leaf, initial_port(leaf.attr.name), frame, context)
    home = frame.layout.home[leaf]
    with loop(0, context.group.count) as position:
        for present in either(copier.view.present):
            if present:
                both = (frame.at(p, position) for p in (home, home._replace(space="new")))
                copier.read(rows, position, *both)
            else:
                fill_state(leaf, initial, frame, position)


def store_state(leaf: OpNode, frame: Frame, context: LoopArguments) -> None:
    """Step `t` reads the buffer of `t`'s parity, or, descending, writes it."""
    copier, rows = _state_copier(leaf, final_port(leaf.attr.name), frame, context)
    group, home = context.group, frame.layout.home[leaf]
    with when(copier.view.present), loop(0, group.count) as position:
        end = at_most(group.lengths[position], group.stop)
        edge = select(context.one.descending.differs(0), group.start, end)
        even, odd = (frame.at(p, position) for p in (home, home._replace(space="new")))
        source = Pointer(select((edge & 1).equals(0), even, odd), frame.layout.element)
        copier.write(rows, position, source)
