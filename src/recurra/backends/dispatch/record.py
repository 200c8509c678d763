"""What `recurra gpu-check` has shown of our CUDA kernels. "auto" takes them nowhere else.

A record is a JSON file in the user's cache. It has the precisions that passed every check, and for
each of them its races: `{"gpu": "...", "passed": {precision: [the fields of a Race, ...]}}`.
"""

import functools
import itertools
import json
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from recurra.storage.atomic import write_files

logger = logging.getLogger("recurra")
OTHER_CELLS = "custom"


class Race(NamedTuple):
    """The rival is the vendor's kernel, or for `OTHER_CELLS` a loop of PyTorch operations."""

    cell: str  # torch.nn's mode
    dtype: str
    gradients: bool
    ragged: bool
    layers: int
    steps: int
    hidden: int
    batch: int
    speedup: float = 0.0


Passed = Mapping[str, Sequence[Race]]  # by precision


@functools.cache
def read(path: Path) -> Passed:
    """Nothing, if there is no record or it is damaged."""
    try:
        passed = json.loads(path.read_bytes())["passed"]
        return {name: [_checked(Race(**f)) for f in races] for name, races in passed.items()}
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        logger.warning("cannot read %s (%r): run `recurra gpu-check` again", path, error)
        return {}


def _checked(race: Race) -> Race:
    for (name, kind), value in zip(Race.__annotations__.items(), race, strict=True):
        if not isinstance(value, (int, float) if kind is float else kind) or value != value:
            raise TypeError(f"{name} is {value!r}")
    return race


def write(path: Path, gpu: str, passed: Passed) -> None:
    races = {name: [race._asdict() for race in each] for name, each in passed.items()}
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    write_files([(path, json.dumps({"gpu": gpu, "passed": races}).encode() + b"\n")])
    read.cache_clear()


def not_faster(races: Sequence[Race], call: Race) -> str | None:
    """Against the vendor, a call needs a win at each of the nearest measured sizes around it."""
    races = [race for race in races if race[:3] == call[:3]]
    if call.cell != OTHER_CELLS:
        races = [
            race
            for race in races
            if (race.ragged, race.layers > 1) == (call.ragged, call.layers > 1)
            and race.steps <= call.steps
        ]
        hiddens = _around(call.hidden, [race.hidden for race in races])
        corners = set(itertools.product(hiddens, _around(call.batch, [r.batch for r in races])))
        races = [race for race in races if (race.hidden, race.batch) in corners]
        if {(race.hidden, race.batch) for race in races} != corners:
            races = []
    if not races:
        return "Recurra's kernels have not been timed by `recurra gpu-check` for such a call"
    if (worst := min(race.speedup for race in races)) <= 1:
        return (
            f"Recurra's kernels ran at {worst:.2f} times the rival's speed in `recurra gpu-check`"
        )
    return None


def _around(size: int, measured: Sequence[int]) -> tuple[int, ...]:
    below, above = [m for m in measured if m <= size], [m for m in measured if m >= size]
    return (max(below), min(above)) if below and above else ()
