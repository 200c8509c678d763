"""One forward and backward run of a spec, on programs that the caller makes."""

import numpy as np

from recurra.base.threads import Threads
from recurra.stack import schedule


def train_step(make, spec, weights, x, dy, lengths, reset=None, threads=1):
    steps, batch, _ = x.shape
    both = schedule.training(schedule.inference(spec, training=True))
    extent = schedule.Extent(steps, batch, lengths, seed=5)
    forward, backward = make(both.forward), make(both.backward)
    tape = np.full(forward.tape_size(extent), np.nan, spec.dtype)
    y, dx = np.full_like(dy, np.nan), np.full_like(x, np.nan)
    gradients = {name: np.zeros_like(array) for name, array in weights.items()}
    common = {"tape": tape, "reset": reset}
    forward.run(extent, {"x": x, "y": y, **common}, weights, None, Threads(threads))
    backward.run(extent, {"d:y": dy, "d:x": dx, **common}, weights, gradients, Threads(threads))
    return [y, dx, *gradients.values()]


def assert_close(actual, expected, tolerance):
    for got, want in zip(actual, expected, strict=True):
        np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * np.abs(want).max())
