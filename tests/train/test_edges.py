"""Empty, very long and non-finite data."""

from dataclasses import replace

import numpy as np
import pytest

import own_cells
import recurra.train
from gradients import assert_all_close, random_problem
from recurra import Spec, cells

BOTH_WAYS = {"direction": "bidirectional", "merge": "sum", "dtype": "float64"}
LSTM = Spec(cells.LSTM(), 3, 3, 2, **BOTH_WAYS)
RECOMPUTE = pytest.mark.parametrize("recompute", [None, 2])


@RECOMPUTE
@pytest.mark.parametrize("junk", [np.nan, np.inf])
@pytest.mark.parametrize("cell", [cells.LSTM(), cells.LayerNormGRU(), own_cells.augru], ids=repr)
def test_nothing_in_the_padding_reaches_a_gradient(cell, junk, recompute, backend):
    problem = random_problem(replace(LSTM, cell=cell), 5, 4, lengths=[2, 0, 4, 1])
    padding = (np.arange(5)[:, None] >= problem.lengths)[..., None]
    per_step = [name for name in problem.arrays if name == "x" or name.startswith("input:")]
    dirty = problem.changed({n: np.where(padding, junk, problem.arrays[n]) for n in per_step})
    dirty = replace(dirty, dy=np.where(padding, junk, problem.dy))
    size = recurra.train.tape_size(problem.spec, 5, 4, recompute=recompute, backend=backend)
    found = dirty.gradients(backend, recompute=recompute, buffer=np.full(size, junk))
    assert_all_close(found, problem.gradients(backend, recompute=recompute), tolerance=0)
    assert not any((found[name] * padding).any() for name in per_step)


@RECOMPUTE
def test_gradients_flow_through_the_state_of_an_empty_row(recompute, backend):
    problem = random_problem(LSTM, 5, 3, lengths=[0, 5, 3])
    y, state, tape = problem.forward(backend, recompute=recompute)
    dx, dstate, _ = tape.backward_data(problem.dy, problem.dstate)
    assert not y[:, 0].any() and not dx[:, 0].any()
    np.testing.assert_array_equal(np.array(state)[:, :, 0], np.array(problem.state)[:, :, 0])
    np.testing.assert_array_equal(np.array(dstate)[:, :, 0], np.array(problem.dstate)[:, :, 0])


@RECOMPUTE
@pytest.mark.parametrize("layout", ["time_major", "batch_major", "packed"])
@pytest.mark.parametrize(
    ("steps", "batch", "lengths"), [(0, 3, None), (4, 0, None), (0, 0, None), (4, 2, [0, 0])]
)
def test_with_no_work_the_state_passes_through(steps, batch, lengths, layout, recompute, backend):
    problem = random_problem(replace(LSTM, layout=layout), steps, batch, lengths=lengths)
    y, state, tape = problem.forward(backend, recompute=recompute)
    assert y.shape == problem.dy.shape and not y.any()
    np.testing.assert_array_equal(state, problem.state)
    expected = {name: np.zeros_like(array) for name, array in problem.arrays.items()}
    expected |= {f"state:{k}": gradient for k, gradient in enumerate(problem.dstate)}
    assert_all_close(problem.backward(tape), expected, tolerance=0)


def test_each_row_has_the_gradients_that_it_has_alone(backend):
    problem = random_problem(LSTM, 5, 3, lengths=[2, 5, 3])
    together, weights = problem.gradients(backend), dict.fromkeys(problem.weights, 0)
    for row, length in enumerate(problem.lengths):
        x, state = problem.arrays["x"][:length, row], tuple(s[:, row] for s in problem.state)
        tape = recurra.train.forward(LSTM, problem.weights, x, state, backend=backend)[2]
        dstate = tuple(gradient[:, row] for gradient in problem.dstate)
        dx, (dh, _), _ = tape.backward_data(problem.dy[:length, row], dstate)
        np.testing.assert_allclose(dx, together["x"][:length, row], atol=1e-12)
        np.testing.assert_allclose(dh, together["state:0"][:, row], atol=1e-12)
        weights = {name: weights[name] + g for name, g in tape.backward_weights().items()}
    assert_all_close(weights, {name: together[name] for name in weights})


def test_a_nan_stays_between_the_resets_of_its_row(backend):
    problem = random_problem(LSTM, 6, 2)
    problem = replace(problem, reset=np.isin(np.arange(6), [2, 4])[:, None].repeat(2, 1))
    x = problem.arrays["x"].copy()
    x[3, 1, 0] = np.nan
    found, clean = problem.changed({"x": x}).gradients(backend), problem.gradients(backend)
    clean["x"][2:4, 1] = np.nan
    for name in ("x", "state:0", "state:1"):
        np.testing.assert_array_equal(found[name], clean[name])
    assert np.isnan(found["weight_hh_l0"]).all()


@pytest.mark.parametrize("cell", [cells.RNN(), cells.LSTM(), cells.GRU()], ids=repr)
def test_saturated_gates_pass_no_gradient(cell, backend):
    problem = random_problem(Spec(cell, 38, 19, direction="bidirectional"))
    gradients = problem.changed({"x": problem.arrays["x"] * 1e30}).gradients(backend)
    assert all(np.isfinite(gradient).all() for gradient in gradients.values())
    assert not gradients["x"].any() and not gradients["weight_ih_l0"].any()


def test_any_strides(backend):
    def scattered(array):
        return np.flip(np.flip(array).repeat(2, -1).T.copy().T[..., ::2])

    problem = random_problem(replace(LSTM, cell=own_cells.augru), resets=True)
    strided = replace(
        problem.changed({name: scattered(array) for name, array in problem.arrays.items()}),
        dy=scattered(problem.dy),
        dstate=tuple(map(scattered, problem.dstate)),
        reset=scattered(problem.reset),
    )
    assert_all_close(strided.gradients(backend), problem.gradients(backend), tolerance=0)


@pytest.mark.parametrize(
    ("backend", "recompute"),
    [("cpu", None), ("cpu", 256), pytest.param("reference", None, marks=pytest.mark.slow)],
)
def test_70000_steps(backend, recompute):
    """With h = x + h and ones everywhere, each gradient is a sum of whole numbers."""
    steps, spec = 70_000, Spec(cells.RNN("relu"), 1, 1, bias="none", dtype="float64")
    weights, ones = dict.fromkeys(spec.parameters, np.ones((1, 1))), np.ones((steps, 1))
    y, _, tape = recurra.train.forward(spec, weights, ones, recompute=recompute, backend=backend)
    count = np.arange(1, steps + 1)
    np.testing.assert_array_equal(y[:, 0], count)
    np.testing.assert_array_equal(tape.backward_data(ones).x[:, 0], count[::-1])
    gradients = tape.backward_weights()
    assert gradients["weight_ih_l0"] == count.sum()
    assert gradients["weight_hh_l0"] == (count[::-1] * (count - 1)).sum()
