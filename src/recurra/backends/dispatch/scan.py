"""Chooses the back end for a step with axes."""

import functools

from recurra.backends.cpu.scan.program import CpuScan
from recurra.backends.reference.scan import ReferenceScan
from recurra.backends.scan_interface import ScanProgram
from recurra.graph.axes.recurrence import Recurrence


@functools.lru_cache(maxsize=256)
def scan_program(
    recurrence: Recurrence,
    dtype: str,
    wanted: frozenset[str] | None = None,
    backend: str = "cpu",
    one_step: bool = False,
) -> ScanProgram:
    """`backend` is "cpu" or "reference". `one_step` tunes it for calls of a single step."""
    if backend == "reference":
        return ReferenceScan(recurrence, dtype, wanted)
    return CpuScan(recurrence, dtype, wanted, one_step)
