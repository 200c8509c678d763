"""Prints the performance page's table of layers, from two results of `recurra bench --json`.

    python benchmarks/layer_table.py one_thread.json two_threads.json

`make layer-table` measures first.
"""

import json
import sys
from pathlib import Path

from chart import SUITES as NAMES
from recurra.cli.benchmark.report import duration
from recurra.cli.benchmark.workloads import SUITES

if __name__ == "__main__":
    reports = (json.loads(Path(name).read_text())["suites"] for name in sys.argv[1:])
    runs = [{suite["suite"]: suite["results"] for suite in suites} for suites in reports]
    print("| Suite | Shape | 1 thread | Ratio | 2 threads | Ratio |\n|---|---|---|---|---|---|")
    for name in NAMES:
        for workload, *results in zip(SUITES[name], *(run[name] for run in runs), strict=True):
            cells = [f"{duration(r['seconds']['recurra'])} | {r['ratio']:.2f}" for r in results]
            print(f"| `{name}` | {workload.shape} | {' | '.join(cells)} |")
