"""Draws the README's chart from the results of `recurra bench --json` at one thread and at two.

    python benchmarks/chart.py one.json two.json > docs/speed.svg

`make chart` measures first. With `--table`, this prints the performance
page's table instead.
"""

import argparse
import json
import math
from pathlib import Path

from recurra.cli.benchmark.report import duration
from recurra.cli.benchmark.workloads import SUITES

LABELS = {
    "stream": "One frame a call",
    "sequence": "One sequence, or a few",
    "batch": "Batches",
    "ragged": "Batches of mixed lengths",
    "train": "Training",
    "train-ragged": "Training on mixed lengths",
    "drop-in": "Inference after accelerate",
    "float16": "float16 weights",
    "int8": "int8 weights",
}
COLOURS = "#2a6fb0", "#d9731a"
WIDTH, LEFT, TOP, ROW, OCTAVE = 720, 250, 62, 30, 62


def position(ratio):
    return round(LEFT + OCTAVE * math.log2(ratio), 1)


def text(x, y, content, anchor="start", colour="#222"):
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{colour}">{content}</text>'


def chart(runs):
    bottom = TOP + ROW * len(LABELS)
    yield (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{bottom + 30}" '
        'font-family="sans-serif" font-size="13"><rect width="100%" height="100%" fill="white"/>'
    )
    yield text(12, 22, "Speed over the fastest peer: a dot is a workload, a bar the geometric mean")
    for ratio in (1, 2, 4, 8, 16, 32):
        x, shade = position(ratio), "#222" if ratio == 1 else "#ddd"
        yield f'<path d="M{x} {TOP - 4}V{bottom}" stroke="{shade}"/>'
        yield text(x, bottom + 18, f"{ratio}x", "middle")
    for row, label in enumerate(LABELS.values()):
        yield text(12, TOP + ROW * row + 17, label)
    for number, (suites, colour) in enumerate(zip(runs, COLOURS, strict=False)):
        right = WIDTH - 10 - 46 * (len(runs) - 1 - number)
        yield text(12 + 80 * number, 44, ("1 thread", "2 threads")[number], colour=colour)
        for row, name in enumerate(LABELS):
            y, mean = TOP + ROW * row + 7 + 11 * number, suites[name]["geometric_mean"]
            style = f'stroke="{colour}" stroke-width="9" opacity=".35"'
            yield f'<path d="M{LEFT} {y}H{position(mean)}" {style}/>'
            for result in suites[name]["results"]:
                yield f'<circle cx="{position(result["ratio"])}" cy="{y}" r="3" fill="{colour}"/>'
            yield text(right, TOP + ROW * row + 17, f"{mean:.1f}x", "end", colour)
    yield "</svg>"


def table(runs):
    yield "| Suite | Shape | 1 thread | Ratio | 2 threads | Ratio |\n|---|---|---|---|---|---|"
    for name in LABELS:
        for k, workload in enumerate(SUITES[name]):
            results = [suites[name]["results"][k] for suites in runs]
            cells = [f"{duration(r['seconds']['recurra'])} | {r['ratio']:.2f}" for r in results]
            yield f"| `{name}` | {workload.shape} | {' | '.join(cells)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", nargs=2, type=Path)
    parser.add_argument("--table", action="store_true")
    arguments = parser.parse_args()
    reports = (json.loads(file.read_text())["suites"] for file in arguments.files)
    runs = [{suite["suite"]: suite for suite in suites} for suites in reports]
    print(*(table if arguments.table else chart)(runs), sep="\n")


if __name__ == "__main__":
    main()
