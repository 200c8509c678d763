"""Draws the README's chart from the tables of the performance page, so that the two always agree.

python benchmarks/chart.py > docs/speed.svg
"""

import itertools
import math
import re
import statistics
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
SUITES = {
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
COLOUR, WIDTH, LEFT, ROW, OCTAVE = "#2a6fb0", 740, 270, 21, 66


def table(heading):
    """The cells of each row of the first table under a heading."""
    section = re.split(rf"^#+ {heading}\n", PAGE.read_text("utf-8"), flags=re.MULTILINE)[1]
    lines = re.search(r"(^\|.*\n)+", section, re.MULTILINE)[0].splitlines()[2:]
    return [[cell.strip(" `") for cell in line.split("|")[1:-1]] for line in lines]


def ratios(rows, *columns, pick=max):
    """One for each row: the `pick` of the columns that have a figure."""
    found = ([float(row[k].rstrip("x")) for k in columns if row[k] != "-"] for row in rows)
    return [pick(figures) for figures in found]


def groups():
    language, steps = table("Language models"), table("Step functions")
    yield "Whole jobs, over the stock library", {
        "Training in PyTorch, Keras, SB3, darts": ratios(table("Whole-job gains"), 2, 3),
        "Language models: prefill": ratios(language, 2),
        "Language models: decoding": ratios(language, 4),
        "Language models: training": ratios(language, 6),
        "Streaming ONNX models": ratios(table("ONNX models"), 3),
    }  # fmt: skip
    yield "Your own loop through scan, over the faster of PyTorch's loop and JAX", {
        "Inference": ratios(steps, 2, 3, pick=min),
        "Training": ratios(steps, 5, 6, pick=min),
    }  # fmt: skip
    layers = table("RNN, LSTM and GRU")
    yield "One RNN, LSTM or GRU, over the fastest peer", {
        label: ratios([r for r in layers if r[0] == name], 3) for name, label in SUITES.items()
    }  # fmt: skip


def position(ratio):
    return round(LEFT + OCTAVE * math.log2(ratio), 1)


def text(x, y, content, style=""):
    return f'<text x="{x}" y="{y}" {style}>{content}</text>'


def chart():
    marks, lines = [], itertools.count(52, ROW)
    for title, rows in groups():
        marks.append(text(12, next(lines) + 2, title, 'font-weight="bold"'))
        for (label, figures), y in zip(rows.items(), lines, strict=False):
            mean, bar = statistics.geometric_mean(figures), 'stroke-width="11" opacity=".35"'
            marks += [text(24, y, label), text(WIDTH - 10, y, f"{mean:.1f}x", 'text-anchor="end"')]
            marks.append(f'<path d="M{LEFT} {y - 4}H{position(mean)}" stroke="{COLOUR}" {bar}/>')
            for x in map(position, figures):
                marks.append(f'<circle cx="{x}" cy="{y - 4}" r="3" fill="{COLOUR}"/>')
    bottom = next(lines)
    yield (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{bottom + 14}" '
        'font-family="sans-serif" font-size="13"><rect width="100%" height="100%" fill="white"/>'
    )
    yield text(12, 22, "Speed on one thread: a dot is a workload, and a bar the geometric mean")
    for ratio in (1, 2, 4, 8, 16, 32, 64):
        x, shade = position(ratio), "#999" if ratio == 1 else "#e4e4e4"
        yield f'<path d="M{x} 36V{bottom - 14}" stroke="{shade}"/>'
        yield text(x, bottom + 2, f"{ratio}x", 'text-anchor="middle"')
    yield from marks
    yield "</svg>"


if __name__ == "__main__":
    print(*chart(), sep="\n")
