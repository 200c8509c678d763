"""The masks, read off the outputs of linear cells."""

import itertools

import numpy as np
import pytest

import recurra
from gradients import assert_all_close, random_problem
from own_cells import running_sum
from recurra import Net, Spec, TraceError, cells
from recurra.train import forward

STEPS, BATCH, WIDTH = 40, 50, 37
ONES = np.ones((STEPS, BATCH, WIDTH), np.float32)


@recurra.cell()
def copy_input(p, x, h):
    return x


@recurra.cell()
def show_product(p, x, h):
    """Outputs what a product sees of the state, less what other operations see."""
    return p.linear("hh", h, bias=False) - h, h


@recurra.cell(states=("a", "b"))
def copy_twice(p, x, a, b):
    return recurra.math.concat(a, b), x, x


def output(spec, backend, x=ONES, seed=1):
    return forward(spec, {}, x, seed=seed, backend=backend)[0]


def assert_chance(hits, chance):
    """Within five standard deviations of a binomial count."""
    assert abs(hits.mean() - chance) < 5 * (chance * (1 - chance) / hits.size) ** 0.5


def assert_independent_draws(hits, rate):
    assert_chance(hits, rate)
    for axis in range(hits.ndim):
        along = np.moveaxis(hits, axis, 0)
        assert_chance(along[:-1:2] & along[1::2], rate**2)


@pytest.mark.parametrize("rate", [0.1, 0.75])
def test_dropout_is_drawn_for_every_unit_row_and_step(rate, backend):
    y = output(Spec(copy_input, WIDTH, WIDTH, 2, dropout=rate), backend)
    np.testing.assert_allclose(np.unique(y), [0, 1 / (1 - rate)], rtol=1e-6)
    assert_independent_draws(y == 0, rate)


def test_dropout_acts_between_layers_only_and_each_has_its_own_mask(backend):
    assert (output(Spec(copy_input, WIDTH, WIDTH, dropout=0.75), backend) == 1).all()
    assert_chance(output(Spec(copy_input, WIDTH, WIDTH, 3, dropout=0.75), backend) > 0, 0.25**2)


def test_both_directions_read_one_dropped_input(backend):
    spec = Spec(copy_input, WIDTH, WIDTH, 2, direction="bidirectional", merge="sum", dropout=0.75)
    assert np.unique(output(spec, backend)).tolist() == [0, 16]


def test_a_rate_of_one_drops_everything(backend):
    assert not output(Spec(copy_input, WIDTH, WIDTH, 2, dropout=1), backend).any()


def test_input_dropout_is_drawn_once_a_sequence(backend):
    y = output(Spec(copy_input, WIDTH, WIDTH, input_dropout=0.5), backend)
    assert (y == y[0]).all() and np.unique(y).tolist() == [0, 2]
    assert_independent_draws(y[0] == 0, 0.5)


def test_recurrent_dropout_masks_only_what_products_read(backend):
    spec = Spec(show_product, WIDTH, WIDTH, recurrent_dropout=0.5)
    weights = {"weight_hh_l0": np.eye(WIDTH)}
    y, (h,), _ = forward(spec, weights, ONES, (ONES[:1],), seed=1, backend=backend)
    assert (h == 1).all() and (y == y[0]).all() and np.unique(y).tolist() == [-1, 1]
    assert_independent_draws(y[0] < 0, 0.5)


def test_recurrent_dropout_is_refused_where_it_would_do_nothing():
    with pytest.raises(TraceError, match="recurrent_dropout needs a cell that applies"):
        Spec(cells.MinGRU(), 3, 3, recurrent_dropout=0.5)


def test_zoneout_keeps_old_values_and_inference_takes_the_expectation(backend):
    spec = Spec(running_sum, WIDTH, WIDTH, zoneout=0.25)
    growth = np.diff(output(spec, backend), axis=0, prepend=0)
    assert np.unique(growth).tolist() == [0, 1]
    assert_independent_draws(growth == 0, 0.25)
    y, _ = Net(spec, {}, backend=backend)(ONES)
    np.testing.assert_allclose(y, 0.75 * ONES.cumsum(0))


def test_zoneout_lets_an_infinite_state_become_finite():
    problem = random_problem(Spec(cells.SLSTM(), 3, 3, zoneout=0.25), state=False)
    _, state = Net(problem.spec, problem.weights, backend="reference")(problem.arrays["x"])
    assert np.isfinite(state).all()


def test_masks_of_other_states_and_seeds_are_unrelated(backend):
    spec, x = Spec(copy_twice, WIDTH, WIDTH, zoneout=0.5), ONES.cumsum(0)
    masks = [
        kept != x[:-1]
        for seed in (0, 1, 1 << 32, (1 << 64) - 1)
        for kept in np.split(output(spec, backend, x, seed)[1:], 2, axis=-1)
    ]
    for a, b in itertools.combinations(masks, 2):
        assert_chance(a == b, 0.5)


def test_a_seed_repeats_and_no_seed_does_not(backend):
    spec = Spec(copy_input, WIDTH, WIDTH, 2, dropout=0.75)
    np.testing.assert_array_equal(output(spec, backend, seed=5), output(spec, backend, seed=5))
    assert (output(spec, backend, seed=None) != output(spec, backend, seed=None)).any()


def test_inference_drops_nothing(backend):
    spec = Spec(copy_input, WIDTH, WIDTH, 2, dropout=0.75, input_dropout=0.5)
    assert (Net(spec, {}, backend=backend)(ONES)[0] == 1).all()


@pytest.mark.parametrize("seed", [0, (1 << 64) - 3])
def test_back_ends_draw_the_same_masks(seed):
    rates = {"dropout": 0.3, "input_dropout": 0.1, "recurrent_dropout": 0.2, "zoneout": (0.1, 0.4)}
    spec = Spec(cells.LSTM(), 38, 19, 2, direction="bidirectional", **rates)
    problem = random_problem(spec, 6, 7, lengths=[3, 6, 0, 1, 6, 5, 2], resets=True)
    found, expected = (problem.gradients(name, seed=seed) for name in ("cpu", "reference"))
    assert_all_close(found, expected, tolerance=1e-5)
