"""Whether time is linear: a call of ten times the steps, or the rows, against ten usual calls.

    python benchmarks/scaling.py [--threads 1] [--rounds 5]

The usual call is a forecaster's: two LSTM layers of 64 units on 32 inputs, 96 steps, 64 rows. Each
figure is the median ratio of adjacent timings, so 1.00 is linear.
"""

import argparse
import statistics
import timeit

import numpy as np

import recurra
from recurra import train

STEPS, BATCH, INPUT, HIDDEN, LAYERS, FACTOR = 96, 64, 32, 64, 2, 10


def calls():
    spec = recurra.Spec(recurra.cells.LSTM(), INPUT, HIDDEN, LAYERS)
    weights = train.initial_weights(spec, seed=0)
    net = recurra.Net(spec, weights)

    def training(x, recompute=None):
        y, _, tape = train.forward(spec, weights, x, recompute=recompute)
        tape.backward_data(y)
        tape.backward_weights()

    return {
        "inference": net,
        "mixed lengths": lambda x: net(x, lengths=np.linspace(1, len(x), x.shape[1]).astype(int)),
        "training": training,
        "recompute=16": lambda x: training(x, 16),
    }


def ratio(call, steps, batch, rounds):
    random = np.random.default_rng(0)
    large = random.standard_normal((steps, batch, INPUT), np.float32)
    usual = large[:STEPS, :BATCH].copy()
    call(large)
    return statistics.median(
        timeit.timeit(lambda: call(large), number=1)
        / timeit.timeit(lambda: call(usual), number=FACTOR)
        for _ in range(rounds)
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    recurra.set_num_threads(arguments.threads)
    print(f"{'':16}{'steps':>7}{'rows':>7}")
    for name, call in calls().items():
        shapes = (FACTOR * STEPS, BATCH), (STEPS, FACTOR * BATCH)
        ratios = [ratio(call, *shape, arguments.rounds) for shape in shapes]
        print(f"{name:16}" + "".join(f"{one:7.2f}" for one in ratios), flush=True)


if __name__ == "__main__":
    main()
