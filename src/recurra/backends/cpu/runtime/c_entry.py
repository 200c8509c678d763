"""The C entry point: lets ONNX Runtime run a program with no Python, on its own threads.

Planning stays in Python. Its results lie in a table, with an entry for each class of calls.
"""

from recurra.backends.cpu import abi
from recurra.backends.cpu.runtime import thread_pool
from recurra.jit.flow import Variable, either, loop, table, when, while_
from recurra.jit.ir import I32, I64, PTR, VOID, IrValue, Pointer, const
from recurra.jit.ir import call as invoke
from recurra.jit.record import Address, Integer, Record

# A call takes the plan of the largest sizes here that it reaches.
STEPS = (1, 2, 4, 8, 16, 32, 64, 128, 512, 2048)
BATCHES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 512, 2048)
IDLE_BLOCKS = 64  # of scratch memory that the process keeps, one for each concurrent call


class PlannedCall(abi.Call):
    scratch_bytes = Integer()


class ProgramRecord(Record):
    """A program with its weights."""

    plans = Address()  # [BATCHES][STEPS]
    packed = Address()
    slot_count = Integer()
    host = Address()
    idle_blocks = Address(PTR)
    allocate = Address()  # malloc
    free = Address()


class JobRecord(Record):
    program = Address()
    steps = Integer()  # at least 1, as is the batch
    batch = Integer()
    lengths = Address(I32)  # each within 0..steps; absent if all are `steps`
    slots = Address()  # the schedule's buffers; all others absent
    spread = Address()  # (job, task, count, call): runs `task(call, k)` for each k below count


def emit_job(work: IrValue, address: IrValue) -> IrValue:
    """Gives 0, or the bytes of memory that it could not get."""
    job, call = JobRecord(address), abi.Call.local()
    program, ragged = ProgramRecord(job.program), job.lengths.differs(0)
    index = _class(BATCHES, job.batch) * len(STEPS) + _class(STEPS, job.steps)
    plan = PlannedCall.at(program.plans, index)
    with loop(0, len(abi.Call.fields)) as k:
        call.words[k] = plan.words[k]
    call.steps = call.span_stop = call.stop = job.steps
    call.batch, call.total = job.batch, job.steps * job.batch
    call.slots, call.host = job.slots, program.host

    sorting = _whole_lines(plan.scratch_bytes)
    lacking = Variable(abi.LINE + sorting)
    with when(ragged):
        lacking.add(_whole_lines(8 * (2 * job.batch + job.steps + 1)))
    block = _take(program, lacking.value)
    with when(block.differs(0)):
        lacking.set(0)
        scratch = block + (abi.LINE - (block.convert("ptrtoint", I64) & (abi.LINE - 1)))
        call.slot(abi.Fixed.SCRATCH).data = scratch  # on the first line past the block's size
        call.slot(abi.Fixed.PACKED).data = program.packed
        with when(ragged):
            _sort_rows(job, call, Pointer(scratch + sorting, I64))
        for alone in either(call.threads.equals(1)):
            if alone:
                invoke(VOID, work, call.words, 0)
            else:
                thread_pool.emit_reset(call)
                invoke(VOID, job.spread, address, work, call.threads, call.words)
        _give_back(program, block)
    return lacking.value


def _class(edges: tuple[int, ...], size: IrValue) -> IrValue:
    index, following = Variable(0), table([*edges[1:], 2**63 - 1])
    with while_(lambda: following[index.value] <= size):
        index.add(1)
    return index.value


def _whole_lines(size: IrValue) -> IrValue:
    return (size + abi.LINE - 1) & -abi.LINE


def _sort_rows(job: JobRecord, call: abi.Call, memory: Pointer) -> None:
    """A counting sort, longest first."""
    lengths, order, places = memory, memory + job.batch, memory + 2 * job.batch
    with loop(0, job.steps + 1) as length:
        places[length] = 0
    with loop(0, job.batch) as row:
        lengths[row] = length = job.lengths[row].convert("sext", I64)
        places[length] += 1
    end = Variable(job.batch)
    with loop(0, job.steps + 1) as length:
        end.add(-places[length])
        places[length] = end.value
    with loop(0, job.batch) as row:
        order[places[lengths[row]]] = row
        places[lengths[row]] += 1
    call.slot(abi.Fixed.LENGTHS).data, call.slot(abi.Fixed.ORDER).data = lengths, order


def _take(program: ProgramRecord, size: IrValue) -> Pointer:
    """Borrows a block of at least `size` bytes, or gives null. Its first word holds its size."""
    block, index = Variable(const(PTR, 0)), Variable(0)
    with while_(lambda: block.value.equals(0) & (index.value < IDLE_BLOCKS)):
        block.set((program.idle_blocks + index.value).exchange(0))
        index.add(1)
    with when(block.value.differs(0)), when(Pointer(block.value, I64)[0] < size):
        invoke(VOID, program.free, block.value)
        block.set(const(PTR, 0))
    with when(block.value.equals(0)):
        block.set(invoke(PTR, program.allocate, size))
        with when(block.value.differs(0)):
            Pointer(block.value, I64)[0] = size
    return Pointer(block.value)


def _give_back(program: ProgramRecord, block: Pointer) -> None:
    held, index = Variable(block), Variable(0)
    with while_(lambda: held.value.differs(0) & (index.value < IDLE_BLOCKS)):
        held.set((program.idle_blocks + index.value).exchange(held.value))
        index.add(1)
    with when(held.value.differs(0)):
        invoke(VOID, program.free, held.value)
