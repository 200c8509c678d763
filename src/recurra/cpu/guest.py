"""A program and its weights, laid out for native callers; see `guest_entry`."""

import ctypes
import functools
import struct
from collections.abc import Mapping

import numpy as np

from recurra.cpu import abi, guest_entry
from recurra.cpu.program import Program
from recurra.cpu.runtime import address_of, runtime
from recurra.schedule import Array, Schedule
from recurra.threads import Threads

_spares = np.zeros(guest_entry.SPARES, np.uint64)


class Guest:
    """Owns all that `address` leads to. `slots` gives the place of each buffer in a job's slots."""

    def __init__(self, schedule: Schedule, weights: Mapping[str, Array], threads: int) -> None:
        self._program, self._plans = _planned(schedule, threads)
        self._packed = self._program.pack(weights)
        tables, system = self._program.launch(1, 1, Threads(1)).tables, ctypes.CDLL(None)
        self.slots = {name: len(abi.Fixed) + k for k, name in enumerate(tables.buffers)}
        self._record = np.frombuffer(
            guest_entry.Guest.encode(
                plans=self._plans.ctypes.data,
                packed=self._packed.ctypes.data,
                slot_count=len(abi.Fixed) + len(tables.buffers) + len(tables.weights),
                host=runtime().host_address,
                spares=_spares.ctypes.data,
                allocate=address_of(system.aligned_alloc),
                free=address_of(system.free),
            ),
            np.uint64,
        )
        self.address = self._record.ctypes.data


@functools.lru_cache(maxsize=64)
def _planned(schedule: Schedule, threads: int) -> tuple[Program, Array]:
    """Once a plan of several steps has all the threads, more steps change nothing."""
    program, plans = Program(schedule), list[bytes]()
    for batch in guest_entry.BATCHES:
        settled = False
        for steps in guest_entry.STEPS:
            if not settled:
                launch = program.launch(steps, batch, Threads(threads))
                settled = steps > 1 and launch.plan.threads == threads
            plans += launch.header, struct.pack("Q", launch.scratch_bytes)
    return program, np.frombuffer(b"".join(plans), np.uint64)
