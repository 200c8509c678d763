"""What our CUDA kernels have shown on hardware. "auto" takes them nowhere else.

`make gpu-check` writes an entry for the GPU that it ran on; record.json holds those adopted:

    {"gpus": {name: {"passed": {dtype: [kernel, ...]}, "races": [the fields of a Race, ...]}}}
"""

import functools
import itertools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

PATH = Path(__file__).with_name("record.json")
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


@functools.cache
def adopted() -> Mapping[str, Any]:
    gpus: Mapping[str, Any] = json.loads(PATH.read_text())["gpus"]
    return gpus


def unproven(gpu: str, dtype: str, kernels: Sequence[str]) -> str | None:
    passed = adopted().get(gpu, {}).get("passed", {}).get(dtype, ())
    for kernel in kernels:
        if kernel not in passed:
            return f"Recurra's {kernel} kernels have not passed on a {gpu} in {dtype}"
    return None


def not_faster(gpu: str, call: Race) -> str | None:
    """A call between measured sizes needs a win at each of the nearest ones around it."""
    races = [Race(**fields) for fields in adopted().get(gpu, {}).get("races", ())]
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
        return f"Recurra's kernels have not been timed on a {gpu} for such a call"
    if (worst := min(race.speedup for race in races)) <= 1:
        return f"Recurra's kernels ran at {worst:.2f} times the rival's speed on a {gpu}"
    return None


def _around(size: int, measured: Sequence[int]) -> tuple[int, ...]:
    below, above = [m for m in measured if m <= size], [m for m in measured if m >= size]
    return (max(below), min(above)) if below and above else ()
