"""A schedule on the CPU: plans each call, finds its memory, and hands it to native code."""

from __future__ import annotations

import functools
import itertools
import logging
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from recurra import threads as setting
from recurra.backend import Buffers
from recurra.cpu import abi, memory, plan, team
from recurra.cpu.hardware import Hardware, host
from recurra.cpu.kernels import Tables, tape_width
from recurra.cpu.runtime import runtime
from recurra.limits import MAX_THREADS, allocate
from recurra.schedule import RESET, TAPE, Array, Extent, Schedule, final_port, initial_port
from recurra.threads import Threads

logger = logging.getLogger("recurra")
_UNBOUND: Any = (Threads(0), None)
_HAS_GIL = not hasattr(sys, "_is_gil_enabled") or sys._is_gil_enabled()
_scratch_under_gil = memory.Workspace("the scratch memory")  # calls that hold it never overlap
_scratch = memory.Workspace("the scratch memory")
_transient = memory.Workspace("the packed weights")
_partials = memory.Workspace("the threads' gradients")


class _Prepared(NamedTuple):
    tables: Tables
    plan: plan.Plan
    fields: dict[str, int]
    header: bytes
    scratch_bytes: int
    own_threads: int


class Program:
    """Kernels are compiled when a call first needs them."""

    def __init__(self, schedule: Schedule, hardware: Hardware | None = None) -> None:
        self._schedule, self._hardware = schedule, hardware or host()
        self._runtime = runtime()
        self._variants: dict[bool, Tables] = {}
        self._prepare = functools.lru_cache(maxsize=64)(self._prepared)
        steps = [one.step for one in schedule.passes]
        products = [node for step in steps for node in step.nodes if node.op == "product"]
        self._may_read_in_place = bool(products) and not any(p.attr.transposed for p in products)
        taped, one = any(step.tape for step in steps), schedule.passes[0]
        forward = one.descending == one.reverse and bool(one.step.carries)
        self._starts_tape, self._follows_tape = taped and forward, taped and not forward

    def pack(self, weights: Mapping[str, Array]) -> Array:
        tables = self._tables(False)
        packed = memory.aligned("the packed weights", tables.packed_bytes)
        header = abi.Call.encode(
            **self._prepare(0, 0, 0, None, 0, Threads(1), False, 0).fields | {"packs": 1}
        )
        unused = [None] * (len(abi.Fixed) - 2 + len(tables.buffers))
        self._runtime.run(header, None, packed, *unused, *map(weights.__getitem__, tables.weights))
        return packed

    def tape_size(self, total: int) -> int:
        return abi.TAPE_HEADER + total * self._tape_width

    @functools.cached_property
    def _tape_width(self) -> int:
        return tape_width(self._schedule, self._hardware)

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
        ready = self._prepare(steps, batch, total, span, seed, threads, live, slices)
        tables, slices = ready.tables, ready.plan.slices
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
            _scratch.take(ready.scratch_bytes),
            _transient.take(tables.transient_bytes) if live else weights,
            *(order, lengths, offsets, buffers.get(RESET), tape, partials),
        )
        parameters = [weights[name] if live else None for name in tables.weights]
        if gradients:
            parameters += [gradients[name] for name in tables.gradients]
        self._runtime.ensure_threads(ready.own_threads)
        if ready.plan.steps_per_return:
            self._run_in_pieces(ready, fixed, buffers, parameters)
        else:
            self._runtime.run(ready.header, *fixed, *map(buffers.get, tables.buffers), *parameters)
        if partials is not None and gradients:
            for name, start in tables.partial_offsets.items():
                flat = gradients[name].reshape(-1)
                for partial in partials:
                    flat += partial[start : start + len(flat)]

    def bind(self, extent: Extent, ports: Sequence[str], weights: Any) -> Callable[..., object]:
        """Python's share of a call can be larger than the arithmetic; these shortcuts trim it."""
        tables, (steps, batch) = self._tables(False), extent[:2]

        def prepared(threads: Threads) -> _Prepared:
            return self._prepare(steps, batch, steps * batch, None, 0, threads, False, 0)

        def general(*arrays: Array | None) -> None:
            self.run(extent, dict(zip(ports, arrays, strict=True)), weights)

        ready = prepared(Threads(MAX_THREADS))
        if list(ports) != tables.buffers or ready.plan.steps_per_return:
            return general
        run, unused = self._runtime.run, [None] * (len(abi.Fixed) - 2)
        if ready.plan.threads == 1 and not ready.plan.releases_gil and _HAS_GIL:
            scratch = _scratch_under_gil.take(ready.scratch_bytes)
            return functools.partial(run, ready.header, scratch, weights, *unused)
        local = threading.local()  # each caller has its own scratch

        def call(*arrays: Array | None) -> object:
            threads, bound = getattr(local, "bound", _UNBOUND)
            if threads is setting.current:
                return bound(*arrays)
            ready = prepared(setting.current or setting.default())
            self._runtime.ensure_threads(ready.own_threads)
            fixed = ready.header, _scratch.take(ready.scratch_bytes), weights, *unused
            local.bound = setting.current, functools.partial(run, *fixed)
            return call(*arrays)

        return call

    def _tables(self, in_place: bool) -> Tables:
        if in_place not in self._variants:
            self._variants.setdefault(in_place, Tables(self._schedule, self._hardware, in_place))
        return self._variants[in_place]

    def _prepared(
        self,
        steps: int,
        batch: int,
        total: int,
        span: tuple[int, int] | None,
        seed: int,
        threads: Threads,
        live: bool,
        slices: int,
    ) -> _Prepared:
        first, last = span or (0, steps)
        tables = self._tables(live and self._may_read_in_place and total <= plan.IN_PLACE_STEPS)
        chosen = plan.plan(
            tables.problem, self._hardware, last - first, batch, threads.count, slices
        )
        logger.debug("%d steps of %d rows: %s", last - first, batch, chosen)
        parallel, thread_number = threads.host or (0, 0)
        fields = {
            "passes": tables.address,
            "pass_count": tables.problem.passes,
            "packs": live,
            "transient": live,
            "scratch_stride": tables.scratch_stride,
            "partial_stride": tables.partial_size,
            "steps": steps,
            "batch": batch,
            "total": total,
            "span_start": first,
            "span_stop": last,
            "start": first,
            "stop": last,
            "turns": 1,
            "seed": seed,
            "threads": chosen.threads,
            "split": chosen.split,
            "slices": chosen.slices,
            "releases_gil": chosen.releases_gil,
            "parallel": parallel,
            "thread_number": thread_number,
        }
        areas = 1 if chosen.split == abi.Split.UNITS else chosen.threads
        scratch_bytes = team.COUNTER_BYTES + areas * tables.scratch_stride
        own_threads = 1 if threads.host else chosen.threads
        return _Prepared(
            tables, chosen, fields, abi.Call.encode(**fields), scratch_bytes, own_threads
        )

    def _spares(self, extent: Extent, buffers: Buffers) -> dict[str, Array | None]:
        return {
            name: allocate("a layer's output", extent.shape(width), self._schedule.dtype)
            for name, width in self._schedule.spares.items()
            if name not in buffers
        }

    def _run_in_pieces(
        self, ready: _Prepared, fixed: tuple[Any, ...], buffers: Buffers, parameters: list[Any]
    ) -> None:
        """Returns to Python between ranges of steps, so that it can answer Ctrl-C.

        The state goes from range to range through the final state's buffers. A pass that adds
        to its sibling's output starts only when that is complete.
        """
        fields, passes, size = ready.fields, self._schedule.passes, ready.plan.steps_per_return
        starts = range(fields["span_start"], fields["span_stop"], size)
        first, resumed = dict(buffers), dict(buffers)
        widths: dict[str, int] = {}
        for leaf, _, _ in passes[0].step.carries:
            widths[leaf.attr.name] = leaf.attr.offset + leaf.width
        for name, width in widths.items():
            if (state := buffers.get(final_port(name))) is None:
                shape = max(one.index for one in passes) + 1, fields["batch"], width
                state = allocate("the state", shape, self._schedule.dtype)
            first[final_port(name)] = resumed[final_port(name)] = resumed[initial_port(name)] = (
                state
            )

        problem = ready.tables.problem
        together = problem.siblings if problem.independent else 1
        for number, start in itertools.product(range(0, len(passes), together), starts):
            arrays = [*map((first if start == starts[0] else resumed).get, ready.tables.buffers)]
            piece = {
                "passes": fields["passes"] + number * len(abi.Pass.fields) * 8,
                "pass_count": together,
                "start": start,
                "stop": min(start + size, starts.stop),
                "turns": ready.plan.turns,
            }
            for turn in range(ready.plan.turns):
                header = abi.Call.encode(**fields | piece, turn=turn)
                self._runtime.run(header, *fixed, *arrays, *parameters)
