"""Code that runs a whole call on one of its threads: layers, passes, slices and groups of rows."""

from recurra.backends.cpu import abi
from recurra.backends.cpu.abi import Fixed, Split
from recurra.backends.cpu.kernel import work_sharing
from recurra.backends.cpu.kernel.frame import WHOLE
from recurra.jit.flow import Variable, either, loop, when, while_
from recurra.jit.ir import I64, VOID, IrValue, Pointer, at_least, at_most, select, stack
from recurra.jit.ir import call as invoke
from recurra.jit.mode import flushing_subnormals
from recurra.jit.target import Target

_USUAL_SLOTS = 16


def emit_work(
    target: Target, claim: IrValue, run_slice: IrValue, address: IrValue, index: IrValue
) -> None:
    call = abi.Call(address)
    with when(index > 0):  # the caller's core has just written these: fetch them all at once
        for word in range(0, len(abi.Call.fields), abi.LINE // 8):
            (call.words + word).prefetch()
        for number in range(0, _USUAL_SLOTS, 2):
            call.slot(number).words.prefetch()
    everyone, alone = abi.Team.local(), abi.Team.local()
    work_sharing.join(everyone, index, call.threads)
    work_sharing.join(alone, 0, 1)
    scratch = call.slot(Fixed.SCRATCH).data
    everyone.claim, everyone.counters, everyone.relax = claim, scratch, abi.Host(call.host).relax
    scratch += work_sharing.COUNTER_BYTES

    first = Variable(0)
    with flushing_subnormals(target), while_(lambda: first.value < call.pass_count):
        layer = abi.PassRecord.at(call.passes, first.value)
        siblings = at_most(layer.siblings, call.pass_count)
        first.add(siblings)
        with when(call.packs.differs(0)), work_sharing.claimed(everyone, call.threads) as item:
            share = item * WHOLE // call.threads, (item + 1) * WHOLE // call.threads
            with loop(0, siblings) as k:
                one = abi.PassRecord.at(layer.words, k)
                invoke(VOID, one.pack, address, one.words, _packed(call, one), *share)
        for by_units in either(call.split.equals(Split.UNITS)):
            if by_units:
                with loop(0, siblings) as k:
                    one = abi.PassRecord.at(layer.words, k)
                    invoke(VOID, run_slice, address, one.words, 0, scratch, everyone.words)
                continue
            apart = select(call.split.equals(Split.PASSES), siblings, 1)
            own = scratch + index * call.scratch_stride
            with work_sharing.claimed(everyone, call.slices * apart) as item:
                start = item % apart
                with loop(start, start + siblings - apart + 1) as k:
                    one = abi.PassRecord.at(layer.words, k)
                    invoke(VOID, run_slice, address, one.words, item // apart, own, alone.words)


def _packed(call: abi.Call, one: abi.PassRecord) -> Pointer:
    offset = select(call.transient.differs(0), one.transient_offset, one.packed_offset)
    return call.slot(Fixed.PACKED).data + offset


def emit_slice(
    address: IrValue, pass_: IrValue, number: IrValue, scratch: IrValue, crew: IrValue
) -> None:
    """Runs one pass on one slice of the batch, in groups of nearly equal size.

    Rows of one length are sliced into ranges. Otherwise they come sorted by length and are dealt
    out in turn, which gives every slice about the same work.
    """
    call, one, group = abi.Call(address), abi.PassRecord(pass_), abi.RowGroup.local()
    order, lengths = (Pointer(call.slot(s).data, I64) for s in (Fixed.ORDER, Fixed.LENGTHS))
    ragged, span = lengths.differs(0), call.span_stop - call.span_start
    size, longer = call.batch // call.slices, call.batch % call.slices

    def rows_of(slice_: IrValue) -> IrValue:
        return size + (slice_ < longer).convert("zext", I64)

    def taped(length: IrValue) -> IrValue:
        return at_most(at_least(length - call.span_start, 0), span)

    count, first = rows_of(number), number * size + at_most(number, longer)
    position = Variable(select(ragged, 0, first * span))
    with when(ragged), loop(0, number) as earlier, loop(0, rows_of(earlier)) as k:
        position.add(taped(lengths[order[k * call.slices + earlier]]))

    group.rows, group.lengths = stack(I64, abi.GROUP_ROWS), stack(I64, abi.GROUP_ROWS)
    group.accumulator, group.scratch, group.packed = number, scratch, _packed(call, one)
    descending, mirror = one.descending.differs(0), call.span_start + call.span_stop
    group.start = select(descending, mirror - call.stop, call.start)
    group.stop = select(descending, mirror - call.start, call.stop)
    groups = (count + abi.GROUP_ROWS - 1) // abi.GROUP_ROWS
    with loop(0, groups) as index:
        start = index * count // groups
        group.count, group.tape_position = (index + 1) * count // groups - start, position.value
        with loop(0, group.count) as k:
            for is_ragged in either(ragged):
                row = order[(start + k) * call.slices + number] if is_ragged else first + start + k
                group.rows[k], group.lengths[k] = row, lengths[row] if is_ragged else call.steps
            position.add(taped(group.lengths[k]))
        with when((index % call.turns).equals(call.turn)):
            invoke(VOID, one.time_loop, address, pass_, group.words, crew)
