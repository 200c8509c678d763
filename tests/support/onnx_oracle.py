"""ONNX's RNN, GRU and LSTM as its operator pages define them: row by row, in float64.

Where the pages are silent it follows ONNX Runtime: `clip` limits the gates' inputs only, and a row
whose `sequence_lens` is 0 ends with zeros.
"""

import numpy as np

USUAL = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
# With the default alpha and beta of those that have them.
FUNCTIONS = {
    "Relu": (lambda x: np.maximum(x, 0), ()),
    "Tanh": (np.tanh, ()),
    "Sigmoid": (lambda x: 1 / (1 + np.exp(-x)), ()),
    "Affine": (lambda x, a, b: a * x + b, (1, 0)),
    "LeakyRelu": (lambda x, a: np.where(x >= 0, x, a * x), (0.01,)),
    "ThresholdedRelu": (lambda x, a: np.where(x > a, x, 0), (1,)),
    "ScaledTanh": (lambda x, a, b: a * np.tanh(b * x), (1, 1)),
    "HardSigmoid": (lambda x, a, b: np.clip(a * x + b, 0, 1), (0.2, 0.5)),
    "Elu": (lambda x, a: np.where(x >= 0, x, a * np.expm1(x)), (1,)),
    "Softsign": (lambda x: x / (1 + np.abs(x)), ()),
    "Softplus": (lambda x: np.logaddexp(0, x), ()),
}


def run(op_type, attributes, tensors):
    """Y, Y_h and, for an LSTM, Y_c."""
    given = {name: np.asarray(array).astype(np.float64) for name, array in tensors.items()}
    if attributes.get("layout"):
        turned = {n: a.swapaxes(0, 1) for n, a in given.items() if n == "X" or "initial" in n}
        results = run(op_type, attributes | {"layout": 0}, given | turned)
        return [np.moveaxis(array, -2, 0) for array in results]
    (steps, batch, _), (directions, rows, width) = given["X"].shape, given["R"].shape
    lengths = given.get("sequence_lens", np.full(batch, steps)).astype(int)
    names = ["initial_h", "initial_c"][: 1 + (op_type == "LSTM")]
    states = [given.get(name, np.zeros((directions, batch, width))).copy() for name in names]
    biases = given.get("B", np.zeros((directions, 2 * rows))).reshape(directions, 2, rows)
    peepholes = given.get("P", np.zeros((directions, 3 * width))).reshape(directions, 3, width)
    y, functions = np.zeros((steps, directions, batch, width)), _activations(op_type, attributes)
    for d in range(directions):
        own = [next(functions) for _ in USUAL[op_type]]
        backward = d or attributes.get("direction") == "reverse"
        for row, length in enumerate(lengths):
            state = [array[d, row] for array in states]
            for t in reversed(range(length)) if backward else range(length):
                x = given["W"][d] @ given["X"][t, row] + biases[d, 0]
                weights = given["R"][d], biases[d, 1], peepholes[d]
                state = _step(op_type, attributes, own, x, *weights, *state)
                y[t, d, row] = state[0]
            for array, value in zip(states, state, strict=True):
                array[d, row] = value if length or "sequence_lens" not in given else 0
    return [y, *states]


def _activations(op_type, attributes):
    queues = [list(attributes.get(f"activation_{part}", ())) for part in ("alpha", "beta")]
    for name in attributes.get("activations", USUAL[op_type] * 2):
        function, defaults = FUNCTIONS[name]
        values = [q.pop(0) if q else one for q, one in zip(queues, defaults, strict=False)]
        yield lambda x, function=function, values=values: function(x, *values)


def _step(op_type, attributes, functions, x, r, bias, peepholes, h, c=None):
    def gate(k, value):
        limit = attributes.get("clip", np.inf)
        return functions[k](np.clip(value, -limit, limit))

    past = r @ h + bias
    if op_type == "RNN":
        return [gate(0, x + past)]
    if op_type == "GRU":
        z, reset, _ = (gate(0, part) for part in np.split(x + past, 3))
        through = reset * past[-len(h) :]
        if not attributes.get("linear_before_reset"):
            through = (r @ (reset * h) + bias)[-len(h) :]
        return [(1 - z) * gate(1, x[-len(h) :] + through) + z * h]
    i, o, f, g = np.split(x + past, 4)
    i = gate(0, i + peepholes[0] * c)
    f = 1 - i if attributes.get("input_forget") else gate(0, f + peepholes[2] * c)
    c = f * c + i * gate(1, g)
    return [gate(0, o + peepholes[1] * c) * functions[2](c), c]
