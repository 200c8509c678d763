"""A schedule on the CPU: plans each call, finds its memory, and hands it to native code."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from recurra.backends.cpu import abi, plan
from recurra.backends.cpu.hardware import Hardware, host
from recurra.backends.cpu.kernel.prepacking import pack_quantized
from recurra.backends.cpu.kernel.work_sharing import COUNTER_BYTES
from recurra.backends.cpu.runtime import tape_header
from recurra.backends.cpu.runtime.bound import bound
from recurra.backends.cpu.runtime.kernel_table import KernelTable, tape_width
from recurra.backends.cpu.runtime.launch import Launch, packing_header
from recurra.backends.cpu.runtime.process import runtime
from recurra.backends.interface import Buffers, Choice, bound_run
from recurra.base import memory
from recurra.base.threads import Threads, in_effect
from recurra.graph.operations import Op
from recurra.stack.schedule import (
    RESET,
    TAPE,
    WORKSPACE,
    Array,
    Extent,
    Schedule,
    final_port,
    initial_port,
)


class CpuProgram:
    """The `Program` of the cpu back end. Kernels are compiled when a call first needs them."""

    def __init__(
        self, schedule: Schedule, hardware: Hardware | None = None, algorithm: str = "auto"
    ) -> None:
        self._schedule, self._hardware, self._algorithm = schedule, hardware or host(), algorithm
        self._runtime = runtime()
        self._variants: dict[tuple[bool, int, bool], KernelTable] = {}
        self._launch = functools.lru_cache(maxsize=64)(self._new_launch)
        steps = [one.step for one in schedule.passes]
        products = [node for step in steps for node in step.nodes if node.op is Op.PRODUCT]
        self._in_place_records = -1
        if products and not any(p.attr.transposed for p in products):
            depth = sum(p.width * p.args[0].width for p in products) // sum(
                p.width for p in products
            )
            lanes = self._hardware.isa.vector_bytes // np.dtype(schedule.dtype).itemsize
            self._in_place_records = plan.in_place_records(depth, lanes)
        taped, one = any(step.tape for step in steps), schedule.passes[0]
        forward = one.descending == one.reverse and bool(one.step.carries)
        self._tape_width = tape_width(schedule, self._hardware) if taped else 0
        self._starts_tape, self._follows_tape = taped and forward, taped and not forward

    def pack(self, weights: Mapping[str, Array]) -> Array:
        tables = self.tables()
        packed = memory.aligned("the packed weights", tables.packed_bytes)
        packed.fill(0)  # its padding may be exported
        unused = [None] * (len(abi.Fixed) - 2 + len(tables.buffers))
        parameters = [weights[name] for name in tables.weights]
        self._runtime.run(packing_header(tables), None, packed, *unused, *parameters)
        for one, layout, start in zip(
            self._schedule.passes, tables.layouts, tables.packed_offsets, strict=True
        ):
            own = {name: weights[name + one.suffix] for name in layout.parameters}
            pack_quantized(layout, own, packed[start:])
        return packed

    def tape_size(self, extent: Extent) -> int:
        return abi.TAPE_HEADER + extent.total * self._tape_width

    def workspace_size(
        self, extent: Extent, threads: Threads | None = None, packed: bool = True
    ) -> int:
        count = (threads or in_effect()).count
        itemsize, spares = np.dtype(self._schedule.dtype).itemsize, self._schedule.spares
        sizes = [math.prod(extent.shape(width)) * itemsize for width in spares.values()]
        tables = self.tables()  # kernels that read weights in place need no more
        one_row = self.tables(few_rows=not packed and self._has_few_rows(extent.steps, 1))
        stride = max(tables.scratch_stride, one_row.scratch_stride)
        threads_bytes = count * stride + (count - 1) * tables.partial_bytes
        sizes.append(COUNTER_BYTES + threads_bytes + (0 if packed else tables.transient_bytes))
        return sum(size + memory.ALIGNMENT for size in sizes)

    def explain(self, extent: Extent, threads: Threads | None = None) -> Choice:
        count = (threads or in_effect()).count
        task, size = self.tables().problem, (extent.steps, extent.batch, count)
        chosen = plan.plan(task, self._hardware, *size, algorithm=self._algorithm)
        return plan.explained(chosen, task, self._hardware, self._algorithm)

    def run(
        self,
        extent: Extent,
        buffers: Buffers,
        weights: Any,
        gradients: Mapping[str, Array] | None = None,
        threads: Threads | None = None,
    ) -> None:
        steps, batch, lengths, offsets, seed, span = extent
        tape: Any = buffers.get(TAPE)
        if not batch:
            if self._starts_tape:
                tape_header.write(tape, 1)
            return
        slices = tape_header.read(tape) if self._follows_tape else 0
        first, last = span or (0, steps)
        order, total = None, (last - first) * batch
        if lengths is not None:
            order = np.argsort(-lengths, kind="stable")
            total = int((lengths.clip(first, last) - first).sum()) if tape is not None else total
        if self._schedule.weight_dtype and not isinstance(weights, np.ndarray):
            weights = self.pack(weights)
        live = not isinstance(weights, np.ndarray)
        given = buffers.get(WORKSPACE)
        arena = None if given is None else memory.Arena(given)
        threads = threads or in_effect()
        chosen = self._launch((steps, batch, total), (first, last), seed, threads, live, slices)
        tables = chosen.tables
        if self._starts_tape:
            tape_header.write(tape, chosen.plan.slices)
        if self._schedule.spares:
            buffers = self._spares(extent, buffers, arena) | dict(buffers)

        block = partials = None
        if arena or not chosen.shared:
            size = chosen.memory_bytes
            block = arena.take(size) if arena else memory.scratch.borrow("the scratch memory", size)
            scratch, room = chosen.carved(block)
            if chosen.partial_bytes:
                partials = chosen.partials(block, self._schedule.dtype)
        else:
            scratch, room = chosen.shared
        packed = room if live else weights
        fixed = scratch, packed, order, lengths, offsets, buffers.get(RESET), tape, partials
        parameters = [weights[name] if live else None for name in tables.weights]
        if gradients:
            parameters += [gradients[name] for name in tables.gradients]
        self._runtime.ensure_threads(chosen.own_threads)
        if chosen.plan.in_pieces:  # between the pieces, Python can answer Ctrl-C
            arrays = [[*map(own.get, tables.buffers)] for own in self._carrying(buffers, batch)]
            for header, resumes in chosen.pieces(lengths):
                self._runtime.run(header, *fixed, *arrays[resumes], *parameters)
        else:
            self._runtime.run(chosen.header, *fixed, *map(buffers.get, tables.buffers), *parameters)
        if partials is not None and gradients:
            for name, start in tables.partial_offsets.items():
                flat = gradients[name].reshape(-1)
                for partial in partials:
                    flat += partial[start : start + len(flat)]
        if block is not None and arena is None:
            memory.scratch.give_back(block)

    def bind(
        self,
        extent: Extent,
        ports: Sequence[str],
        weights: Any = None,
        threads: Threads | None = None,
    ) -> Callable[..., object]:
        steps, batch, lengths, _, seed, span = extent
        live, schedule = weights is None, self._schedule

        def launch(threads: Threads) -> Launch:
            return self._launch((steps, batch, steps * batch), (0, steps), seed, threads, live, 0)

        more = schedule.spares or self._tape_width or (live and schedule.weight_dtype)
        plain = batch and lengths is None and span is None and not more
        fast = bound(launch, ports, weights, threads) if plain else None
        return fast or bound_run(self, extent, ports, weights, threads)

    def launch(self, steps: int, batch: int, threads: Threads) -> Launch:
        """The plan of a call with packed weights. It also holds for more steps and rows."""
        return self._new_launch((steps, batch, steps * batch), (0, steps), 0, threads, False, 0)

    def tables(
        self, in_place: bool = False, batch: int = abi.GROUP_ROWS, few_rows: bool = False
    ) -> KernelTable:
        dynamic = self._algorithm == "persistent_dynamic"
        key = in_place, min(batch, abi.GROUP_ROWS) if dynamic else abi.GROUP_ROWS, few_rows
        if key not in self._variants:
            splits = self._algorithm.startswith("persistent") or None
            choices = {"in_place": in_place, "rows": key[1], "splits": splits, "few_rows": few_rows}
            self._variants.setdefault(key, KernelTable(self._schedule, self._hardware, **choices))
        return self._variants[key]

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
        in_place = live and shape[2] <= self._in_place_records
        rest = shape, span, seed, threads, live, slices, self._algorithm
        tables = self.tables(in_place, shape[1], live and self._has_few_rows(*shape[:2]))
        return Launch(tables, self._hardware, *rest)

    def _has_few_rows(self, steps: int, batch: int) -> bool:
        """Whether weights that are packed for one such call get a format of their own."""
        rounds = self._schedule.matmul_precision != "highest" or self._hardware.isa.splits_float32
        return rounds and not self._schedule.weight_dtype and plan.waits_for_weights(steps, batch)

    def _spares(
        self, extent: Extent, buffers: Buffers, arena: memory.Arena | None
    ) -> dict[str, Array | None]:
        allocate = arena.allocate if arena else memory.allocate
        return {
            name: allocate("a layer's output", extent.shape(width), self._schedule.dtype)
            for name, width in self._schedule.spares.items()
            if name not in buffers
        }

    def _carrying(self, buffers: Buffers, batch: int) -> tuple[Buffers, Buffers]:
        """The buffers of a pass's first piece, and of those that go on from its final state."""
        passes, first, resumed = self._schedule.passes, dict(buffers), dict(buffers)
        for name, width in passes[0].state_widths().items():
            if (state := buffers.get(final_port(name))) is None:
                shape = max(one.index for one in passes) + 1, batch, width
                state = memory.allocate("the state", shape, self._schedule.dtype)
            first[final_port(name)] = state
            resumed[initial_port(name)] = resumed[final_port(name)] = state
        return first, resumed
