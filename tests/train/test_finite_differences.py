"""Every cell and option, in float64, against the slope of the forward run."""

import numpy as np
import pytest

import own_cells
from gradients import assert_all_close, assert_matches_finite_differences, random_problem
from recurra import Net, Spec, cells

CELLS = [
    cells.RNN(),
    cells.RNN("relu"),
    cells.LSTM(),
    cells.LSTM(peepholes=True, proj_size=2),
    cells.GRU(),
    cells.GRU(reset="before"),
    cells.LayerNormLSTM(),
    cells.LayerNormGRU(),
    cells.SLSTM(),
    cells.MinGRU(),
    cells.IndRNN(),
    own_cells.augru,
    own_cells.readout,
]
OPTIONS = [
    {"direction": "reverse"},
    {"direction": "bidirectional"},
    {"direction": "bidirectional", "merge": "sum"},
    {"direction": "bidirectional", "layout": "batch_major"},
    {"direction": "bidirectional", "layout": "packed"},
    {"bias": "none"},
    {"bias": "input"},
    {"bias": "recurrent"},
    {"dropout": 0.3},
    {"input_dropout": 0.3},
    {"recurrent_dropout": 0.3},
    {"zoneout": (0.3, 0.5)},
]
LENGTHS = [2, 0, 5, 4]


def stack(cell, layers=2, **options):
    """Inputs as wide as outputs, so that all layers share their compiled code."""
    width = Spec(cell, 1, 3, **options).output_size
    return Spec(cell, width, 3, layers, dtype="float64", **options)


@pytest.mark.parametrize("cell", CELLS, ids=repr)
def test_each_cell(cell, backend):
    spec = stack(cell, direction="bidirectional", merge="sum")
    problem = random_problem(spec, 5, 4, lengths=LENGTHS, resets=True)
    assert_matches_finite_differences(problem, backend)


@pytest.mark.parametrize("cell", CELLS, ids=repr)
def test_each_cell_from_its_declared_state(cell, backend):
    assert_matches_finite_differences(random_problem(stack(cell, 1), state=False), backend)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_each_option(options, backend):
    problem = random_problem(stack(cells.LSTM(), 3, **options), 5, 4, lengths=LENGTHS, resets=True)
    assert_matches_finite_differences(problem, backend)


@pytest.mark.slow
@pytest.mark.parametrize("cell", CELLS, ids=repr)
def test_each_cell_with_every_dropout_and_recompute(cell, backend):
    rates = {"dropout": 0.2, "input_dropout": 0.2, "zoneout": 0.2}
    if cell not in (cells.MinGRU(), cells.IndRNN()):
        rates["recurrent_dropout"] = 0.2
    spec = stack(cell, direction="bidirectional", layout="packed", **rates)
    problem = random_problem(spec, 5, 4, lengths=LENGTHS, resets=True)
    assert_matches_finite_differences(problem, backend, recompute=2)


@pytest.mark.parametrize("cell", CELLS, ids=repr)
def test_without_dropout_the_forward_run_is_the_nets(cell, backend):
    problem = random_problem(stack(cell), 5, 4, lengths=LENGTHS, resets=True)
    y, state, _ = problem.forward(backend)
    net = Net(problem.spec, problem.weights, backend="reference")
    given = {"lengths": LENGTHS, "reset": problem.reset, "inputs": problem.inputs}
    expected_y, expected_state = net(problem.arrays["x"], problem.state, **given)
    assert_all_close(dict(enumerate((y, *state))), dict(enumerate((expected_y, *expected_state))))


def test_the_stabiliser_of_slstm_may_be_given_as_minus_infinity(backend):
    problem = random_problem(stack(cells.SLSTM(), 1))
    zeros = np.zeros_like(problem.state[0])
    given = problem.changed({"state:1": zeros, "state:2": zeros, "state:3": zeros - np.inf})
    gradients = given.gradients(backend)
    assert all(np.isfinite(gradient).all() for gradient in gradients.values())
    assert not gradients["state:3"].any()
