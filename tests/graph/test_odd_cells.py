"""Degenerate graphs, which leave some stage of the compiler with little or nothing to do."""

import numpy as np
import pytest

import recurra
import recurra.train
from gradients import assert_all_close, assert_matches_finite_differences, random_problem
from recurra.math import concat, tanh

BOTH_WAYS = {"direction": "bidirectional", "merge": "sum", "dtype": "float64"}
ODD = {
    "a state that needs no state": lambda p, x, a, b: (tanh(a + b), tanh(p.linear("w", x))),
    "a state that nothing reads": lambda p, x, a, b: (tanh(a + x), x),
    "a saved state that needs no state": lambda p, x, a, b: (b * p.linear("w", x * x), tanh(x)),
    "states that change places": lambda p, x, a, b: (a * x, b, a),
    "nothing to save": lambda p, x, a, b: (a + x + p.bias("v"), b),
    "no use for x": lambda p, x, a, b: (p.linear("w", b), a),
    "constants": lambda p, x, a, b: (0 * x + 1, 2, p.linear("w", 1)),
    "only a vector": lambda p, x, a, b: (p.vector("v"), p.vector("v")),
    "one value everywhere": lambda p, x, a, b: (p.linear("w", concat(x, a, b)),) * 3,
    "an unused weight": lambda p, x, a, b: (p.linear("w", x), x * a, b)[1:],
}


@pytest.mark.parametrize("name", ODD)
def test_an_odd_cell(name):
    spec = recurra.Spec(recurra.cell(("a", "b"))(ODD[name]), 3, 3, 2, **BOTH_WAYS)
    problem = random_problem(spec, 21, 4, lengths=[21, 20, 0, 17], resets=True)
    assert_matches_finite_differences(problem, "reference")
    results = []
    for backend in ("cpu", "reference"):
        unwritten = np.full(recurra.train.tape_size(spec, 21, 4, backend=backend), np.nan)
        y, state, tape = problem.forward(backend, buffer=unwritten)
        results.append(dict(enumerate((y, *state))) | problem.backward(tape))
    assert_all_close(*results)
