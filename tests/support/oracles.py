"""The shipped cells' equations in NumPy and float64, sharing no code with the product.

A step takes `(cell, w, x, *states, **inputs)` for one row, with `w` holding one pass's weights by
their names without the layer suffix, and returns `(output, new states)`.
"""

import numpy as np


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def activate(name, x):
    return np.tanh(x) if name == "tanh" else np.maximum(x, 0)


def affine(w, name, x):
    return w[f"weight_{name}"] @ x + w.get(f"bias_{name}", 0)


def layer_norm(w, name, x):
    return (x - x.mean()) / np.sqrt(x.var() + 1e-5) * w[f"gain_{name}"] + w.get(f"bias_{name}", 0)


def rnn(cell, w, x, h):
    h = activate(cell.activation, affine(w, "ih", x) + affine(w, "hh", h))
    return h, (h,)


def lstm(cell, w, x, h, c):
    i, f, g, o = np.split(affine(w, "ih", x) + affine(w, "hh", h), 4)
    if cell.peepholes:
        i, f = i + w["peephole_i"] * c, f + w["peephole_f"] * c
    c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
    if cell.peepholes:
        o = o + w["peephole_o"] * c
    h = sigmoid(o) * np.tanh(c)
    if cell.proj_size:
        h = w["weight_hr"] @ h
    return h, (h, c)


def gru(cell, w, x, h):
    xr, xz, xn = np.split(affine(w, "ih", x), 3)
    hr, hz, hn = np.split(affine(w, "hh", h), 3)
    r, z = sigmoid(xr + hr), sigmoid(xz + hz)
    past = r * hn if cell.reset == "after" else affine(w, "hh", r * h)[2 * len(h) :]
    h = (1 - z) * np.tanh(xn + past) + z * h
    return h, (h,)


def layer_norm_lstm(cell, w, x, h, c):
    gates = layer_norm(w, "ih", w["weight_ih"] @ x) + layer_norm(w, "hh", w["weight_hh"] @ h)
    i, f, g, o = np.split(gates, 4)
    c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
    h = sigmoid(o) * np.tanh(layer_norm(w, "c", c))
    return h, (h, c)


def layer_norm_gru(cell, w, x, h):
    xr, xz, xn = np.split(layer_norm(w, "ih", w["weight_ih"] @ x), 3)
    hr, hz, hn = np.split(layer_norm(w, "hh", w["weight_hh"] @ h), 3)
    z = sigmoid(xz + hz)
    h = (1 - z) * np.tanh(xn + sigmoid(xr + hr) * hn) + z * h
    return h, (h,)


def slstm(cell, w, x, h, c, n, m):
    log_i, log_f, z, o = np.split(affine(w, "ih", x) + affine(w, "hh", h), 4)
    new_m = np.maximum(log_f + m, log_i)
    i, f = np.exp(log_i - new_m), np.exp(log_f + m - new_m)
    c, n = f * c + i * np.tanh(z), f * n + i
    h = sigmoid(o) * c / n
    return h, (h, c, n, new_m)


def min_gru(cell, w, x, h):
    gate, candidate = np.split(affine(w, "ih", x), 2)
    h = (1 - sigmoid(gate)) * h + sigmoid(gate) * candidate
    return h, (h,)


def ind_rnn(cell, w, x, h):
    h = activate(cell.activation, affine(w, "ih", x) + w["weight_hh"] * h)
    return h, (h,)


STEPS = {
    "RNN": rnn,
    "LSTM": lstm,
    "GRU": gru,
    "LayerNormLSTM": layer_norm_lstm,
    "LayerNormGRU": layer_norm_gru,
    "SLSTM": slstm,
    "MinGRU": min_gru,
    "IndRNN": ind_rnn,
}


def run(spec, weights, x, state=None, *, lengths=None, reset=None, inputs=None, step=None):
    """The whole stack, one row at a time. Arrays are `[steps, batch, ...]` whatever the layout."""
    step = step or STEPS[type(spec.cell).__name__]
    steps, batch, _ = x.shape
    declared = [np.full(s.width or spec.hidden_size, float(s.initial)) for s in spec.cell.states]
    backwards = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
    directions = backwards[spec.direction]
    passes = spec.num_layers * len(directions)
    if state is None:
        state = [np.tile(initial, (passes, batch, 1)) for initial in declared]
    state = [np.array(array, np.float64) for array in state]
    reset = np.zeros((steps, batch), bool) if reset is None else reset
    y = np.zeros((steps, batch, spec.output_size))

    def sweep(w, frames, row, index, backward):
        now, outputs = [array[index, row] for array in state], [None] * len(frames)
        for t in range(len(frames))[:: -1 if backward else 1]:
            boundary = t + backward  # the one between the step before, in this order, and this one
            if boundary < len(frames) and reset[boundary, row]:
                now = declared
            further = {name: a[t, row].astype(np.float64) for name, a in (inputs or {}).items()}
            outputs[t], now = step(spec.cell, w, frames[t], *now, **further)
        for array, value in zip(state, now, strict=True):
            array[index, row] = value
        return np.array(outputs)

    for row in range(batch):
        frames = x[: steps if lengths is None else lengths[row], row].astype(np.float64)
        if not len(frames):
            continue
        for layer in range(spec.num_layers):
            outputs = []
            for k, backward in enumerate(directions):
                w = of_pass(weights, f"_l{layer}" + "_reverse" * k)
                with np.errstate(all="ignore"):
                    outputs.append(sweep(w, frames, row, layer * len(directions) + k, backward))
            frames = sum(outputs) if spec.merge == "sum" else np.concatenate(outputs, 1)
        y[: len(frames), row] = frames
    return y, tuple(state)


def of_pass(weights, suffix):
    return {
        name.removesuffix(suffix): np.asarray(array, np.float64)
        for name, array in weights.items()
        if name.endswith(suffix)
    }
