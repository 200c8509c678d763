"""The binary interface: the structures that Python, the driver and the kernels share."""

import enum

from recurra.base.system import system
from recurra.jit.ir import F64, I64
from recurra.jit.record import Address, Integer, Record

LINE = system.cache_line  # bytes in a cache line
# The most rows in a group, and records in a chunk. From here on, more do not speed up a product.
GROUP_ROWS = 96
TAPE_HEADER = 16  # elements; see `runtime.tape_header`


class Split(enum.IntEnum):
    """What a layer's threads divide among them."""

    ROWS = 0  # slices of the batch, each through all of the layer's passes
    PASSES = 1  # slices and passes both
    UNITS = 2  # the columns of every operation, with barriers between them


class Fixed(enum.IntEnum):
    """The slots that every call has. The schedule's own arrays follow."""

    SCRATCH = 0
    PACKED = 1
    ORDER = 2  # the row at each position; absent: the position itself
    LENGTHS = 3
    OFFSETS = 4
    RESET = 5
    TAPE = 6
    PARTIALS = 7  # the weight gradients of all slices but the first


class SlotRecord(Record):
    """An array of a call. Strides are in bytes; an absent array has no data."""

    data = Address()
    step_stride = Integer()
    row_stride = Integer()
    column_stride = Integer()


class Call(Record):
    passes = Address()
    pass_count = Integer()
    packs = Integer()  # each layer's weights are packed ahead of its work
    transient = Integer()  # ... into memory that the next layer uses again
    scratch_stride = Integer()  # bytes for each thread
    partial_stride = Integer()  # elements for each slice
    steps = Integer()
    batch = Integer()
    total = Integer()  # steps summed over rows, within the span
    span_start = Integer()  # the steps that the tape covers
    span_stop = Integer()
    start = Integer()  # the steps to run now; a descending pass takes their mirror image
    stop = Integer()
    turn = Integer()  # of a slice's groups, those that are `turn` modulo `turns` run now
    turns = Integer()
    seed = Integer()
    threads = Integer()
    split = Integer()
    slices = Integer()
    releases_gil = Integer()
    parallel = Address()  # the host's GOMP_parallel, or none for our own pool
    thread_number = Address()
    host_threads = Integer()  # the size of the host's team, which may be more than `threads`
    # Filled in by native code:
    slots = Address()
    host = Address()

    def slot(self, index: object) -> SlotRecord:
        return SlotRecord.at(self.slots, index)  # type: ignore[arg-type]


class PassRecord(Record):
    time_loop = Address()
    pack = Address()
    layer = Integer()
    index = Integer()
    siblings = Integer()  # the passes of its layer
    reverse = Integer()
    descending = Integer()
    packed_offset = Integer()  # bytes
    transient_offset = Integer()
    tape_start = Integer()  # the tape's elements for each step of a row, in earlier passes
    ports = Address()  # in the order of the kernel's layout
    parameters = Address()  # in the order of the step's parameters
    scalars = Address(F64)  # likewise


class PortRecord(Record):
    slot = Integer()
    offset = Integer()  # columns
    add = Integer()
    pad = Integer()
    fill = Integer()  # the bits of a float64
    keep = Integer()


class ParameterRecord(Record):
    slot = Integer()
    gradient_slot = Integer()
    partial_offset = Integer()  # elements


class RowGroup(Record):
    """Rows that go through time together, longest first, so the live ones are always a prefix."""

    count = Integer()
    start = Integer()  # the steps to run now
    stop = Integer()
    rows = Address(I64)
    lengths = Address(I64)
    tape_position = Integer()  # the steps of all earlier groups' rows
    accumulator = Integer()  # 0: the caller's gradient arrays; otherwise one of the partials
    scratch = Address()
    packed = Address()


class Team(Record):
    """One thread's view of the work that it shares with others."""

    index = Integer()
    size = Integer()
    claim = Address()  # (team, items) -> the next item to run, or -1 when all are done
    counters = Address(I64)
    relax = Address()
    phase = Integer()
    tried = Integer()  # items of this phase that it has looked at
    current = Integer()
    stole = Integer()


class Host(Record):
    """What native code needs from the process, since generated objects import nothing."""

    relax = Address()  # sched_yield
    acquire_lock = Address()
    release_lock = Address()
    save_thread = Address()
    restore_thread = Address()
    bytes_data = Address()
    integer_value = Address()
    retain = Address()
    allocate = Address()
    free = Address()
    no_memory = Address()  # raises MemoryError
    integer_type = Address()
    none = Address()
    pool = Address(I64)
