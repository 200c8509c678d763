"""Chooses the back end that runs a schedule."""

import functools
import logging
import warnings

from recurra import reference
from recurra.backend import Program
from recurra.cpu import hardware
from recurra.cpu import program as cpu
from recurra.limits import checked_choice
from recurra.schedule import Schedule

BACKENDS = ("cpu", "reference")
logger = logging.getLogger("recurra")


def obstacle(backend: str) -> str | None:
    """Why `backend` cannot run here, if it cannot."""
    return hardware.obstacle() if backend == "cpu" else None


@functools.lru_cache(maxsize=256)
def program(schedule: Schedule, backend: str = "auto") -> Program:
    """A named back end that cannot run is an error; "auto" falls back, with a warning."""
    checked_choice("backend", backend, ("auto", *BACKENDS))
    if backend != "reference":
        if not (reason := obstacle("cpu")):
            logger.info("back end: cpu (%s)", hardware.host().isa.name)
            return cpu.Program(schedule)
        if backend == "cpu":
            raise RuntimeError(f"the cpu back end cannot run: {reason}")
        message = f"Recurra runs on NumPy, slowly, as the cpu back end cannot: {reason}"
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    logger.info("back end: reference")
    return reference.Program(schedule)
