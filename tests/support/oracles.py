"""The shipped cells' equations in NumPy and float64, sharing no code with the product.

A step takes `(cell, w, x, *states, **inputs)` for one row, with `w` holding one pass's weights by
their names without the layer suffix, and returns `(output, new states)`.
"""

import numpy as np


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


# ONNX's formulas, with its defaults for alpha and beta.
ACTIVATIONS = {
    "relu": lambda x: np.maximum(x, 0),
    "tanh": np.tanh,
    "sigmoid": sigmoid,
    "affine": lambda x, a=1, b=0: a * x + b,
    "leaky_relu": lambda x, a=0.01: np.where(x >= 0, x, a * x),
    "thresholded_relu": lambda x, a=1: np.where((x > a) | np.isnan(x), x, 0),
    "scaled_tanh": lambda x, a=1, b=1: a * np.tanh(b * x),
    "hard_sigmoid": lambda x, a=0.2, b=0.5: np.clip(a * x + b, 0, 1),
    "elu": lambda x, a=1: np.where(x >= 0, x, a * np.expm1(x)),
    "softsign": lambda x: x / (1 + np.abs(x)),
    "softplus": lambda x: np.logaddexp(0, x),
}


def activate(activation, x, clip=None):
    if isinstance(activation, str):
        return ACTIVATIONS[activation](limit(x, clip))
    given = [value for value in (activation.alpha, activation.beta) if value is not None]
    return ACTIVATIONS[activation.name](limit(x, clip), *given)


def limit(x, clip):
    return x if clip is None else np.clip(x, *(clip if isinstance(clip, tuple) else (-clip, clip)))


def linear(w, name, x, gates=1):
    """With skip input there is no matrix, and every gate gets x."""
    return w[f"weight_{name}"] @ x if f"weight_{name}" in w else np.tile(x, gates)


def affine(w, name, x, gates=1):
    return linear(w, name, x, gates) + w.get(f"bias_{name}", 0)


def layer_norm(w, name, x):
    return (x - x.mean()) / np.sqrt(x.var() + 1e-5) * w[f"gain_{name}"] + w.get(f"bias_{name}", 0)


def rnn(cell, w, x, h):
    h = activate(cell.activation, affine(w, "ih", x) + affine(w, "hh", h), cell.gate_clip)
    return h, (h,)


def lstm(cell, w, x, h, c):
    i, f, g, o = np.split(affine(w, "ih", x, 4) + affine(w, "hh", h), 4)
    c = limit(c, cell.read_cell_clip)
    if cell.peepholes:
        i, f = i + w["peephole_i"] * c, f + w["peephole_f"] * c
    i = activate(cell.gate_activation, i, cell.gate_clip)
    f = activate(cell.gate_activation, f + cell.forget_bias, cell.gate_clip)
    if cell.coupling == "forget_from_input":
        f = 1 - i
    if cell.coupling == "input_from_forget":
        i = 1 - f
    c = f * c + i * activate(cell.candidate_activation, g, cell.gate_clip)
    c = limit(c, cell.stored_cell_clip)
    if cell.peepholes:
        o = o + w["peephole_o"] * limit(c, cell.read_cell_clip)
    o = activate(cell.gate_activation, o, cell.gate_clip)
    h = o * activate(cell.output_activation, c, cell.read_cell_clip)
    if cell.proj_size:
        h = limit(w["weight_hr"] @ h, cell.proj_clip)
    return h, (h, c)


def gru(cell, w, x, h, attention=0):
    def thirds(name, operand):
        total, size = linear(w, name, operand, 3), len(h)
        start, stop = {"all": (0, 3), "gates": (0, 2), "candidate": (2, 3)}[cell.biases]
        total[start * size : stop * size] += w.get(f"bias_{name}", 0)
        return np.split(total, 3)

    (xr, xz, xn), (hr, hz, hn) = thirds("ih", x), thirds("hh", h)
    r = activate(cell.gate_activation, xr + hr, cell.gate_clip)
    z = activate(cell.gate_activation, xz + hz, cell.gate_clip) * (1 - attention)
    past = r * hn if cell.reset == "after" else thirds("hh", r * h)[2]
    h = (1 - z) * activate(cell.candidate_activation, xn + past, cell.gate_clip) + z * h
    return h, (h,)


def layer_norm_lstm(cell, w, x, h, c):
    gates = layer_norm(w, "ih", linear(w, "ih", x, 4)) + layer_norm(w, "hh", w["weight_hh"] @ h)
    i, f, g, o = np.split(gates, 4)
    c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
    h = sigmoid(o) * np.tanh(layer_norm(w, "c", c))
    return h, (h, c)


def layer_norm_gru(cell, w, x, h):
    xr, xz, xn = np.split(layer_norm(w, "ih", linear(w, "ih", x, 3)), 3)
    hr, hz, hn = np.split(layer_norm(w, "hh", w["weight_hh"] @ h), 3)
    z = sigmoid(xz + hz)
    h = (1 - z) * np.tanh(xn + sigmoid(xr + hr) * hn) + z * h
    return h, (h,)


def slstm(cell, w, x, h, c, n, m):
    log_i, log_f, z, o = np.split(affine(w, "ih", x, 4) + affine(w, "hh", h), 4)
    new_m = np.maximum(log_f + m, log_i)
    i, f = np.exp(log_i - new_m), np.exp(log_f + m - new_m)
    c, n = f * c + i * np.tanh(z), f * n + i
    h = sigmoid(o) * c / n
    return h, (h, c, n, new_m)


def min_gru(cell, w, x, h):
    gate, candidate = np.split(affine(w, "ih", x, 2), 2)
    h = (1 - sigmoid(gate)) * h + sigmoid(gate) * candidate
    return h, (h,)


def ind_rnn(cell, w, x, h):
    h = activate(cell.activation, affine(w, "ih", x) + w["weight_hh"] * h)
    return h, (h,)


STEPS = {
    "RNN": rnn,
    "LSTM": lstm,
    "GRU": gru,
    "AUGRU": gru,
    "LayerNormLSTM": layer_norm_lstm,
    "LayerNormGRU": layer_norm_gru,
    "SLSTM": slstm,
    "MinGRU": min_gru,
    "IndRNN": ind_rnn,
}


def run(spec, weights, x, state=None, *, lengths=None, reset=None, inputs=None, step=None):
    """The whole stack, one row at a time. Arrays are `[steps, batch, ...]` whatever the layout."""
    steps, batch, _ = x.shape
    declared = [
        np.full([n or spec.hidden_size for n in s.shape or [s.width]], s.initial, float).ravel()
        for s in spec.cell.states
    ]
    backwards = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
    directions = backwards[spec.direction]
    passes = spec.num_layers * len(directions)
    if state is None:
        state = [np.tile(initial, (passes, batch, 1)) for initial in declared]
    state = [np.array(array, np.float64) for array in state]
    reset = np.zeros((steps, batch), bool) if reset is None else reset
    keep = min(spec.output_len or steps, steps)
    y = np.full((keep, batch, spec.output_size), spec.fill)

    def sweep(cell, w, frames, row, index, backward):
        equations = step or STEPS[type(cell).__name__]
        now, outputs = [array[index, row] for array in state], [None] * len(frames)
        for t in range(len(frames))[:: -1 if backward else 1]:
            boundary = t + backward  # the one between the step before, in this order, and this one
            if boundary < len(frames) and reset[boundary, row]:
                now = declared
            further = {name: a[t, row].astype(np.float64) for name, a in (inputs or {}).items()}
            outputs[t], now = equations(cell, w, frames[t], *now, **further)
        for array, value in zip(state, now, strict=True):
            array[index, row] = value
        return np.array(outputs)

    for row in range(batch):
        frames = x[: steps if lengths is None else lengths[row], row].astype(np.float64)
        if not len(frames):
            continue
        sources = [frames] * len(directions)
        for layer in range(spec.num_layers):
            outputs = []
            for k, backward in enumerate(directions):
                w = of_pass(weights, f"_l{layer}" + "_reverse" * k)
                cell = (k and spec.reverse_cell) or spec.cell
                index = layer * len(directions) + k
                with np.errstate(all="ignore"):
                    outputs.append(sweep(cell, w, sources[k], row, index, backward))
            frames = sum(outputs) if spec.merge == "sum" else np.concatenate(outputs, 1)
            sources = outputs if spec.merge_at == "end" else [frames] * len(directions)
        y[: min(len(frames), keep), row] = frames[-keep:]
    return y, tuple(state)


def of_pass(weights, suffix):
    return {
        name.removesuffix(suffix): np.asarray(array, np.float64)
        for name, array in weights.items()
        if name.endswith(suffix)
    }
