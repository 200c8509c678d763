"""Trains a small GRU to sound like an overdriven amplifier, and exports it for index.html.

python examples/browser/build.py
python -m http.server --bind 127.0.0.1 --directory build/browser
"""

import argparse
import shutil
from pathlib import Path

import numpy as np

import recurra
import recurra.train
from recurra.export import c_library
from recurra.math import sigmoid, tanh

STEPS, BATCH, UPDATES = 256, 16, 1000


@recurra.cell
def amplifier(p, x, h):
    """A GRU with its output layer: one sample in, one sample out."""
    xr, xz, xn = p.linear("ih", x, gates=3).split(3)
    hr, hz, hn = p.linear("hh", h, gates=3).split(3)
    n = tanh(xn + sigmoid(xr + hr) * hn)
    h = n + sigmoid(xz + hz) * (h - n)
    return p.linear("out", h, width=1), h


def overdrive(x):
    """What the net learns: soft clipping, and then a low-pass filter."""
    y = 0.1 * np.tanh(6 * x)
    for t in range(1, len(y)):
        y[t] += 0.8 * y[t - 1]
    return y


def chords(random):
    """Each row is three sine waves, of random pitch and loudness."""
    pitch, loudness = random.uniform(0.005, 0.3, (BATCH, 3)), random.uniform(0, 0.3, (BATCH, 3))
    waves = loudness * np.sin(np.arange(STEPS)[:, None, None] * pitch)
    return waves.sum(-1, np.float32, keepdims=True)


def trained():
    spec, random = recurra.Spec(amplifier, input_size=1, hidden_size=16), np.random.default_rng(0)
    weights = recurra.train.initial_weights(spec, seed=0)
    means, squares = dict.fromkeys(weights, 0), dict.fromkeys(weights, 0)
    for update in range(UPDATES + 1):
        x = chords(random)
        y, _, tape = recurra.train.forward(spec, weights, x)
        tape.backward_data(error := y - overdrive(x))
        rate = 0.01 * (1 - update / UPDATES)
        for name, gradient in tape.backward_weights().items():  # Adam
            means[name] += 0.1 * (gradient - means[name])
            squares[name] += 0.01 * (gradient**2 - squares[name])
            weights[name] -= rate * means[name] / (np.sqrt(squares[name]) + 1e-8)
        if update % 200 == 0:
            print(f"update {update:4}  loss {np.square(error).mean():.6f}")
    return recurra.Net(spec, weights)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", type=Path, default=Path("build/browser"))
    folder, net = parser.parse_args().folder, trained()
    c_library(net, folder, name="amplifier", target="wasm32")
    net.save(folder / "amplifier.safetensors")
    shutil.copy(Path(__file__).with_name("index.html"), folder)
    print(f"Now serve {folder}, and open its index.html.")


if __name__ == "__main__":
    main()
