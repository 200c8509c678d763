"""A program and its weights, laid out for native callers; see `runtime.c_entry`."""

import functools
import struct
from collections.abc import Mapping

import numpy as np

from recurra.backends.cpu import abi
from recurra.backends.cpu.program import CpuProgram
from recurra.backends.cpu.runtime import c_entry
from recurra.backends.cpu.runtime.process import runtime
from recurra.base.system import system
from recurra.base.threads import Threads
from recurra.stack.schedule import Array, Schedule

_idle_blocks = np.zeros(c_entry.IDLE_BLOCKS, np.uint64)


class NativeProgram:
    """Owns the `ProgramRecord` at `address`. `slots` gives each buffer's index in a job."""

    def __init__(self, schedule: Schedule, weights: Mapping[str, Array], threads: int) -> None:
        self._program, self._plans = _planned(schedule, threads)
        self._packed = self._program.pack(weights)
        tables = self._program.launch(1, 1, Threads(1)).tables
        self.slots = {name: len(abi.Fixed) + k for k, name in enumerate(tables.buffers)}
        self._record = np.frombuffer(
            c_entry.ProgramRecord.encode(
                plans=self._plans.ctypes.data,
                packed=self._packed.ctypes.data,
                slot_count=len(abi.Fixed) + len(tables.buffers) + len(tables.weights),
                host=runtime().host_address,
                idle_blocks=_idle_blocks.ctypes.data,
                allocate=system.routine("malloc"),
                free=system.routine("free"),
            ),
            np.uint64,
        )
        self.address = self._record.ctypes.data


@functools.lru_cache(maxsize=64)
def _planned(schedule: Schedule, threads: int) -> tuple[CpuProgram, Array]:
    """The program, and its table of plans. Once a plan has all threads, more steps reuse it."""
    program, plans = CpuProgram(schedule), list[bytes]()
    for batch in c_entry.BATCHES:
        settled = False
        for steps in c_entry.STEPS:
            if not settled:
                launch = program.launch(steps, batch, Threads(threads))
                settled = steps > 1 and launch.plan.threads == threads
            plans += launch.header, struct.pack("Q", launch.scratch_bytes)
    return program, np.frombuffer(b"".join(plans), np.uint64)
