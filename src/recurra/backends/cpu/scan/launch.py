"""Divides a call of a compiled kernel among chunks and threads, and starts it."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from recurra.backends.cpu import abi
from recurra.backends.cpu.hardware import Hardware
from recurra.backends.cpu.kernel.work_sharing import COUNTER_BYTES
from recurra.backends.cpu.runtime.process import runtime
from recurra.backends.cpu.scan import kernel
from recurra.backends.cpu.scan.memory import KernelPlan
from recurra.backends.scan_interface import Sweep
from recurra.base import memory
from recurra.base.caching import cached_property
from recurra.base.checks import Array
from recurra.base.limits import require_memory
from recurra.base.threads import OpenMP, Threads
from recurra.jit.library import JitLibrary

_THREAD_CYCLES = 40_000  # the least work that pays for one more thread
_GIL_CYCLES = 100_000  # ... or for releasing the GIL
_PIECE_CYCLES = 400_000_000  # of one native call; between them, Python can answer Ctrl-C
_UNUSED = (None,) * (len(abi.Fixed) - 2)


def chunks_of(sweep: Sweep, most: int) -> Array:
    """A `kernel.Chunk` for each run of up to `most` steps in which no row starts or ends."""
    if sweep.lengths is None:
        return _even_chunks(sweep.steps, sweep.rows, most)
    lengths = np.sort(sweep.lengths)
    edges = np.union1d(np.arange(0, lengths.max(initial=0), most), lengths)
    starts, steps = edges[:-1], np.diff(edges)
    rows = len(lengths) - np.searchsorted(lengths, starts, "right")
    if sweep.reverse:
        starts, steps, rows = (sweep.steps - edges[1:])[::-1], steps[::-1], rows[::-1]
    return np.stack([starts, steps, rows], 1).astype(np.int64)


@functools.lru_cache(maxsize=64)
def _even_chunks(steps: int, rows: int, most: int) -> Array:
    require_memory(f"the schedule of {steps:,} steps", 64 * (steps // most))
    starts = np.arange(0, steps, most, dtype=np.int64)
    return np.stack([starts, np.minimum(steps - starts, most), np.full_like(starts, rows)], 1)


class ScanKernel:
    """`repr(identity)` must settle the plan, given the hardware."""

    def __init__(
        self, plan: KernelPlan, hardware: Hardware, identity: object, prepares_only: bool = False
    ) -> None:
        self.plan, self._hardware, self._identity = plan, hardware, (identity, prepares_only)
        self._prepares_only = prepares_only
        self._division = functools.lru_cache(maxsize=64)(self._divide)
        self._tiles, itemsize = math.prod(plan.tile_counts), plan.sections.planner.itemsize
        self._scratch_bytes = plan.scratch_size * itemsize // 4096 * 4096 + 8192
        self._packed_bytes = self._tiles * plan.packed_size * itemsize
        self._descending = plan.sections.time_loops[-1].descending

    @cached_property
    def _pass(self) -> tuple[JitLibrary, Array]:
        hardware, kind = self._hardware, "backward" if self._descending else "forward"
        label = (
            f"a {kind} {hardware.isa.name} kernel of {len(self.plan.sections.running)} loop nests"
        )
        identity = kind, self._identity, hardware.isa, hardware.l2_bytes
        code = functools.partial(kernel.generate, self.plan, self._prepares_only)
        library = JitLibrary(label, identity, hardware.target, code, kernel.ENTRIES)
        return library, np.frombuffer(
            abi.PassRecord.encode(**library.addresses, siblings=1), np.uint64
        )

    def _header(self, slices: int, threads: Threads, packs: bool, releases_gil: bool) -> bytes:
        host = threads.host or OpenMP(0, 0)
        return abi.Call.encode(
            passes=self._pass[1].ctypes.data,
            pass_count=1,
            packs=packs,
            scratch_stride=self._scratch_bytes,
            batch=slices,
            turns=1,
            threads=max(slices, 1),
            slices=max(slices, 1),
            releases_gil=releases_gil,
            parallel=host.parallel,
            thread_number=host.thread_number,
            host_threads=max(host.size, threads.count),
        )

    def prepare(self, ports: Mapping[str, Array]) -> Array:
        packed = memory.aligned("the packed parameters", self._packed_bytes)
        packed.fill(0)  # its padding may be exported
        job = np.zeros(len(kernel.Job.fields) + len(self.plan.ports), np.int64)
        arrays = map(ports.get, self.plan.ports)
        runtime().run(
            self._header(0, Threads(1), True, False), None, packed, *_UNUSED, job, None, *arrays
        )
        return packed

    def run(
        self,
        chunks: Array,
        rows: int,
        ports: Mapping[str, Array],
        sums: tuple[str, ...],
        threads: Threads,
        prepared: Array | None = None,
    ) -> None:
        """`sums` names the ports that are added to."""
        if not rows or not len(chunks):
            return
        start, steps, _ = chunks[-1].tolist()
        packs = prepared is None and bool(self._packed_bytes)
        slices, shared, pieces = self._division(
            start + steps, len(chunks), rows, sums, threads, packs
        )
        partials = {}  # a copy for each slice, end to end, of the sums that slices would share
        for name in shared:
            first, *rest = ports[name].shape
            partials[name] = memory.lease("the sums", (slices * first, *rest), ports[name].dtype)
            partials[name].fill(0)
        own_bytes = COUNTER_BYTES + slices * self._scratch_bytes
        block = memory.scratch.borrow("the scratch memory", own_bytes + packs * self._packed_bytes)
        packed = block[own_bytes:] if prepared is None else prepared
        native, arrays = runtime(), [partials.get(name, ports[name]) for name in self.plan.ports]
        native.ensure_threads(1 if threads.host else slices)
        for header, job in pieces:
            if partials:
                apart = [ports[name].size * (name in partials) for name in self.plan.ports]
                job = np.append(job[: len(kernel.Job.fields)], apart)
            native.run(header, block[:own_bytes], packed, *_UNUSED, job, chunks, *arrays)
        memory.scratch.give_back(block)
        for name, copies in partials.items():
            np.sum(copies.reshape(slices, *ports[name].shape), 0, out=ports[name])

    def _divide(
        self, steps: int, chunks: int, rows: int, sums: Sequence[str], threads: Threads, packs: bool
    ) -> tuple[int, list[str], list[tuple[bytes, Array]]]:
        """The slices; the sums that they would share; a header and a job for each native call."""
        plan = self.plan
        cycles = (plan.step_cycles * steps + plan.entry_cycles) * rows * self._tiles
        most = int(min(threads.count, 1 + cycles // _THREAD_CYCLES))
        group_rows = plan.rows
        if not plan.sections.planner.row_lanes:  # equal groups, and the same number for each thread
            groups, multiple = -(-rows // plan.rows), most // math.gcd(most, self._tiles)
            group_rows = -(-rows // (-(-groups // multiple) * multiple))
        groups = -(-rows // group_rows)
        slices = min(most, groups * self._tiles)
        shared = [n for n in sums if n in plan.ports and self._is_shared(n, groups, slices)]
        length, pieces = max(int(chunks * slices * _PIECE_CYCLES / max(cycles, 1)), 1), []
        for number, start in enumerate(range(0, chunks, length)[:: -1 if self._descending else 1]):
            job = groups, group_rows, start, min(start + length, chunks), *[0] * len(plan.ports)
            header = self._header(slices, threads, packs and not number, cycles > _GIL_CYCLES)
            pieces.append((header, np.array(job, np.int64)))
        return slices, shared, pieces

    def _is_shared(self, port: str, groups: int, slices: int) -> bool:
        """Whether two slices would add to one element of a port."""
        buffer, counts = self.plan.ports[port], self.plan.tile_counts
        strides = buffer.has_rows, *(buffer.tile_strides or (0,) * len(counts))
        together = 1  # the items in a row that may meet
        for k, (count, stride) in enumerate(zip((groups, *counts), strides, strict=True)):
            if count > 1 and not stride:
                together = math.prod((groups, *counts)[k:])
                break
        return any(s * groups * self._tiles // slices % together for s in range(1, slices))
