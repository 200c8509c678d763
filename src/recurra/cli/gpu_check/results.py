"""What a case is, and what comes of it."""

from collections.abc import Callable
from typing import Any, NamedTuple

PASSED, FAILED, NOT_RUN = "passed", "FAILED", "NOT RUN"
WON, LOST, NO_FIT = "won", "LOST", "does not fit"


class Outcome(NamedTuple):
    status: str
    detail: str = ""
    speedups: tuple[float, ...] = ()  # of a race: forward, then forward and backward


Outcomes = Outcome | dict[str, Outcome]  # one, or one for each name


class Case(NamedTuple):
    """`check(machine, *arguments)` runs in a worker."""

    part: str
    label: str
    check: Callable[..., Outcomes]
    arguments: tuple[Any, ...] = ()
    precision: str | None = None  # that it bears on; None: all


class Row(NamedTuple):
    case: Case
    outcome: Outcome


def verdict(good: bool, detail: str = "") -> Outcome:
    return Outcome(PASSED if good else FAILED, detail)
