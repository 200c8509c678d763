"""Times exported nets from C, on this machine: `python benchmarks/exported_step.py`. Needs `cc`.

Each step starts from the state that the one before left, as in a real stream. A figure is the
median of short rounds.
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

import numpy as np

import recurra
from recurra.export import c_library

CASES = [
    (recurra.cells.LSTM(), 1, 16),
    (recurra.cells.LSTM(), 16, 16),
    (recurra.cells.GRU(), 16, 16),
    (recurra.cells.LayerNormLSTM(), 16, 16),
    (recurra.cells.LSTM(), 64, 64),
    (recurra.cells.LSTM(), 256, 256),
]
TIMER = """
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include "net.h"

enum { STEPS = 256, ROUNDS = 101 };
static net_state state;
static char scratch[NET_SEQUENCE_SCRATCH_BYTES(STEPS)];
static float x[STEPS][NET_INPUT_SIZE], y[STEPS][NET_OUTPUT_SIZE];

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e9 + time.tv_nsec;
}

int main(void) {
    for (int t = 0; t < STEPS; t++)
        for (int k = 0; k < NET_INPUT_SIZE; k++) x[t][k] = (float)rand() / RAND_MAX - 0.5f;
    net_reset(&state);
    printf("%d %d\\n", NET_STEP_SCRATCH_BYTES, NET_SEQUENCE_SCRATCH_BYTES(STEPS));
    for (int round = 0; round < ROUNDS; round++) {
        double start = now();
        for (int t = 0; t < STEPS; t++) net_step(&state, scratch, x[t], y[t]);
        double middle = now();
        net_sequence(&state, scratch, x[0], y[0], STEPS);
        printf("%f %f\\n", (middle - start) / STEPS, (now() - middle) / STEPS);
    }
}
"""


def measure(spec, isa, folder):
    random = np.random.default_rng(0)
    weights = {
        name: (initial or 0) + random.uniform(-1, 1, shape) / spec.hidden_size**0.5
        for name, shape, initial in spec.parameters.values()
    }
    code, *_ = c_library(recurra.Net(spec, weights), folder, isa=isa)
    (folder / "timer.c").write_text(TIMER)
    subprocess.run(["cc", "-O2", "timer.c", code, "-o", "timer"], cwd=folder, check=True)
    scratch, *rounds = np.loadtxt(subprocess.check_output([folder / "timer"]).splitlines())
    return *np.median(rounds, axis=0), *scratch, code.stat().st_size


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--isa", help="the CPU level; by default this machine's best")
    parser.add_argument("--weight-dtype", choices=["float16", "bfloat16", "int8"])
    options = parser.parse_args()
    print("cell           input hidden  step ns  in a sequence ns   scratch bytes  object bytes")
    for cell, inputs, hidden in CASES:
        spec = recurra.Spec(cell, inputs, hidden, weight_dtype=options.weight_dtype)
        with tempfile.TemporaryDirectory() as folder:
            figures = measure(spec, options.isa, Path(folder))
        row = "{:14} {:5} {:6} {:8.0f} {:17.0f} {:7.0f} /{:6.0f} {:13}"
        print(row.format(type(cell).__name__, inputs, hidden, *figures))


if __name__ == "__main__":
    main()
