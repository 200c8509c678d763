"""What a case is, and what comes of it."""

from collections.abc import Callable
from typing import Any, NamedTuple

PASSED, FAILED, NOT_RUN = "passed", "FAILED", "NOT RUN"
WON, LOST, NO_FIT = "won", "LOST", "does not fit"


class Outcome(NamedTuple):
    status: str
    detail: str = ""
    speedups: tuple[float, ...] = ()  # of a race: forward, then forward and backward


class Case(NamedTuple):
    """`check(machine, *arguments)` runs in a worker, and gives an outcome or one for each name."""

    label: str
    check: Callable[..., Outcome | dict[str, Outcome]]
    arguments: tuple[Any, ...] = ()
    method: str | None = None  # the kernels that it vouches for; None: all
    precision: str | None = None


class Row(NamedTuple):
    part: str
    case: Case
    outcome: Outcome


def verdict(good: bool, detail: str = "") -> Outcome:
    return Outcome(PASSED if good else FAILED, detail)
