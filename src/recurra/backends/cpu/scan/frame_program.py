"""A whole model's frame as one native call from Python, which also checks its arrays."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping
from typing import Any

import numpy as np

from recurra.backends.cpu import abi, hardware
from recurra.backends.cpu.runtime.process import python_function, runtime
from recurra.backends.cpu.runtime.python_entry import numpy_array, type_of
from recurra.backends.cpu.scan.frame_code import FrameCode, element_type
from recurra.backends.scan_interface import GuardFailed
from recurra.base import memory
from recurra.base.checks import Array
from recurra.base.system.portable import address_of
from recurra.graph.axes.frame import Argument, Frame
from recurra.jit.flow import Module, Variable, when
from recurra.jit.ir import BOOL, I32, I64, PTR, VOID, IrValue, Pointer, call, const, select
from recurra.jit.library import JitLibrary
from recurra.jit.record import Address, Record

_DONE, _UNFIT, _FAILED = range(3)
_DENSE_AND_ALIGNED = 0x101  # among a NumPy array's flags


class _Context(Record):
    """What only this process knows. The address of each input's dtype follows it."""

    host = Address()
    weights = Address()
    array_type = Address()
    new_integer = Address()


class FrameProgram:
    """It may be run from many threads at once. `fixed` has the inputs that are compiled in."""

    def __init__(
        self,
        frame: Frame,
        weights: Mapping[str, Array],
        fixed: Mapping[str, Array],
        weight_dtype: str | None = None,
    ) -> None:
        machine = hardware.host()
        self._code = code = FrameCode(frame, weights, machine, weight_dtype)
        self._values = {name: array.reshape(-1).tolist() for name, array in fixed.items()}
        checked = (Argument(name, "", a.shape, a.dtype.name) for name, a in fixed.items())
        self._frame, self._inputs = frame, [*frame.inputs, *checked]
        self._names = [one.name for one in self._inputs]
        self._results = [(one.shape, np.dtype(one.dtype)) for one in frame.outputs]
        self._idle: list[Array] = []  # scratch memory, a block for each concurrent call

        stages = [(step.digest, steps) for step, steps in frame.stages]
        identity = stages, self._inputs, frame.outputs, self._values, code.identity
        label = f"a whole model of {len(stages)} stage(s)"
        self._library = JitLibrary(
            label, (identity, object.__basicsize__), machine.target, self._generate, ["run"]
        )
        self._weights = memory.aligned("the packed weights", len(code.weights))
        self._weights[:] = np.frombuffer(code.weights, np.uint8)
        self._scratch_bytes = code.scratch_bytes
        del self._code  # it holds a copy of the weights
        context = _Context.encode(
            host=runtime().host_address,
            weights=self._weights.ctypes.data,
            array_type=id(np.ndarray),
            new_integer=address_of(ctypes.pythonapi.PyLong_FromSize_t),
        )
        dtypes = np.array([id(np.dtype(one.dtype)) for one in self._inputs], np.uint64)
        words = np.concatenate([np.frombuffer(context, np.uint64), dtypes])
        self._entry = python_function(self._library.addresses["run"], words)

    def run(self, feed: Mapping[str, Any]) -> list[Array] | None:
        """Fresh outputs, or None unless the feed is just the dense arrays that it was made for.

        It may raise GuardFailed.
        """
        if len(feed) != len(self._names):
            return None
        try:
            scratch = self._idle.pop()
        except IndexError:
            scratch = memory.aligned("the scratch memory", self._scratch_bytes)
        outputs = [np.empty(shape, dtype) for shape, dtype in self._results]
        status = self._entry(scratch, *outputs, *map(feed.get, self._names))
        self._idle.append(scratch)
        if status == _FAILED:
            raise GuardFailed("an index or an integer is out of range")
        return None if status else outputs

    def dense(self, feed: Mapping[str, Array]) -> dict[str, Array]:
        """Copies that `run` takes, of arrays of the right shapes and types with any strides."""
        return {one.name: np.array(feed[one.name], one.dtype, order="C") for one in self._inputs}

    def _generate(self) -> Module:
        module = Module()

        def run(own: IrValue, arguments: IrValue, _: IrValue) -> IrValue:
            context, items = _Context(numpy_array(own).data), Pointer(arguments, PTR)
            host, first = abi.Host(context.host), 1 + len(self._results)
            fits, status = Variable(const(BOOL, 1)), Variable(_UNFIT)
            dtypes = Pointer(context.words, PTR) + len(_Context.fields)
            for k, one in enumerate(self._inputs):
                self._check(one, items[first + k], context.array_type, dtypes[k], fits)
            with when(fits.value):
                data = [numpy_array(items[k]).data for k in range(first + len(self._frame.inputs))]
                thread = call(PTR, host.save_thread)
                arrays = [*data[first:], *data[1:first]]
                failed = self._code.emit(module, context.weights, data[0], arrays)
                call(VOID, host.restore_thread, thread)
                status.set(select(failed, _FAILED, _DONE))
            return call(PTR, context.new_integer, status.value)

        module.define([PTR, PTR, I64], run, export="run")
        return module

    def _check(
        self, one: Argument, item: IrValue, array_type: IrValue, dtype: IrValue, fits: Variable
    ) -> None:
        """Each test reads only what those before it have shown to exist."""
        array = numpy_array(item)
        with when(fits.value):
            fits.set(type_of(item).equals(array_type))
        with when(fits.value):
            dense = (array.flags & _DENSE_AND_ALIGNED).equals(_DENSE_AND_ALIGNED)
            rank = array.axes.convert("trunc", I32).equals(len(one.shape))
            fits.set(array.dtype.equals(dtype) & dense & rank)
        with when(fits.value):
            for axis, length in enumerate(one.shape):
                fits.set(fits.value & array.shape[axis].equals(length))
        with when(fits.value):
            for k, value in enumerate(self._values.get(one.name, ())):
                fits.set(fits.value & Pointer(array.data, element_type(one.dtype))[k].equals(value))
