"""Other systems' equations, on their own arrays, in float64. No code is shared with the product.

A step takes `(x, *states)` for all rows and returns the new states. The first is the output.
"""

import numpy as np

from oracles import sigmoid


def limited(x, clip):
    return np.clip(x, -clip, clip) if clip else x


def named(gates, array, axis=-1):
    return dict(zip(gates, np.split(np.asarray(array, np.float64), len(gates), axis), strict=True))


def sweep(step, x, states, lengths=None, backward=False):
    """`x` is `[steps, batch, width]`. Rows keep their states, and output zeros, past their ends."""
    steps, batch, _ = x.shape
    states = [np.asarray(state, np.float64) for state in states]
    y = np.zeros((steps, batch, states[0].shape[-1]))
    for t in range(steps)[:: -1 if backward else 1]:
        live = (t < np.asarray(steps if lengths is None else lengths)).reshape(-1, 1)
        new = step(x[t].astype(np.float64), *states)
        states = [np.where(live, now, old) for now, old in zip(new, states, strict=True)]
        y[t] = np.where(live, new[0], 0)
    return y, states


def split_step(cell, gates, w, r, bw=0, br=0, projection=None, cell_clip=None):
    """cuDNN's cells, with gates in the order `gates`. With no `w`, x goes to every gate."""

    def step(x, h, c=None):
        a = named(gates, (np.tile(x, len(gates)) if w is None else x @ w.T) + bw)
        b = named(gates, h @ r.T + br)
        if cell == "RNN":
            return (np.tanh(a["h"] + b["h"]),)
        if cell == "GRU":
            z = sigmoid(a["z"] + b["z"])
            return (z * h + (1 - z) * np.tanh(a["n"] + sigmoid(a["r"] + b["r"]) * b["n"]),)
        i, f, o = (sigmoid(a[gate] + b[gate]) for gate in "ifo")
        c = f * limited(c, cell_clip) + i * np.tanh(a["g"] + b["g"])
        h = o * np.tanh(limited(c, cell_clip))
        return h if projection is None else h @ projection.T, c

    return step


def tensorflow_rnn(v, clip=None):
    return lambda x, h: (
        np.tanh(limited(np.hstack([x, h]) @ v["kernel"] + v.get("bias", 0), clip)),
    )


def tensorflow_gru(v, clip=None):
    def step(x, h):
        gates = np.hstack([x, h]) @ v["gates/kernel"] + v.get("gates/bias", 0)
        r, z = np.split(sigmoid(limited(gates, clip)), 2, 1)
        n = np.hstack([x, r * h]) @ v["candidate/kernel"] + v.get("candidate/bias", 0)
        return (z * h + (1 - z) * np.tanh(limited(n, clip)),)

    return step


def tensorflow_lstm(v, forget_bias, clip=None, cell_clip=None, proj_clip=None, candidate=np.tanh):
    def step(x, h, c):
        i, g, f, o = np.split(np.hstack([x, h]) @ v["kernel"] + v.get("bias", 0), 4, 1)
        i = sigmoid(limited(i + v.get("w_i_diag", 0) * c, clip))
        f = sigmoid(limited(f + forget_bias + v.get("w_f_diag", 0) * c, clip))
        c = limited(f * c + i * candidate(limited(g, clip)), cell_clip)
        h = sigmoid(limited(o + v.get("w_o_diag", 0) * c, clip)) * np.tanh(c)
        projection = v.get("projection/kernel", v.get("projection"))
        return h if projection is None else limited(h @ projection, proj_clip), c

    return step


def onednn_step(cell, v, layer, direction):
    """`cell` is RNN, LSTM, GRU or LBR; a GRU's gates are u, r, o."""
    v = {name: np.asarray(array[layer, direction], np.float64) for name, array in v.items()}
    bias, peephole = v["bias"], v.get("weights_peephole", np.zeros(3))

    def step(x, h, c=None):
        a = np.einsum("ni,igo->gno", x, v["weights_layer"])
        b = np.einsum("ni,igo->gno", h, v["weights_iter"])
        sums = a + b + bias[: len(a), None]
        if cell == "RNN":
            return (np.tanh(sums[0]),)
        if cell == "LSTM":
            i, f = sigmoid(sums[0] + peephole[0] * c), sigmoid(sums[1] + peephole[1] * c)
            c = f * c + i * np.tanh(sums[2])
            h = sigmoid(sums[3] + peephole[2] * c) * np.tanh(c)
            return h @ v["weights_projection"] if "weights_projection" in v else h, c
        u, r = sigmoid(sums[:2])
        past = r * (b[2] + bias[3]) if cell == "LBR" else (r * h) @ v["weights_iter"][:, 2]
        return (u * h + (1 - u) * np.tanh(a[2] + past + bias[2]),)

    return step


def random_arrays(shapes, seed=0, dtype=np.float32):
    random = np.random.default_rng(seed)
    return {name: random.uniform(-0.7, 0.7, shape).astype(dtype) for name, shape in shapes.items()}
