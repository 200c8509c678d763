"""The native function that ONNX Runtime calls for a node: it checks the inputs and runs a job.

It is the same code for every node. What differs is in a `NodeKernel`.
"""

from collections.abc import Sequence
from functools import partial

from recurra.backends.cpu import abi, hardware
from recurra.backends.cpu.runtime.c_entry import JobRecord, ProgramRecord
from recurra.jit.flow import Module, Variable, either, loop, when
from recurra.jit.ir import (
    I32,
    I64,
    PTR,
    IrValue,
    Pointer,
    const,
    instruction,
    select,
)
from recurra.jit.ir import call as invoke
from recurra.jit.library import JitLibrary
from recurra.jit.record import Address, Integer, Record
from recurra.loading.onnx.schema import ELEMENT_TYPES
from recurra.onnx.runtime.capi import ApiFunction
from recurra.onnx.runtime.context import ANY, KernelContext, c_string


class NodeKernel(Record):
    api = Address(PTR)
    run_job = Address()
    format = Address()  # snprintf
    program = Address()
    element_type = Integer()
    itemsize = Integer()
    input_size = Integer()
    hidden_size = Integer()
    directions = Integer()
    batch_major = Integer()
    lengths_input = Integer()  # its place among the node's inputs; 0 if absent
    x_slot = Integer()
    y_slots = Address(I64)  # one for each direction
    state_count = Integer()
    states = Address()


class StateSlots(Record):
    input = Integer()  # 0 if absent
    initial_slot = Integer()
    final_slot = Integer()


def library() -> JitLibrary:
    names = ("compute", "destroy")
    return JitLibrary("the ONNX operator", "onnx", hardware.host().target, generate, names)


def generate() -> Module:
    module = Module()
    spread = module.define([PTR, PTR, I64, PTR], _emit_spread)
    module.define([PTR, PTR], partial(_emit_compute, spread), export="compute")
    module.define([PTR], lambda _: None, export="destroy")  # the session owns its kernels
    return module


class _Run(JobRecord):
    api = Address(PTR)
    context = Address()


def _emit_spread(address: IrValue, task: IrValue, count: IrValue, call: IrValue) -> None:
    run = _Run(address)
    invoke(PTR, run.api[ApiFunction.KernelContext_ParallelFor], run.context, task, count, 0, call)


def _emit_compute(spread: IrValue, address: IrValue, context: IrValue) -> IrValue:
    kernel, run = NodeKernel(address), _Run.local()
    node = KernelContext(kernel.api, kernel.format, context)
    swapped = kernel.batch_major.differs(0)
    directions, width = kernel.directions, kernel.hidden_size

    def leading(first: IrValue, second: IrValue) -> list[IrValue]:
        """Two sizes or strides, from time-major order to the node's, or back."""
        return [select(swapped, second, first), select(swapped, first, second)]

    def place(slot: IrValue, data: IrValue, sizes: Sequence[IrValue]) -> None:
        """For a tensor of three axes."""
        array, row = abi.SlotRecord.at(run.slots, slot), sizes[2] * kernel.itemsize
        array.step_stride, array.row_stride = leading(sizes[1] * row, row)
        array.data, array.column_stride = data, kernel.itemsize

    slot_count = ProgramRecord(kernel.program).slot_count
    run.slots = instruction(PTR, f"alloca [{len(abi.SlotRecord.fields)} x i64], {slot_count}")
    with loop(0, slot_count * len(abi.SlotRecord.fields)) as k:
        Pointer(run.slots, I64)[k] = 0
    x, sizes = node.input(0, c_string("X"), kernel.element_type, [ANY, ANY, kernel.input_size])
    place(kernel.x_slot, x, sizes)
    steps, batch = leading(sizes[0], sizes[1])
    run.program, run.steps, run.batch = kernel.program, steps, batch
    run.api, run.context, run.spread = kernel.api, context, spread
    run.lengths = lengths = _lengths(kernel, node, steps, batch)

    state_sizes = [*leading(directions, batch), width]
    with loop(0, kernel.state_count) as k:
        state = StateSlots.at(kernel.states, k)
        with when(state.input.differs(0)):
            name = select(k.equals(0), c_string("initial_h"), c_string("initial_c"))
            initial, _ = node.input(state.input, name, kernel.element_type, state_sizes)
            place(state.initial_slot, initial, state_sizes)
        place(state.final_slot, node.output(k + 1, state_sizes), state_sizes)

    # Y is [steps, directions, batch, width] or [batch, steps, directions, width].
    middle = [select(swapped, steps, directions), select(swapped, directions, batch)]
    y = node.output(0, [leading(steps, batch)[0], *middle, width])
    row = width * kernel.itemsize
    with loop(0, directions) as k:
        array = abi.SlotRecord.at(run.slots, kernel.y_slots[k])
        array.data, array.column_stride = y + k * select(swapped, row, batch * row), kernel.itemsize
        array.step_stride = directions * select(swapped, row, batch * row)
        array.row_stride = select(swapped, steps * directions * row, row)

    with when((steps > 0) & (batch > 0)):
        lacking = invoke(I64, kernel.run_job, run.words)
        node.refuse(lacking.differs(0), "cannot allocate %lld bytes of scratch memory", lacking)
    with when(steps.equals(0) | lengths.differs(0)):
        _finish_empty_rows(kernel, run)
    return const(PTR, 0)


def _lengths(kernel: NodeKernel, node: KernelContext, steps: IrValue, batch: IrValue) -> Pointer:
    """Checks and gives the rows' lengths; null unless a row is shorter than `steps`."""
    index, result = kernel.lengths_input, Variable(const(PTR, 0))
    with when(index.differs(0)):
        data, _ = node.input(index, c_string("sequence_lens"), ELEMENT_TYPES["int32"], [batch])
        with loop(0, batch) as row:
            length = Pointer(data, I32)[row].convert("sext", I64)
            problem = "sequence_lens[%lld] is %lld; expected 0 to %lld, the steps of X"
            node.refuse((length < 0) | (length > steps), problem, row, length, steps)
            with when(length < steps):
                result.set(data)
    return Pointer(result.value, I32)


def _finish_empty_rows(kernel: NodeKernel, run: JobRecord) -> None:
    """As in ONNX Runtime, a length of 0 gives a state of zeros. With none, it passes through."""
    with loop(0, run.batch) as row:
        length = Variable(0)
        with when(run.lengths.differs(0)):
            length.set(run.lengths[row].convert("sext", I64))
        with when(length.value.equals(0)), loop(0, kernel.state_count) as k:
            state = StateSlots.at(kernel.states, k)
            initial = abi.SlotRecord.at(run.slots, state.initial_slot)
            final = abi.SlotRecord.at(run.slots, state.final_slot)
            passes = state.input.differs(0) & kernel.lengths_input.equals(0)
            with loop(0, kernel.directions) as direction:
                start = direction * final.step_stride + row * final.row_stride
                with loop(start, start + kernel.hidden_size * kernel.itemsize) as byte:
                    for copies in either(passes):
                        final.data[byte] = initial.data[byte] if copies else 0
