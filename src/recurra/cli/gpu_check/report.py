"""The table of all results, and what they change in dispatch's record."""

import collections
import statistics
from collections.abc import Callable, Sequence

from recurra.backends.dispatch.record import OTHER_CELLS, Passed, Race
from recurra.cli.gpu_check.accuracy import TOLERANCES
from recurra.cli.gpu_check.results import FAILED, NOT_RUN, PASSED, Row

_REQUIRED = ("streams", "accuracy", "race")
_GOALS: tuple[tuple[str, float, Callable[[Race], bool]], ...] = (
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
    for case, outcome in rows:
        detail = " ".join(outcome.detail.split()).replace("|", "/")[:200]
        lines.append(f"| {case.part} | {case.label} | {outcome.status} | {detail} |")
    lines.append("")
    for part in dict.fromkeys(row.case.part for row in rows):
        counts = collections.Counter(row.outcome.status for row in rows if row.case.part == part)
        lines.append(f"- {part}: " + ", ".join(f"{n} {status}" for status, n in counts.items()))
    timed = [row for row in rows if row.outcome.speedups]
    for rival, goal, counts_toward in _GOALS:
        if speedups := [r.outcome.speedups[1] for r in timed if counts_toward(*r.case.arguments)]:
            lines.append(
                f"- with backward, against {rival}: {statistics.geometric_mean(speedups):.2f}x as "
                f"the geometric mean of {len(speedups)}, worst {min(speedups):.2f}x (goal {goal}x)"
            )
    return "\n".join(lines) + "\n"


def updated(earlier: Passed, rows: Sequence[Row], whole: bool) -> Passed:
    """Any failure strikes a precision out, and only a `whole` run that got through it adds one."""
    passed = dict(earlier)
    for precision in TOLERANCES:
        bearing = [row for row in rows if row.case.precision in (None, precision)]
        statuses = {(row.case.part, row.outcome.status) for row in bearing}
        finished = whole and not any((part, NOT_RUN) in statuses for part in _REQUIRED)
        if any(status == FAILED for _, status in statuses):
            passed.pop(precision, None)
        elif finished and ("accuracy", PASSED) in statuses:
            passed[precision] = [
                case.arguments[0]._replace(gradients=gradients, speedup=round(speedup, 3))
                for case, outcome in bearing
                for gradients, speedup in zip((False, True), outcome.speedups, strict=False)
            ]
    return passed
