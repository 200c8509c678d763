"""Chooses the back end and the algorithm that run a call, and says why."""

import functools
import logging
import warnings
from collections.abc import Callable

from recurra.backends import reference
from recurra.backends.axes import AxesProgram
from recurra.backends.cpu import program as cpu
from recurra.backends.dispatch import table
from recurra.backends.dispatch.request import Request
from recurra.backends.dispatch.scan import scan_program
from recurra.backends.interface import Choice, Explanation, NumpyProgram
from recurra.backends.recompute import RecomputingProgram
from recurra.stack.schedule import Extent, Schedule

BACKENDS = tuple(table.TABLE)
logger = logging.getLogger("recurra")


def missing(backend: str) -> str | None:
    """What this machine lacks for `backend`, if anything."""
    return table.TABLE[backend].missing()


def program(schedule: Schedule, backend: str = "auto", algorithm: str = "auto") -> NumpyProgram:
    """For NumPy arrays. A forced choice that cannot run is an error; "auto" falls back."""
    table.check_names(backend, algorithm)
    return _program(schedule, backend, algorithm)


@functools.lru_cache(maxsize=256)
def _program(schedule: Schedule, backend: str, algorithm: str) -> NumpyProgram:
    decision = table.decide(Request(schedule, backend, algorithm))
    logger.info("back end: %s, as %s", decision.backend, decision.reason)
    if decision.slow:
        message = f"Recurra runs on NumPy, slowly, as the cpu back end cannot: {decision.reason}"
        warnings.warn(message, RuntimeWarning, stacklevel=4)
    compile: Callable[[Schedule], NumpyProgram] = reference.ReferenceProgram
    if schedule.has_axes:
        scan = functools.partial(scan_program, backend=decision.backend)
        compile = functools.partial(AxesProgram, compile=scan)
    elif decision.backend == "cpu":
        compile = functools.partial(cpu.CpuProgram, algorithm=algorithm)
    return RecomputingProgram(schedule, compile) if schedule.recomputation else compile(schedule)


def explain(
    schedule: Schedule, extent: Extent, backend: str = "auto", algorithm: str = "auto"
) -> Explanation:
    """What `program` with the same arguments does for a call of this size."""
    choice = program(schedule, backend, algorithm).explain(extent)
    return explanation(Request(schedule, backend, algorithm), choice)


def explanation(request: Request, choice: Choice) -> Explanation:
    """`choice` is what the chosen back end says of its algorithm."""
    decision = table.decide(request)
    forced = request.backend != "auto"
    spare = "another was asked for" if forced else f"{decision.backend} comes first"
    others = {
        name: table.objection(name, request) or spare
        for name in BACKENDS
        if name != decision.backend
    }
    return Explanation(decision.backend, decision.reason, *choice, others)
