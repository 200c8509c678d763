"""A suite's results, as a table and as JSON."""

import statistics
from dataclasses import asdict, dataclass
from typing import Any

from rich import box
from rich.table import Table

from recurra.cli.benchmark.measure import OURS, PLAIN, Measurement


@dataclass
class Report:
    suite: str
    results: list[Measurement]

    @property
    def ratios(self) -> list[float]:
        return [result.ratio for result in self.results if result.ratio]

    def as_json(self) -> dict[str, Any]:
        return {
            "suite": self.suite,
            "geometric_mean": statistics.geometric_mean(self.ratios) if self.ratios else None,
            "results": [
                asdict(result)
                | {
                    "fastest_peer": next(iter(result.ranked_peers), None),
                    "ratio": result.ratio,
                    "share_of_peak": result.share_of_peak,
                }
                for result in self.results
            ],
        }

    def as_table(self) -> Table:
        table = Table(title=self.suite, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        if len(ratios := self.ratios) > 1:
            mean = statistics.geometric_mean(ratios)
            table.caption = f"over the fastest peer: mean {mean:.2f}x, worst {min(ratios):.2f}x"
        ours = [name for name in (OURS, PLAIN) if name in self.results[0].seconds]
        table.add_column("workload", no_wrap=True)
        for heading in *ours, "ratio", "of peak":
            table.add_column(heading, justify="right", no_wrap=True)
        table.add_column("peers", overflow="fold")
        for result in self.results:
            ratio, share = result.ratio, result.share_of_peak
            peers = [f"{name}={duration(result.seconds[name])}" for name in result.ranked_peers]
            table.add_row(
                f"{result.workload.name}\n[dim]{result.workload.shape}[/]".lstrip(),
                *(duration(result.seconds[name]) for name in ours),
                f"[bold {'green' if ratio >= 1 else 'red'}]{ratio:.2f}x[/]" if ratio else "-",
                f"{share:.0%}" if share else "-",
                " ".join(peers) or "-",
            )
        return table


def duration(seconds: float) -> str:
    scale, unit = (1e6, "us") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
    value = seconds * scale
    return f"{value:.{(value < 10) + (value < 100)}f}{unit}"
