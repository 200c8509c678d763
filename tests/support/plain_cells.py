"""Runs a cell's own Python on plain NumPy arrays, one row at a time, with no graph."""

import math
from types import SimpleNamespace

import numpy as np

import oracles


class Row(np.ndarray):
    """An array with the methods of a cell's values."""

    width = property(lambda self: self.shape[-1])

    def split(self, parts, axis=-1):
        return np.split(self, parts if isinstance(parts, int) else np.cumsum(parts)[:-1], axis)

    def sum(self, axis=None, keepdims=False):
        return row(np.asarray(self).sum(axis, keepdims=keepdims))

    def mean(self, axis=None, keepdims=False):
        return row(np.asarray(self).mean(axis, keepdims=keepdims))

    def detach(self):
        return self

    def __getitem__(self, key):
        items = key if isinstance(key, tuple) else (key,)
        whole = (np.asarray(i, int) if isinstance(i, np.ndarray | float) else i for i in items)
        return super().__getitem__(tuple(whole))


def row(values):
    return np.atleast_1d(np.array(values, np.float64)).view(Row)


def _sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def _normalize(x, epsilon=1e-5):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + epsilon)


_FUNCTIONS = {
    "atan": np.arctan,
    "clip": np.clip,
    "concat": lambda *values, axis=-1: np.concatenate(list(map(np.atleast_1d, values)), axis),
    "cos": np.cos,
    "einsum": lambda subscripts, *values: np.einsum(str(subscripts), *values),
    "elu": lambda x: np.maximum(x, 0) + np.expm1(np.minimum(x, 0)),
    "erf": np.vectorize(math.erf, [float]),
    "exp": np.exp,
    "expm1": np.expm1,
    "floor": np.floor,
    "gelu": lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
    "hard_sigmoid": lambda x: np.clip(0.2 * x + 0.5, 0, 1),
    "leaky_relu": lambda x: np.maximum(x, 0.01 * x),
    "log": np.log,
    "log1p": np.log1p,
    "log_sigmoid": lambda x: -np.logaddexp(0, -x),
    "logsumexp": lambda x, axis=None, **options: np.log(np.exp(x).sum(axis, **options)),
    "maximum": np.maximum,
    "minimum": np.minimum,
    "normalize": _normalize,
    "outer": lambda a, b: np.einsum("...i,...j->...ij", a, b),
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": _sigmoid,
    "silu": lambda x: x * _sigmoid(x),
    "sin": np.sin,
    "softmax": lambda x, axis=-1: np.exp(x) / np.exp(x).sum(axis, keepdims=True),
    "softplus": lambda x: np.logaddexp(0, x),
    "softsign": lambda x: x / (1 + np.abs(x)),
    "sqrt": np.sqrt,
    "tanh": np.tanh,
    "where": np.where,
}


def _on_rows(function):
    return lambda *values, **options: row(function(*map(np.asarray, values), **options))


plain_math = SimpleNamespace(**{name: _on_rows(f) for name, f in _FUNCTIONS.items()})


class PlainParameters:
    def __init__(self, weights, hidden_size):
        self.weights, self.hidden_size = weights, hidden_size

    def linear(self, name, x, gates=1, *, width=None, bias=True):
        offset = self.weights.get(f"bias_{name}", 0) if bias else 0
        return row(np.asarray(x) @ self.weights[f"weight_{name}"].T + offset)

    def vector(self, name, gates=1, *, width=None, initial=None):
        return row(self.weights[name])

    def array(self, name, shape, *, initial=None):
        return row(self.weights[name])

    def bias(self, name, gates=1, *, width=None):
        return row(self.weights.get(f"bias_{name}", np.zeros(gates * (width or self.hidden_size))))


def run_plainly(plain_step, problem):
    """The output and final state of a time-major problem; `plain_step` returns a tuple."""

    def step(cell, weights, x, *states, **inputs):
        p = PlainParameters(weights, problem.spec.hidden_size)
        inputs = {name: row(value) for name, value in inputs.items()}
        results = plain_step(p, row(x), *map(row, states), **inputs)
        new = list(map(np.broadcast_to, results[-len(states) :], map(np.shape, states)))
        return results[0] if len(results) > len(states) else new[0], new

    given = {"lengths": problem.lengths, "reset": problem.reset, "inputs": problem.inputs}
    x = problem.arrays["x"]
    return oracles.run(problem.spec, problem.weights, x, problem.state, step=step, **given)
