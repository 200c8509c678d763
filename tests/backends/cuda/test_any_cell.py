"""Cells drawn from the whole language, and degenerate ones."""

import pytest

import recurra
from emulated import Run, assert_matches_reference, force_team
from gradients import assert_all_close, random_problem
from plain_cells import run_plainly
from random_cells import random_cell_problem
from recurra.backends.cuda.expressions import FUNCTIONS
from recurra.backends.cuda.plan import METHODS
from recurra.graph.operations import Op
from recurra.math import concat, cos, sin, tanh
from recurra.stack.schedule import inference

DEGENERATE = {
    "states that change places": lambda p, x, a, b: (a * x, b, a),
    "a state that needs no state": lambda p, x, a, b: (tanh(a + b), tanh(p.linear("w", x))),
    "no use for x": lambda p, x, a, b: (p.linear("w", b), a),
    "constants": lambda p, x, a, b: (0 * x + 1, 2, p.linear("w", 1)),
    "only a vector": lambda p, x, a, b: (p.vector("v"), p.vector("v")),
    "one value everywhere": lambda p, x, a, b: (p.linear("w", concat(x, a, b)),) * 3,
}


def first_few(cases, count):
    slow = pytest.mark.slow
    return [pytest.param(*case, marks=[slow] * (k >= count)) for k, case in enumerate(cases)]


def run_by(method, problem, monkeypatch):
    """Whether or not the planner would find that the method fits."""
    if method != "stepwise":
        force_team(monkeypatch, method, 1 if method == "block" else 2, 128, 4)
    return Run(problem, method)


@pytest.mark.parametrize(("seed", "method"), first_few(enumerate(METHODS * 3), 4))
def test_a_random_cell(seed, method, monkeypatch):
    problem = random_cell_problem(seed, sizes=(1, 2, 3, 9, 18), batches=(1, 3, 9))
    results, _ = assert_matches_reference(run_by(method, problem, monkeypatch))
    y, state = run_plainly(problem.spec.cell.plain_step, problem)
    assert_all_close(results, {"y": y, **dict(enumerate(state))}, 2e-5)


@pytest.mark.parametrize(
    ("name", "method"), first_few([(n, m) for n in DEGENERATE for m in ("stepwise", "cluster")], 2)
)
def test_a_degenerate_cell(name, method, monkeypatch):
    spec = recurra.Spec(recurra.cell(("a", "b"))(DEGENERATE[name]), 3, 3, dtype="float64")
    problem = random_problem(spec, 4, 3, lengths=[4, 0, 3], resets=True)
    assert_matches_reference(run_by(method, problem, monkeypatch))


def test_sine_and_cosine(monkeypatch):
    cell = recurra.cell(lambda p, x, h: sin(9 * p.linear("ih", x)) * cos(p.linear("hh", h)))
    problem = random_problem(recurra.Spec(cell, 3, 3, dtype="float64"), 4, 3)
    assert_matches_reference(run_by("block", problem, monkeypatch))


def test_every_operation_of_the_graph_has_code():
    assert {op for op in Op if op.is_elementwise} <= set(FUNCTIONS)


def test_names_from_a_cell_never_reach_the_source():
    @recurra.cell(states=("marker_state",))
    def named(p, x, state):
        return tanh(p.linear("marker_matrix", concat(x, state)) * p.vector("marker_vector"))

    run = Run(random_problem(recurra.Spec(named, 3, 3, dtype="float64")), "auto")
    kernels = run.program(inference(run.spec)).kernels(3)
    assert kernels
    assert not any("marker" in kernel.source for kernel in kernels)
