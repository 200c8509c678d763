"""Runs the parts in turn, each in its share of the time, and writes the table."""

import argparse
import json
import os
import sys
import time
from pathlib import Path

import torch

from recurra.backends.dispatch import gpu
from tools.gpu_check import accuracy, race, report, sanitizer, shims, streams, workers
from tools.gpu_check.results import FAILED, NOT_RUN, Outcome, Row

# Each part's share of the time. What one leaves unused goes to those after it.
PARTS = {
    "shims": (shims, 40),
    "accuracy": (accuracy, 120),
    "streams": (streams, 45),
    "sanitizer": (sanitizer, 85),
    "race": (race, 160),
}
_RESERVE = 20  # seconds, for this process's own imports and for the report
_PATIENCE = 100  # seconds for one case, compiling included


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.gpu_check", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; else all")
    parser.add_argument("--only", default="", help="run the cases whose names hold this text")
    parser.add_argument("--minutes", type=float, default=8, help="the limit for the whole run")
    parser.add_argument("--processes", type=int, default=min(len(os.sched_getaffinity(0)), 14))
    parser.add_argument("--out", type=Path, default=Path("build/gpu-check"), help="for the results")
    parser.add_argument("--emulate", action="store_true", help="rehearse a few cases with no GPU")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)!r}; the parts are {', '.join(PARTS)}")
    if options.processes < 1 or not options.minutes * 60 > _RESERVE:
        parser.error(f"--processes must be at least 1, and --minutes over {_RESERVE} seconds")
    if reason := None if options.emulate else _obstacle():
        parser.exit(2, f"gpu-check cannot use a GPU: {reason}\n")

    name = "the emulator" if options.emulate else gpu.launcher(0).hardware.name
    cudnn = None if options.emulate else torch.backends.cudnn.version()
    title = f"# gpu-check on {name} (PyTorch {torch.__version__}, cuDNN {cudnn})\n\n"
    options.out.mkdir(parents=True, exist_ok=True)
    (options.out / "record.json").unlink(missing_ok=True)
    end, rows = time.monotonic() + options.minutes * 60 - _RESERVE, []
    parts = [part for part in PARTS if part in (options.parts or PARTS)]
    for k, part in enumerate(parts):
        start, share = time.monotonic(), PARTS[part][1] / sum(PARTS[p][1] for p in parts[k:])
        rows += _run_part(part, options, start + (end - start) * share)
        print(f"{part}: {time.monotonic() - start:.0f} s", file=sys.stderr)
        (options.out / "report.md").write_text(text := title + report.table(rows))
    if not rows:
        parser.error(f"no case has {options.only!r} in its name")
    if not (options.emulate or options.only) and parts == list(PARTS):
        entry = {"gpus": {name: report.record_entry(rows)}}
        (options.out / "record.json").write_text(json.dumps(entry) + "\n")
    print(text)
    bad = (FAILED,) if options.emulate else (FAILED, NOT_RUN)
    return int(any(row.outcome.status in bad for row in rows))


def _obstacle() -> str | None:
    return gpu.missing() or (None if torch.cuda.is_available() else "this PyTorch sees none")


def _run_part(part: str, options: argparse.Namespace, deadline: float) -> list[Row]:
    cases = [c for c in PARTS[part][0].cases(options.emulate) if options.only in c.label]
    processes = options.processes
    if part == "race":  # compiled by many processes, then timed with the GPU to themselves
        warming = [case._replace(check=race.compiled) for case in cases]
        halfway = (time.monotonic() + deadline) / 2
        workers.run(warming, options.emulate, processes, halfway, _PATIENCE)
        processes = 1
    outcomes = workers.run(cases, options.emulate, processes, deadline, _PATIENCE)
    rows = []
    for case, outcome in zip(cases, outcomes, strict=True):
        named = {case.label: outcome} if isinstance(outcome, Outcome) else outcome
        rows += [Row(part, case._replace(label=label), each) for label, each in named.items()]
    return rows


if __name__ == "__main__":
    sys.exit(main())
