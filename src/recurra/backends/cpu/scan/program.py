"""A recurrence with axes on the CPU: finds each call's memory, and hands it to native code."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from recurra.backends.cpu.hardware import Hardware, host
from recurra.backends.cpu.scan import plan
from recurra.backends.cpu.scan.launch import ScanKernel, chunks_of
from recurra.backends.scan_interface import GuardFailed, Sweep
from recurra.base import memory
from recurra.base.checks import Array
from recurra.base.threads import Threads, in_effect
from recurra.graph.axes.recurrence import Recurrence
from recurra.graph.derive import gradient_port
from recurra.graph.operations import Op


class CpuScan:
    """The `ScanProgram` of the cpu back end. Kernels are compiled when a call first needs them."""

    def __init__(
        self,
        recurrence: Recurrence,
        dtype: str,
        wanted: frozenset[str] | None = None,
        one_step: bool = False,
        hardware: Hardware | None = None,
    ) -> None:
        hardware, options = hardware or host(), plan.Options(dtype, wanted, one_step)
        self.plan = plan.plan(recurrence, hardware, options)
        self._dtype, self._leaves = np.dtype(dtype), recurrence.leaves
        self._outputs = {name: value.width for name, value in recurrence.outputs}
        self._states = {
            name: self.plan.copies(name) for name, n in self._leaves.items() if n.op is Op.STATE
        }
        self._wanted = [n for n in self._leaves if n in (wanted or ()) and n not in self._states]
        self._constants = {name: np.array(v, dtype) for name, v in self.plan.constants.items()}
        kernels = self.plan.kernels
        self._chunk_steps = functools.lru_cache(64)(
            lambda rows: min(k.steps(rows) for k in kernels)
        )
        identity = recurrence.digest, options._replace(wanted=None), wanted is None or self._wanted
        kernel = functools.partial(ScanKernel, hardware=hardware, identity=identity)
        self._forward = kernel(self.plan.forward)
        self._backward = self.plan.backward and kernel(self.plan.backward)

    def prepare(self, parameters: Mapping[str, Array]) -> Any:
        return self._forward.prepare(
            {n: _dense(a) for n, a in parameters.items()} | self._constants
        )

    def forward(
        self,
        sweep: Sweep,
        arrays: Mapping[str, Array],
        threads: Threads | None = None,
        prepared: Any = None,
        tape: list[Array] | None = None,
    ) -> tuple[dict[str, Array], list[Array]]:
        view, chunks = _RunOrder(sweep), self._chunks(sweep)
        ports = self._read(view, arrays, self._forward)
        outputs = {
            name: self._new(sweep, Op.INPUT, width, view.is_ragged)
            for name, width in self._outputs.items()
        }
        ports |= {name: view.in_time(array) for name, array in outputs.items()}
        for name, copies in self._states.items():
            ports[name] = self._carried(sweep, name, view.sorted(arrays[name], 0), copies)
        shapes = self.tape_shapes(sweep) if self.plan.tape_widths else []
        tape = tape or [memory.lease("the tape", shape, self._dtype) for shape in shapes]
        for name, array in zip(self.plan.tape_widths, tape, strict=True):
            ports[name] = array
            if view.is_ragged:  # a hook on saved tensors may read every element
                array.fill(0)
        if guarded := plan.FAULTS in self.plan.forward.ports:
            ports[plan.FAULTS] = np.zeros(1, self._dtype)
        self._forward.run(
            chunks, sweep.rows, ports, (plan.FAULTS,) * guarded, threads or in_effect(), prepared
        )
        if guarded and ports[plan.FAULTS][0]:
            raise GuardFailed
        results = {name: view.unsorted(array, 1) for name, array in outputs.items()}
        for name in self._states:
            results[name] = view.unsorted(ports[name][:, : self._leaves[name].width], 0)
        return results, tape

    def tape_shapes(self, sweep: Sweep) -> list[tuple[int, int, int]]:
        steps = {plan.CHECKPOINTS: len(self._chunks(sweep)), plan.TAPE: sweep.steps}
        return [(steps[name], sweep.rows, width) for name, width in self.plan.tape_widths.items()]

    def backward(
        self,
        sweep: Sweep,
        arrays: Mapping[str, Array],
        tape: list[Array],
        gradients: Mapping[str, Array],
        threads: Threads | None = None,
    ) -> dict[str, Array]:
        assert self._backward and [array.shape for array in tape] == self.tape_shapes(sweep)
        view = _RunOrder(sweep)
        ports = self._read(view, arrays, self._backward)
        ports |= dict(zip(self.plan.tape_widths, map(_dense, tape), strict=True))
        for name, width in self._outputs.items():
            if name in gradients:
                ports[gradient_port(name)] = view.in_time(_dense(view.sorted(gradients[name], 1)))
            else:
                zeros = np.zeros(width, self._dtype)
                ports[gradient_port(name)] = np.broadcast_to(
                    zeros, (sweep.steps, sweep.rows, width)
                )
        for name in self._states:
            given = view.sorted(gradients[name], 0) if name in gradients else None
            ports[gradient_port(name)] = self._carried(sweep, name, given, 1)
        results = {}
        for name in self._wanted:
            node = self._leaves[name]
            clear = view.is_ragged or name not in self.plan.overwritten
            results[name] = array = self._new(sweep, node.op, node.width, clear)
            ports[gradient_port(name)] = view.in_time(array) if node.op is Op.INPUT else array
        sums = tuple(gradient_port(n) for n in self._wanted if n not in self.plan.overwritten)
        self._backward.run(self._chunks(sweep), sweep.rows, ports, sums, threads or in_effect())
        for name, copies in self._states.items():
            array = ports[gradient_port(name)]
            results[name] = (
                array
                if copies == 1
                else array.reshape(sweep.rows, copies, self._leaves[name].width).sum(1)
            )
        return {n: a if a.ndim == 1 else view.unsorted(a, a.ndim - 2) for n, a in results.items()}

    def _chunks(self, sweep: Sweep) -> Array:
        """They do not depend on the threads, so that any run can use any other's checkpoints."""
        return chunks_of(sweep, self._chunk_steps(sweep.rows))

    def _read(
        self, view: _RunOrder, arrays: Mapping[str, Array], kernel: ScanKernel
    ) -> dict[str, Array]:
        ports = dict(self._constants)
        for name, node in self._leaves.items():
            if node.op is not Op.STATE and name in kernel.plan.ports:
                array = arrays[name]
                array = _dense(
                    array if node.op is Op.VECTOR else view.sorted(array, array.ndim - 2)
                )
                ports[name] = view.in_time(array) if node.op is Op.INPUT else array
        return ports

    def _new(self, sweep: Sweep, op: Op, width: int, clear: bool) -> Array:
        shape = (sweep.steps, sweep.rows, width)[{Op.INPUT: 0, Op.VECTOR: 2}.get(op, 1) :]
        small = 0 < math.prod(shape) * self._dtype.itemsize < memory.WORTH_LEASING
        array = (
            np.empty(shape, self._dtype) if small else memory.lease("a result", shape, self._dtype)
        )
        if clear:
            array.fill(0)
        return array

    def _carried(self, sweep: Sweep, name: str, start: Array | None, filled: int) -> Array:
        """A state's port, with `start` in the first `filled` of its copies, and zeros elsewhere."""
        width, copies = self._leaves[name].width, self._states[name]
        if copies == 1 and start is not None and start.nbytes < memory.WORTH_LEASING:
            return start.copy()
        port = self._new(sweep, Op.STATE, width * copies, start is None or filled < copies)
        for k in range(filled if start is not None else 0):
            port[:, k * width : (k + 1) * width] = start
        return port


class _RunOrder:
    """The kernels' order: the longest rows first, and the steps as they are taken."""

    def __init__(self, sweep: Sweep) -> None:
        lengths, self._reverse = sweep.lengths, sweep.reverse
        self.is_ragged, self._order = lengths is not None, None
        if lengths is not None and (lengths[1:] > lengths[:-1]).any():
            self._order = np.argsort(-lengths, kind="stable")

    def in_time(self, array: Array) -> Array:
        return array[::-1] if self._reverse else array

    def sorted(self, array: Array, axis: int) -> Array:
        return array if self._order is None else array.take(self._order, axis)

    def unsorted(self, array: Array, axis: int) -> Array:
        return array if self._order is None else array.take(np.argsort(self._order), axis)


def _dense(array: Array) -> Array:
    """With each record's elements side by side."""
    if array.flags.aligned and (array.shape[-1] == 1 or array.strides[-1] == array.itemsize):
        return array
    repeats = tuple(slice(None if stride else 1) for stride in array.strides[:-1])
    return np.broadcast_to(array[repeats].copy(), array.shape)
