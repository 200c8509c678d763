"""The table of all results, and the entry that they earn in dispatch's record."""

import collections
import statistics
from collections.abc import Sequence

from recurra.backends.cuda.plan import METHODS
from recurra.backends.dispatch.record import OTHER_CELLS
from tools.gpu_check.accuracy import TOLERANCES
from tools.gpu_check.results import FAILED, NOT_RUN, PASSED, Row

CHECKS = ("shims", "accuracy", "streams", "sanitizer")
_GOALS = (
    (
        "the vendor's kernels, hidden up to 512",
        1.5,
        lambda r: r.cell != OTHER_CELLS and r.hidden <= 512,
    ),
    ("a PyTorch loop", 20, lambda r: r.cell == OTHER_CELLS),
)


def table(rows: Sequence[Row]) -> str:
    """Markdown. The totals come last, where the end of a log has them."""
    lines = ["| Part | Case | Result | Detail |", "|---|---|---|---|"]
    for part, case, outcome in rows:
        detail = " ".join(outcome.detail.split()).replace("|", "/")[:200]
        lines.append(f"| {part} | {case.label} | {outcome.status} | {detail} |")
    lines.append("")
    for part in dict.fromkeys(row.part for row in rows):
        counts = collections.Counter(row.outcome.status for row in rows if row.part == part)
        lines.append(f"- {part}: " + ", ".join(f"{n} {status}" for status, n in counts.items()))
    timed = [row for row in rows if row.outcome.speedups]
    for rival, goal, counts_toward in _GOALS:
        if speedups := [r.outcome.speedups[1] for r in timed if counts_toward(*r.case.arguments)]:
            lines.append(
                f"- with backward, against {rival}: {statistics.geometric_mean(speedups):.2f}x as "
                f"the geometric mean of {len(speedups)}, worst {min(speedups):.2f}x (goal {goal}x)"
            )
    return "\n".join(lines) + "\n"


def record_entry(rows: Sequence[Row]) -> dict:
    races = [
        case.arguments[0]._replace(gradients=gradients, speedup=round(speedup, 3))._asdict()
        for _, case, outcome in rows
        for gradients, speedup in zip((False, True), outcome.speedups, strict=False)
    ]
    passed = {p: [m for m in METHODS if _has_passed(rows, m, p)] for p in TOLERANCES}
    return {"passed": passed, "races": races}


def _has_passed(rows: Sequence[Row], method: str, precision: str) -> bool:
    """Every check that bears on those kernels ran and held, and no race found them wrong."""
    bearing = [
        row
        for row in rows
        if row.case.method in (None, method) and row.case.precision in (None, precision)
    ]
    if any(row.outcome.status == FAILED for row in bearing):
        return False
    checks = [row for row in bearing if row.part in CHECKS]
    shown = {
        r.part
        for r in checks
        if r.outcome.status == PASSED and (r.case.method or r.part == "shims")
    }
    return shown == set(CHECKS) and all(row.outcome.status != NOT_RUN for row in checks)
