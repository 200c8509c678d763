"""Generates the native runtime and its CPython entry point, which costs a tenth of ctypes.

`run(header, *arrays)` takes an encoded `abi.Call` and one object for each slot: a NumPy array,
an address or None. It reads the fields that both NumPy's and CPython's ABIs keep in place.
"""

from functools import partial

from recurra.backends.cpu import abi
from recurra.backends.cpu.kernel import work_sharing
from recurra.backends.cpu.runtime import c_entry, driver, thread_pool
from recurra.jit.flow import Module, Variable, either, loop, when
from recurra.jit.ir import I32, I64, PTR, VOID, IrValue, Pointer, const, stack
from recurra.jit.ir import call as invoke
from recurra.jit.record import Address, Integer, Record
from recurra.jit.target import Target

ENTRIES = ("run", "worker", "job")
_SLOTS_ON_STACK = 128  # a deep stack of layers has thousands, for its weights


class NumpyArray(Record):
    """A NumPy array, after the object header."""

    data = Address()
    axes = Integer()  # 32 bits, and padding
    shape = Address(I64)
    strides = Address(I64)
    base = Address()
    dtype = Address()
    flags = Integer()  # 32 bits, and padding


def generate(target: Target) -> Module:
    module = Module()
    claim = module.define([PTR, I64], partial(work_sharing.emit_claim, target))
    run_slice = module.define([PTR, PTR, I64, PTR, PTR], driver.emit_slice)
    work = module.define([PTR, I64], partial(driver.emit_work, target, claim, run_slice))
    task = module.define([PTR], partial(thread_pool.emit_openmp_task, work))
    launch = module.define([PTR], partial(thread_pool.emit_launch, target, work, task))
    module.define([PTR], partial(thread_pool.emit_worker, target, work), export="worker")
    module.define([PTR, PTR, I64], partial(_emit_run, launch), export="run")
    module.define([PTR], partial(c_entry.emit_job, work), export="job")
    return module


def numpy_array(item: IrValue) -> NumpyArray:
    return NumpyArray(Pointer(item) + object.__basicsize__)


def type_of(item: IrValue) -> IrValue:
    return Pointer(Pointer(item) + object.__basicsize__, PTR)[-1]


def _emit_run(launch: IrValue, host_object: IrValue, arguments: IrValue, count: IrValue) -> IrValue:
    host, words = abi.Host(numpy_array(host_object).data), len(abi.SlotRecord.fields)
    slots, result = Variable(stack(I64, words * _SLOTS_ON_STACK)), Variable(host.none)
    with when(many := count > _SLOTS_ON_STACK):
        slots.set(invoke(PTR, host.allocate, count * (8 * words)))
    for lacking in either(slots.value.equals(0)):
        if lacking:
            result.set(invoke(PTR, host.no_memory))
            continue
        _run(launch, host, Pointer(arguments, PTR), count, slots.value)
        invoke(VOID, host.retain, host.none)
        with when(many):
            invoke(VOID, host.free, slots.value)
    return result.value


def _run(launch: IrValue, host: abi.Host, items: Pointer, count: IrValue, slots: IrValue) -> None:
    call, header = abi.Call.local(), Pointer(invoke(PTR, host.bytes_data, items[0]), I64)
    with loop(0, len(abi.Call.fields)) as k:
        call.words[k] = header[k]
    call.host, call.slots = host.words, slots
    with loop(1, count) as k:
        item, slot = items[k], call.slot(k - 1)
        slot.data = const(PTR, 0)
        with when(item.differs(host.none)):
            for is_address in either(type_of(item).equals(host.integer_type)):
                if is_address:
                    slot.data = invoke(PTR, host.integer_value, item)
                else:
                    _describe(slot, numpy_array(item))

    state = Variable(const(PTR, 0))
    with when(call.releases_gil.differs(0)):
        state.set(invoke(PTR, host.save_thread))
    invoke(VOID, launch, call.words)
    with when(call.releases_gil.differs(0)):
        invoke(VOID, host.restore_thread, state.value)


def _describe(slot: abi.SlotRecord, array: NumpyArray) -> None:
    """Fills a slot from a NumPy array. An array of two axes is one step."""
    axes = array.axes.convert("trunc", I32).convert("zext", I64)
    slot.data, slot.step_stride = array.data, 0
    with when(axes >= 2):
        slot.row_stride, slot.column_stride = array.strides[axes - 2], array.strides[axes - 1]
    with when(axes >= 3):
        slot.step_stride = array.strides[0]
