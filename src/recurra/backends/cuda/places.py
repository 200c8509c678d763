"""Where values lie in device memory between kernels."""

import itertools
from typing import Literal, NamedTuple

from recurra.graph.step import Step

_ALIGNMENT = 8  # elements


class Source(NamedTuple):
    """An array that a kernel is given.

    port      a port of the step, through its window
    state     this pass's part of an initial or final state
    weight    a parameter, from `[row, column]` on
    tape      this pass's part of the tape
    scalar    no memory, but a number that the step names
    records   scratch with a row for each row of each step
    turns     scratch of the stepwise loop, with rows for this step and the one before
    """

    kind: Literal["port", "state", "weight", "tape", "scalar", "records", "turns"]
    name: str = ""
    row: int = 0
    column: int = 0
    wide: bool = False  # float32, whatever the data type
    zero_padded: bool = False  # sums over all of its rows must not see the padding


class Location(NamedTuple):
    source: Source
    column: int = 0


def aligned(width: int) -> int:
    return -(-width // _ALIGNMENT) * _ALIGNMENT


def tape_columns(step: Step) -> list[int]:
    """Where each slot starts, and then the width of them all."""
    return list(itertools.accumulate(map(aligned, step.tape), initial=0))


def on_tape(step: Step, slot: int) -> Location:
    return Location(Source("tape", wide=True), tape_columns(step)[slot])
