"""Runs a cell's own Python on plain NumPy arrays, one row at a time, with no graph."""

import math
from types import SimpleNamespace

import numpy as np

import oracles


class Row(np.ndarray):
    """A vector with the methods of a cell's values."""

    width = property(len)

    def split(self, parts):
        return np.split(self, parts)

    def sum(self):
        return row(np.asarray(self).sum())

    def mean(self):
        return row(np.asarray(self).mean())


def row(values):
    return np.atleast_1d(np.array(values, np.float64)).view(Row)


def _sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


_FUNCTIONS = {
    "atan": np.arctan,
    "clip": np.clip,
    "concat": lambda *values: np.concatenate(values),
    "cos": np.cos,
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
    "maximum": np.maximum,
    "minimum": np.minimum,
    "normalize": lambda x, epsilon=1e-5: (x - x.mean()) / np.sqrt(x.var() + epsilon),
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": _sigmoid,
    "silu": lambda x: x * _sigmoid(x),
    "sin": np.sin,
    "softplus": lambda x: np.logaddexp(0, x),
    "softsign": lambda x: x / (1 + np.abs(x)),
    "sqrt": np.sqrt,
    "tanh": np.tanh,
    "where": np.where,
}


def _on_rows(function):
    return lambda *values: row(function(*map(np.asarray, values)))


plain_math = SimpleNamespace(**{name: _on_rows(f) for name, f in _FUNCTIONS.items()})


class PlainParameters:
    def __init__(self, weights, hidden_size):
        self.weights, self.hidden_size = weights, hidden_size

    def linear(self, name, x, gates=1, *, width=None, bias=True):
        offset = self.weights.get(f"bias_{name}", 0) if bias else 0
        return row(self.weights[f"weight_{name}"] @ np.asarray(x) + offset)

    def vector(self, name, gates=1, *, width=None, initial=None):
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
