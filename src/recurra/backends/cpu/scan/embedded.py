"""A recurrence's kernel inside another module: one row on one thread, with no runtime.

It allocates nothing and imports nothing, so it serves C libraries and whole compiled models. Its
caller sets the floating-point mode.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from recurra.backends.cpu import hardware
from recurra.backends.cpu.scan import plan
from recurra.backends.cpu.scan.buffers import Space
from recurra.backends.cpu.scan.halves import holds
from recurra.backends.cpu.scan.kernel import TileCode
from recurra.backends.cpu.scan.launch import ScanKernel
from recurra.backends.cpu.scan.nest_code import Number
from recurra.base.checks import Array
from recurra.graph.axes.recurrence import Recurrence
from recurra.graph.operations import Op
from recurra.jit.flow import Module, loop
from recurra.jit.ir import I64, IrValue, Pointer, at_most, coerce


class EmbeddedScan:
    """`parameters` has the VECTOR leaves, which are fixed for good.

    `weights` holds all that the code reads of them. `scratch_bytes` is what it needs to work in.
    Both should start on a cache line. A float32 matrix that the 16-bit `weight_dtype` holds exactly
    is stored in it.
    """

    def __init__(
        self,
        recurrence: Recurrence,
        dtype: str,
        machine: hardware.Hardware,
        parameters: Mapping[str, Array],
        one_step: bool = False,
        weight_dtype: str | None = None,
    ) -> None:
        held = (n for n, a in parameters.items() if weight_dtype and holds(weight_dtype, a))
        narrow = tuple((name, str(weight_dtype)) for name in held)
        self.options = options = plan.Options(dtype, None, one_step, True, narrow)
        self._whole = plan.plan(recurrence, machine, options)
        self._plan, self._itemsize = self._whole.forward, np.dtype(dtype).itemsize
        self._tiles = math.prod(self._plan.tile_counts)
        given = {**parameters, **self._whole.constants}
        arrays = {name: np.ascontiguousarray(a, dtype).reshape(-1) for name, a in given.items()}
        parts = [b""]
        if self._plan.packed_size:  # packed for the target, by code that runs on the host
            packer = machine._replace(target=hardware.host().target)
            kernel = ScanKernel(
                self._plan, packer, (recurrence.digest, options), prepares_only=True
            )
            parts = [kernel.prepare(arrays).tobytes()]
        read = (a.buffer for loops in self._plan.sections.running for a in loops.addresses)
        self._starts = {}
        for name in dict.fromkeys(b.port for b in read if b.space is Space.PORT):
            if name in arrays:
                self._starts[name] = sum(map(len, parts))
                parts.append(arrays[name].tobytes())
        self.weights = b"".join(parts)
        self.scratch_bytes = self._plan.scratch_size * self._itemsize
        self.may_fail = plan.FAULTS in self._plan.ports
        self._repeated: dict[str, tuple[int, int, int]] = {}  # (start in scratch, width, copies)
        for name, node in recurrence.leaves.items():
            if node.op is Op.STATE and (copies := self._whole.copies(name)) > 1:
                self._repeated[name] = self.scratch_bytes, node.width, copies
                self.scratch_bytes += copies * node.width * self._itemsize

    def emit(
        self,
        module: Module,
        weights: IrValue,
        scratch: IrValue,
        arrays: Mapping[str, tuple[IrValue, Number]],
        steps: Number = 1,
        faults: IrValue | None = None,
    ) -> None:
        """Writes a run of `steps` steps into the function that is being defined.

        `arrays` has each output and each leaf that is no VECTOR: an address, and the elements from
        one step to the next, which may be negative. A state is updated where it lies, and nothing
        else may overlap. If `may_fail`, the number at `faults` grows when a guard fails.
        """
        places = dict(arrays) | {n: (Pointer(weights) + at, 0) for n, at in self._starts.items()}
        if self.may_fail:
            assert faults is not None
            places[plan.FAULTS] = faults, 0
        for name, (start, width, copies) in self._repeated.items():
            places[name] = Pointer(scratch) + start, 0
            with loop(0, copies * width * self._itemsize) as k:
                Pointer(places[name][0])[k] = Pointer(arrays[name][0])[k % (width * self._itemsize)]
        with loop(0, self._tiles) as tile:
            code = TileCode(
                module,
                self._plan,
                tile,
                weights,
                scratch,
                lambda n: (*places.get(n, (weights, 0)), 0),
            )
            code.select_rows(0, 1)
            code.run(self._plan.sections.enter)
            most = self._plan.records
            with loop(0, steps, most) as first:
                short = isinstance(steps, int) and steps <= most
                length = steps if short else at_most(coerce(I64, steps) - first, most)
                code.run_chunk(0, first, length)
            code.run(self._plan.sections.leave)
        for name, (_, width, _) in self._repeated.items():
            with loop(0, width * self._itemsize) as k:
                Pointer(arrays[name][0])[k] = Pointer(places[name][0])[k]
