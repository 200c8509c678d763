"""`recurra gpu-check --full`, and the two parts that need a checkout or the CUDA toolkit."""

import argparse
import os
import sys
import time
from pathlib import Path

from recurra.cli.gpu_check import run
from recurra.cli.gpu_check.machine import Machine
from tools.gpu_check import rehearsal, sanitizer, shims

PARTS = {"shims": shims, **run.PARTS, "sanitizer": sanitizer}
_SANITIZER_SHARE = 0.2  # of the time, which is kept for it


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.gpu_check", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; else all")
    parser.add_argument("--only", default="", help="run the cases whose names hold this text")
    parser.add_argument("--minutes", type=float, default=8, help="the limit for the whole run")
    parser.add_argument("--processes", type=int, default=min(len(os.sched_getaffinity(0)), 14))
    parser.add_argument("--out", type=Path, default=Path("build/gpu-check"), help="for the report")
    parser.add_argument("--emulate", action="store_true", help="rehearse a few cases with no GPU")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)!r}; the parts are {', '.join(PARTS)}")
    if options.processes < 1 or not options.minutes > 0:
        parser.error("--processes must be at least 1, and --minutes over 0")
    names = [name for name in PARTS if name in (options.parts or PARTS)]
    parts = [rehearsal.CASES[n] if options.emulate else PARTS[n].cases(full=True) for n in names]
    try:
        cases = run.chosen(parts, options.only)
        title = "the emulator" if options.emulate else run.title()
    except (ValueError, RuntimeError) as error:
        parser.exit(2, f"{error}\n")

    options.out.mkdir(parents=True, exist_ok=True)
    workers = rehearsal.EmulatedMachine if options.emulate else Machine, options.processes
    last = [case for case in cases if case.part == "sanitizer"]
    first = [case for case in cases if case not in last]
    end = time.monotonic() + (seconds := options.minutes * 60)
    rows = run.outcomes(first, *workers, seconds * (1 - _SANITIZER_SHARE * bool(last)))
    rows += run.outcomes(last, *workers, end - time.monotonic())
    (options.out / "report.md").write_text(text := run.text(title, rows))
    print(text)
    if options.emulate:  # compute-sanitizer may be missing
        return int(any(row.outcome.status == run.FAILED for row in rows))
    print(run.update_record(rows, whole=not options.only and set(run.PARTS) <= set(names)))
    return run.exit_code(rows)


if __name__ == "__main__":
    sys.exit(main())
