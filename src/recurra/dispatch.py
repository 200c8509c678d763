"""Chooses the back end that runs a schedule."""

import functools
import logging
import warnings

from recurra import reference
from recurra.backend import ALGORITHMS, Explanation, Program
from recurra.cpu import hardware
from recurra.cpu import program as cpu
from recurra.limits import checked_choice
from recurra.schedule import Extent, Schedule

BACKENDS = ("cpu", "reference")
logger = logging.getLogger("recurra")


def obstacle(backend: str) -> str | None:
    """Why `backend` cannot run here, if it cannot."""
    return hardware.obstacle() if backend == "cpu" else None


@functools.lru_cache(maxsize=256)
def program(schedule: Schedule, backend: str = "auto", algorithm: str = "auto") -> Program:
    """A named back end that cannot run is an error; "auto" falls back, with a warning."""
    checked_choice("backend", backend, ("auto", *BACKENDS))
    checked_choice("algorithm", algorithm, ALGORITHMS)
    if backend != "reference":
        if not (reason := obstacle("cpu")):
            logger.info("back end: cpu (%s)", hardware.host().isa.name)
            return cpu.Program(schedule, *([None, algorithm] * (algorithm != "auto")))
        if backend == "cpu":
            raise RuntimeError(f"the cpu back end cannot run: {reason}")
        message = f"Recurra runs on NumPy, slowly, as the cpu back end cannot: {reason}"
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    logger.info("back end: reference")
    return reference.Program(schedule)


def explain(
    schedule: Schedule, extent: Extent, backend: str = "auto", algorithm: str = "auto"
) -> Explanation:
    chosen = program(schedule, backend, algorithm)
    if isinstance(chosen, reference.Program):
        return Explanation("reference", "it was asked for", "standard", "it has no other", {})
    return Explanation("cpu", "the data is on the CPU", *chosen.explain(extent), {})
