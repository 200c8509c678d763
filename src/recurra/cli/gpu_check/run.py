"""Runs cases in an order that wastes least if the time runs out, and updates the record."""

import itertools
import sys
import time
from collections.abc import Callable, Iterable, Sequence

import torch

from recurra.backends.dispatch import gpu, record
from recurra.cli.gpu_check import accuracy, race, report, streams
from recurra.cli.gpu_check.machine import Machine
from recurra.cli.gpu_check.results import FAILED, NOT_RUN, Case, Outcome, Row
from recurra.cli.gpu_check.workers import Workers

PARTS = {"streams": streams, "accuracy": accuracy, "race": race}
_PATIENCE = 100  # seconds for one case, compiling included


def chosen(parts: Iterable[Sequence[Case]], only: str) -> list[Case]:
    if not (cases := [case for case in itertools.chain(*parts) if only in case.label]):
        raise ValueError(f"no case has {only!r} in its name")
    return cases


def title() -> str:
    """What is under test. It makes no CUDA context: only the workers touch the GPU."""
    if reason := gpu.missing() or (None if torch.cuda.is_available() else "this PyTorch sees none"):
        raise RuntimeError(f"gpu-check cannot use a GPU: {reason}")
    cudnn = torch.backends.cudnn.version()  # type: ignore[no-untyped-call]
    return f"{gpu.described(0)}, PyTorch {torch.__version__}, cuDNN {cudnn}"


def outcomes(
    cases: Sequence[Case], machine: Callable[[], Machine], processes: int, seconds: float
) -> list[Row]:
    """First the cases that bear on every precision, and then one whole precision after another."""
    rows, start = [], time.monotonic()
    with Workers(machine, processes, start + seconds, _PATIENCE) as workers:
        for precision in None, *accuracy.TOLERANCES:
            own = [case for case in cases if case.precision == precision]
            races = [case for case in own if case.part == "race"]
            checks = [case for case in own if case.part != "race"]
            # Races are compiled by many processes, and then timed with the GPU to themselves.
            found = workers.run([*checks, *race.warm_ups(races)])[: len(checks)]
            found += workers.run(races, alone=True)
            for case, outcome in zip(checks + races, found, strict=True):
                named = {case.label: outcome} if isinstance(outcome, Outcome) else outcome
                rows += [Row(case._replace(label=label), each) for label, each in named.items()]
            if own:
                elapsed = time.monotonic() - start
                print(f"{elapsed:4.0f} s: {precision or 'common checks'}", file=sys.stderr)
    return rows


def text(title: str, rows: Sequence[Row]) -> str:
    return f"# gpu-check on {title}\n\n{report.table(rows)}"


def update_record(rows: Sequence[Row], whole: bool) -> str:
    """Gives what to tell the user. `whole` says that no case was left out by choice."""
    path = gpu.record_path(0)
    passed = report.updated(earlier := record.read(path), rows, whole)
    if passed != earlier:
        record.write(path, gpu.described(0), passed)
    lines = [f'"auto" takes the kernels where they won, in {", ".join(passed)}. See {path}']
    lines = lines if passed else ['"auto" takes the kernels in no precision.']
    if any(row.outcome.status == NOT_RUN for row in rows):
        lines.append(
            "Some cases did not run. A second run has less to compile; or raise --minutes."
        )
    return "\n".join(lines)


def exit_code(rows: Sequence[Row]) -> int:
    return int(any(row.outcome.status in (FAILED, NOT_RUN) for row in rows))
