"""What each layout, bias, clip and padding option costs, against the plain net.

    python benchmarks/options.py [--threads 1] [--rounds 30] [--train]

The shape is a forecaster's: two LSTM layers of 64 units on 32 inputs, 96 steps, 64 rows. Each call
with an option is timed next to a plain one, and the figure is the median of those ratios.
"""

import argparse
import itertools
import statistics
import time

import numpy as np

import recurra
from recurra.cells import LSTM

STEPS, BATCH, INPUT, HIDDEN, LAYERS, BEAM = 96, 64, 32, 64, 2, 4
X = np.random.default_rng(0).standard_normal((STEPS, BATCH, INPUT), np.float32)
RAGGED = np.sort(np.random.default_rng(1).integers(STEPS - 3, STEPS + 1, BATCH))[::-1]


def cases():
    """Name, options of the cell, options of the spec, x, lengths. Few steps are padding."""
    yield "plain", {}, {}, X, None
    yield "batch major", {}, {"layout": "batch_major"}, X.swapaxes(0, 1).copy(), None
    yield "packed", {}, {"layout": "packed"}, X[np.arange(STEPS)[:, None] < RAGGED], RAGGED
    yield "lengths", {}, {}, X, RAGGED
    yield "lengths and fill", {}, {"fill": np.nan}, X, RAGGED
    yield "output_len=1", {}, {"output_len": 1}, X, None
    whole = recurra.SeqData(X.reshape(STEPS, -1, BEAM, INPUT))
    for order in itertools.permutations(("time", "batch", "beam")):
        axes = (*order, "vector")
        x = recurra.SeqData(whole.transposed(axes).data.copy(), axes, lengths=RAGGED, fill=-1)
        yield f"SeqData {' '.join(order)}", {}, {}, x, None
    for bias in "input", "recurrent", "none":
        yield f"bias={bias}", {}, {"bias": bias}, X, None
    yield "forget_bias", {"forget_bias": 1}, {}, X, None
    for clip in "gate_clip", "read_cell_clip", "stored_cell_clip":
        yield clip, {clip: 1.0}, {}, X, None


def prepared(train, cell_options, options, x, lengths):
    spec = recurra.Spec(LSTM(**cell_options), INPUT, HIDDEN, LAYERS, **options)
    weights = recurra.train.initial_weights(spec, seed=0)
    net = recurra.Net(spec, weights)
    dy = net(x, lengths=lengths)[0]

    def training_step():
        tape = recurra.train.forward(spec, weights, x, lengths=lengths)[2]
        tape.backward_data(dy)
        tape.backward_weights()

    call = training_step if train else lambda: net(x, lengths=lengths)
    call()
    return call


def seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--train", action="store_true", help="time a whole training step")
    arguments = parser.parse_args()
    recurra.set_num_threads(arguments.threads)
    calls = {name: prepared(arguments.train, *case) for name, *case in cases()}
    for name, call in calls.items():
        pairs = [(seconds(call), seconds(calls["plain"])) for _ in range(arguments.rounds)]
        ratio = statistics.median(own / plain for own, plain in pairs)
        print(f"{name:26}{min(pairs)[0] * 1e3:7.2f} ms {ratio - 1:+7.1%}", flush=True)


if __name__ == "__main__":
    main()
