"""A schedule on the CPU: plans each call, finds its memory, and hands it to native code."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from recurra import threads as setting
from recurra.backend import Buffers
from recurra.cpu import abi, memory, plan
from recurra.cpu.hardware import Hardware, host
from recurra.cpu.kernels import Tables, tape_width
from recurra.cpu.launch import Launch, packing_header
from recurra.cpu.runtime import runtime
from recurra.limits import MAX_THREADS, allocate
from recurra.schedule import RESET, TAPE, Array, Extent, Schedule, final_port, initial_port
from recurra.threads import Threads

_UNBOUND: Any = (None, None, None)
_HAS_GIL = not hasattr(sys, "_is_gil_enabled") or sys._is_gil_enabled()
_scratch_under_gil = memory.Workspace("the scratch memory")  # calls that hold it never overlap
_scratch = memory.Workspace("the scratch memory")
_transient = memory.Workspace("the packed weights")
_partials = memory.Workspace("the threads' gradients")


class Program:
    """Kernels are compiled when a call first needs them."""

    def __init__(self, schedule: Schedule, hardware: Hardware | None = None) -> None:
        self._schedule, self._hardware = schedule, hardware or host()
        self._runtime = runtime()
        self._variants: dict[bool, Tables] = {}
        self._launch = functools.lru_cache(maxsize=64)(self._new_launch)
        steps = [one.step for one in schedule.passes]
        products = [node for step in steps for node in step.nodes if node.op == "product"]
        self._may_read_in_place = bool(products) and not any(p.attr.transposed for p in products)
        taped, one = any(step.tape for step in steps), schedule.passes[0]
        forward = one.descending == one.reverse and bool(one.step.carries)
        self._tape_width = tape_width(schedule, self._hardware) if taped else 0
        self._starts_tape, self._follows_tape = taped and forward, taped and not forward

    def pack(self, weights: Mapping[str, Array]) -> Array:
        tables = self._tables(False)
        packed = memory.aligned("the packed weights", tables.packed_bytes)
        unused = [None] * (len(abi.Fixed) - 2 + len(tables.buffers))
        parameters = [weights[name] for name in tables.weights]
        self._runtime.run(packing_header(tables), None, packed, *unused, *parameters)
        return packed

    def tape_size(self, total: int) -> int:
        return abi.TAPE_HEADER + total * self._tape_width

    def run(
        self,
        extent: Extent,
        buffers: Buffers,
        weights: Any,
        gradients: Mapping[str, Array] | None = None,
        threads: Threads | None = None,
    ) -> None:
        steps, batch, lengths, offsets, seed, span = extent
        if not batch:
            return
        tape: Any = buffers.get(TAPE)
        slices = min(max(int(tape[0]), 1), MAX_THREADS) if self._follows_tape else 0
        first, last = span or (0, steps)
        order, total = None, (last - first) * batch
        if lengths is not None:
            order = np.argsort(-lengths, kind="stable")
            total = int((lengths.clip(first, last) - first).sum()) if tape is not None else total
        live = not isinstance(weights, np.ndarray)
        threads = threads or setting.current or setting.default()
        chosen = self._launch((steps, batch, total), (first, last), seed, threads, live, slices)
        tables, slices = chosen.tables, chosen.plan.slices
        if self._starts_tape:
            tape[0] = slices
        if self._schedule.spares:
            buffers = self._spares(extent, buffers) | dict(buffers)

        partials = None
        if tables.gradients and slices > 1:
            dtype = np.dtype(self._schedule.dtype)
            size = (slices - 1) * tables.partial_size * dtype.itemsize
            partials = _partials.take(size)[:size].view(dtype).reshape(slices - 1, -1)
            partials.fill(0)
        fixed = (
            _scratch.take(chosen.scratch_bytes),
            _transient.take(tables.transient_bytes) if live else weights,
            *(order, lengths, offsets, buffers.get(RESET), tape, partials),
        )
        parameters = [weights[name] if live else None for name in tables.weights]
        if gradients:
            parameters += [gradients[name] for name in tables.gradients]
        self._runtime.ensure_threads(chosen.own_threads)
        if chosen.plan.steps_per_return:  # between the pieces, Python can answer Ctrl-C
            arrays = [[*map(own.get, tables.buffers)] for own in self._carrying(buffers, batch)]
            for header, resumes in chosen.pieces():
                self._runtime.run(header, *fixed, *arrays[resumes], *parameters)
        else:
            self._runtime.run(chosen.header, *fixed, *map(buffers.get, tables.buffers), *parameters)
        if partials is not None and gradients:
            for name, start in tables.partial_offsets.items():
                flat = gradients[name].reshape(-1)
                for partial in partials:
                    flat += partial[start : start + len(flat)]

    def bind(self, extent: Extent, ports: Sequence[str], weights: Any) -> Callable[..., object]:
        """Python's share of a call can be larger than the arithmetic; these shortcuts trim it."""
        tables, (steps, batch) = self._tables(False), extent[:2]

        def launch(threads: Threads) -> Launch:
            return self._launch((steps, batch, steps * batch), (0, steps), 0, threads, False, 0)

        def general(*arrays: Array | None) -> None:
            self.run(extent, dict(zip(ports, arrays, strict=True)), weights)

        chosen = launch(Threads(MAX_THREADS))
        if list(ports) != tables.buffers or chosen.plan.steps_per_return:
            return general
        run, unused = self._runtime.run, [None] * (len(abi.Fixed) - 2)
        if chosen.plan.threads == 1 and not chosen.plan.releases_gil and _HAS_GIL:
            scratch = _scratch_under_gil.take(chosen.scratch_bytes)
            return functools.partial(run, chosen.header, scratch, weights, *unused)
        local = threading.local()  # each caller has its own scratch

        def call(*arrays: Array | None) -> object:
            threads, pool, bound = getattr(local, "bound", _UNBOUND)
            if threads is setting.current and pool is self._runtime.lock:  # a fork renews the lock
                return bound(*arrays)
            chosen = launch(setting.current or setting.default())
            self._runtime.ensure_threads(chosen.own_threads)
            fixed = chosen.header, _scratch.take(chosen.scratch_bytes), weights, *unused
            bound = functools.partial(run, *fixed)
            local.bound = setting.current, self._runtime.lock, bound
            return bound(*arrays)

        return call

    def _tables(self, in_place: bool) -> Tables:
        if in_place not in self._variants:
            self._variants.setdefault(in_place, Tables(self._schedule, self._hardware, in_place))
        return self._variants[in_place]

    def _new_launch(
        self,
        shape: tuple[int, int, int],
        span: tuple[int, int],
        seed: int,
        threads: Threads,
        live: bool,
        slices: int,
    ) -> Launch:
        """`shape` is the steps, the rows, and the steps of all rows together."""
        tables = self._tables(live and self._may_read_in_place and shape[2] <= plan.IN_PLACE_STEPS)
        return Launch(tables, self._hardware, shape, span, seed, threads, live, slices)

    def _spares(self, extent: Extent, buffers: Buffers) -> dict[str, Array | None]:
        return {
            name: allocate("a layer's output", extent.shape(width), self._schedule.dtype)
            for name, width in self._schedule.spares.items()
            if name not in buffers
        }

    def _carrying(self, buffers: Buffers, batch: int) -> tuple[Buffers, Buffers]:
        """The buffers of a pass's first piece, and of those that go on from its final state."""
        passes, first, resumed = self._schedule.passes, dict(buffers), dict(buffers)
        leaves = [carry.leaf for carry in passes[0].step.carries]
        for name, width in {a.attr.name: a.attr.offset + a.width for a in leaves}.items():
            if (state := buffers.get(final_port(name))) is None:
                shape = max(one.index for one in passes) + 1, batch, width
                state = allocate("the state", shape, self._schedule.dtype)
            first[final_port(name)] = state
            resumed[initial_port(name)] = resumed[final_port(name)] = state
        return first, resumed
