"""A whole model's frame inside another module: its stages' kernels, one after another."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from recurra.backends.cpu.abi import LINE
from recurra.backends.cpu.hardware import Hardware
from recurra.backends.cpu.scan.embedded import EmbeddedScan
from recurra.base.checks import Array
from recurra.graph.axes.frame import LARGEST_INTEGER, Argument, Frame
from recurra.graph.operations import Op
from recurra.jit.flow import Module, loop, when
from recurra.jit.ir import F32, I32, IrValue, Pointer, Type, select
from recurra.jit.mode import flushing_subnormals


def element_type(dtype: str) -> Type:
    return F32 if dtype == "float32" else Type(f"i{8 * np.dtype(dtype).itemsize}")


def whole_lines(size: int) -> int:
    return size + -size % LINE


class FrameCode:
    """`weights` is all the data that the code reads. It and the scratch start on a cache line.

    With a `weight_dtype`, the matrices that this type holds exactly are stored in it.
    """

    def __init__(
        self,
        frame: Frame,
        weights: Mapping[str, Array],
        machine: Hardware,
        weight_dtype: str | None = None,
    ) -> None:
        self._frame, self._target = frame, machine.target
        self._kernels = [
            EmbeddedScan(
                step,
                "float32",
                machine,
                {name: weights[name] for name in step.leaves if name in weights},
                steps == 1,
                weight_dtype,
            )
            for step, steps in frame.stages
        ]
        self._weight_starts: dict[bytes, int] = {}
        self.weights = b""
        for content in dict.fromkeys(kernel.weights for kernel in self._kernels):
            self._weight_starts[content] = len(self.weights)
            self.weights += content.ljust(whole_lines(len(content)), b"\0")
        # What settles the code, beside the frame.
        layout = [(kernel.options, self._weight_starts[kernel.weights]) for kernel in self._kernels]
        self.identity = machine.isa, machine.l2_bytes, layout

        sizes = {one.buffer: one.size for one in frame.inputs}
        for step, steps in frame.stages:
            sizes |= {name: steps * value.width for name, value in step.outputs}
        direct = {one.buffer for one in (*frame.inputs, *frame.outputs) if one.dtype == "float32"}
        # The scratch holds a kernel's own memory, the count of faults, and then the buffers.
        self._faults = whole_lines(max(kernel.scratch_bytes for kernel in self._kernels))
        self._starts, self.scratch_bytes = {}, self._faults + LINE
        for name in (name for name in sizes if name not in direct):
            self._starts[name] = self.scratch_bytes
            self.scratch_bytes += whole_lines(4 * sizes[name])

    def emit(
        self, module: Module, weights: IrValue, scratch: IrValue, arrays: Sequence[IrValue]
    ) -> IrValue:
        """Writes one call on the inputs and the outputs, in their own types. None may overlap.

        The result is true if an index or an integer was out of range, and the outputs are void.
        """
        frame = self._frame
        given = dict(zip((*frame.inputs, *frame.outputs), arrays, strict=True))
        places = {one.buffer: Pointer(address, F32) for one, address in given.items()}
        places |= {name: Pointer(Pointer(scratch) + at, F32) for name, at in self._starts.items()}
        faults = Pointer(Pointer(scratch) + self._faults, F32)
        faults.store(0.0)
        with flushing_subnormals(self._target):
            read = {name for step, _ in frame.stages for name in step.leaves}
            for one in (x for x in frame.inputs if x.dtype != "float32" and x.buffer in read):
                _to_floats(one, given[one], places[one.buffer], faults)
            for (step, steps), kernel in zip(frame.stages, self._kernels, strict=True):
                named = [
                    *step.outputs,
                    *(e for e in step.leaves.items() if e[1].op is not Op.VECTOR),
                ]
                ports = {name: (places[name], node.width) for name, node in named}
                own = Pointer(weights) + self._weight_starts[kernel.weights]
                kernel.emit(module, own, scratch, ports, steps, faults)
            with when(faults.load().equals(0)):
                for one in (one for one in frame.outputs if one.dtype != "float32"):
                    _from_floats(one, places[one.buffer], given[one])
        return faults.load().differs(0)


def _resized(value: IrValue, type: Type, signed: bool) -> IrValue:
    if value.type == type:
        return value
    return value.convert("trunc" if type.bits < value.type.bits else ("zext", "sext")[signed], type)


def _to_floats(one: Argument, source: IrValue, to: Pointer, faults: Pointer) -> None:
    """By way of 32 bits: a smaller processor would call a library to convert 64."""
    signed = one.dtype.startswith("int")
    with loop(0, one.size) as k:
        value = Pointer(source, element_type(one.dtype))[k]
        to[k] = _resized(value, I32, signed).convert("sitofp", F32)
        if value.type.bits >= 32:
            outside = (value > LARGEST_INTEGER) | (value < -LARGEST_INTEGER * signed)
            faults.store(select(outside, 1.0, faults.load()))


def _from_floats(one: Argument, source: Pointer, to: IrValue) -> None:
    type = element_type(one.dtype)
    with loop(0, one.size) as k:
        Pointer(to, type)[k] = _resized(source[k].convert("fptosi", I32), type, True)
