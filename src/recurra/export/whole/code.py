"""Generates a whole model's C functions."""

from __future__ import annotations

from recurra.backends.cpu.abi import LINE
from recurra.backends.cpu.scan.frame_code import FrameCode, element_type, whole_lines
from recurra.export.code import line_aligned
from recurra.export.whole.interface import Array, ModelInterface
from recurra.jit.flow import Module, loop, when
from recurra.jit.ir import I32, PTR, IrValue, Pointer, const


class ModelCode:
    """The IR module. A new state waits in the scratch until the frame is known to be good."""

    def __init__(self, interface: ModelInterface, frame: FrameCode) -> None:
        self.module = module = Module(aligned=True)
        self._interface, self._frame = interface, frame
        self._weights = module.data(frame.weights, LINE)
        self._new_state = whole_lines(frame.scratch_bytes)
        self.scratch_bytes = LINE + self._new_state + interface.state_bytes
        has_state = bool(interface.members)
        count = has_state + 1 + len(interface.inputs) + len(interface.outputs)
        module.define([PTR] * count, self._emit_step, export=f"{interface.name}_step")
        if has_state:
            module.define([PTR], self._emit_reset, export=f"{interface.name}_reset")

    def _emit_reset(self, state: IrValue) -> None:
        for array, _, start in self._interface.members:
            _copy(array, None, Pointer(state) + start)

    def _emit_step(self, *arguments: IrValue) -> IrValue:
        interface = self._interface
        state, scratch, *arrays = arguments if interface.members else (arguments[0], *arguments)
        scratch = line_aligned(scratch)
        own = (one.tensor.buffer for one in (*interface.inputs, *interface.outputs))
        places = dict(zip(own, arrays, strict=True))
        for array, output, start in interface.members:
            places[array.tensor.buffer] = Pointer(state) + start
            places[output.buffer] = scratch + (self._new_state + start)
        order = [places[one.buffer] for one in (*interface.frame.inputs, *interface.frame.outputs)]
        failed = self._frame.emit(self.module, self._weights, scratch, order)
        with when(~failed):
            for array, output, _ in interface.members:
                _copy(array, places[output.buffer], places[array.tensor.buffer])
        return failed.convert("zext", I32)


def _copy(array: Array, source: IrValue | None, target: IrValue) -> None:
    """No source stands for zeros."""
    type, size, lanes = element_type(array.tensor.dtype), array.tensor.size, 32 // array.itemsize
    for start, stop, step in (0, size - size % lanes, lanes), (size - size % lanes, size, 1):
        with loop(start, stop, step) as k:
            zeros = const(type.times(step), 0)
            value = zeros if source is None else (Pointer(source, type) + k).load(step)
            (Pointer(target, type) + k).store(value)
