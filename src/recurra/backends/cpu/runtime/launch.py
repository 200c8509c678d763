"""Encodes a planned call for native code, and lays out its working memory."""

from __future__ import annotations

import logging
import sys
from collections.abc import Iterator

from recurra.backends.cpu import abi, plan
from recurra.backends.cpu.hardware import Hardware
from recurra.backends.cpu.kernel import work_sharing
from recurra.backends.cpu.runtime.kernel_table import KernelTable
from recurra.base import memory
from recurra.base.caching import cached_property
from recurra.base.threads import OpenMP, Threads
from recurra.stack.schedule import Array

logger = logging.getLogger("recurra")
_HAS_GIL = not hasattr(sys, "_is_gil_enabled") or sys._is_gil_enabled()
_shared = memory.aligned("the scratch memory", 0)


class Launch:
    """A plan, encoded for the driver. With `packs`, it packs each layer's weights as it goes.

    Its working memory is one block: the threads' scratch, the packed weights, the partials.
    """

    def __init__(
        self,
        tables: KernelTable,
        hardware: Hardware,
        shape: tuple[int, int, int],
        span: tuple[int, int],
        seed: int,
        threads: Threads,
        packs: bool,
        slices: int,
        algorithm: str = "auto",
    ) -> None:
        (steps, batch, total), (start, stop) = shape, span
        self.tables = tables
        self.plan = plan.plan(
            tables.problem, hardware, stop - start, batch, threads.count, slices, algorithm
        )
        logger.debug("%d steps of %d rows: %s", stop - start, batch, self.plan)
        host = threads.host or OpenMP(0, 0)
        self._fields = {
            "passes": tables.address,
            "pass_count": tables.problem.passes,
            "packs": packs,
            "transient": packs,
            "scratch_stride": tables.scratch_stride,
            "partial_stride": tables.partial_size,
            "steps": steps,
            "batch": batch,
            "total": total,
            "span_start": start,
            "span_stop": stop,
            "start": start,
            "stop": stop,
            "turns": 1,
            "seed": seed,
            "threads": self.plan.threads,
            "split": self.plan.split,
            "slices": self.plan.slices,
            "releases_gil": self.plan.releases_gil,
            "parallel": host.parallel,
            "thread_number": host.thread_number,
            "host_threads": max(host.size, threads.count),
        }
        self.header = abi.Call.encode(**self._fields)
        own_copies = any("operands" in layout.spaces for layout in tables.layouts)
        areas = 1 if self.plan.split == abi.Split.UNITS and not own_copies else self.plan.threads
        self.scratch_bytes = work_sharing.COUNTER_BYTES + areas * tables.scratch_stride
        self.own_threads = 1 if threads.host else self.plan.threads
        self._partials_start = self.scratch_bytes + packs * tables.transient_bytes
        self.partial_bytes = (self.plan.slices - 1) * tables.partial_bytes
        self.memory_bytes = self._partials_start + self.partial_bytes

    @cached_property
    def shared(self) -> tuple[Array, Array] | None:
        """`carved` from a block that all calls share if they are one native call under the GIL.

        Those cannot overlap, and are too short to pay for borrowing. None for any other call.
        """
        global _shared
        if self.plan.releases_gil or self.partial_bytes or not _HAS_GIL:
            return None
        if len(block := _shared) < self.memory_bytes:
            block = _shared = memory.aligned("the scratch memory", self.memory_bytes)
        return self.carved(block)

    def carved(self, block: Array) -> tuple[Array, Array]:
        """The scratch, and the room for the weights that the call packs."""
        return block[: self.scratch_bytes], block[self.scratch_bytes : self._partials_start]

    def partials(self, block: Array, dtype: str) -> Array:
        """Zeroed sums of the weights' gradients, a row for each slice but the first."""
        partials = block[self._partials_start : self.memory_bytes]
        partials.fill(0)
        return partials.view(dtype).reshape(self.plan.slices - 1, -1)

    def pieces(self, lengths: Array | None) -> Iterator[tuple[bytes, bool]]:
        """Headers that each do a short part of the call, and whether that resumes its passes.

        A pass that adds to its sibling's output starts only when that is complete. Only the first
        piece of a pass packs its weights, unless all that is packed is their addresses.
        """
        fields, problem = self._fields, self.tables.problem
        together = problem.siblings if problem.independent else 1
        offset, steps = fields["span_start"], fields["span_stop"] - fields["span_start"]
        lengths = None if lengths is None else lengths - offset
        in_place = self.tables.layouts[0].in_place
        for first in range(0, problem.passes, together):
            for start, stop, turns in plan.pieces(
                problem, self.plan, steps, fields["batch"], lengths
            ):
                for turn in range(turns):
                    piece = {
                        "passes": fields["passes"] + first * len(abi.PassRecord.fields) * 8,
                        "pass_count": together,
                        "packs": fields["packs"] and (in_place or not (start or turn)),
                        "start": offset + start,
                        "stop": offset + stop,
                        "turn": turn,
                        "turns": turns,
                    }
                    yield abi.Call.encode(**fields | piece), start > 0


def packing_header(tables: KernelTable) -> bytes:
    """A call of no rows, which packs all layers side by side and does nothing else."""
    count = tables.problem.passes
    return abi.Call.encode(passes=tables.address, pass_count=count, packs=1, threads=1, slices=1)
