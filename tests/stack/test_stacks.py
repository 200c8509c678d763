"""Skip input, bias modes, the ways to join directions, fills and `output_len`."""

import pickle
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

import oracles
import recurra
from gradients import assert_all_close, assert_matches_finite_differences, random_problem
from nets import SHIPPED, assert_close, random_input, random_net, random_weights
from option_checks import (
    SIZE,
    assert_backward_is_right,
    assert_forward_is_right,
    double_spec,
    loud_problem,
    packed,
)
from recurra.cells import GRU, LSTM, RNN

BOTH = {"direction": "bidirectional"}
STACKS = [
    {"fill": -7.0, "num_layers": 2},
    {"fill": np.nan, "merge": "sum", **BOTH},
    {"output_len": 1},
    {"output_len": 3, "num_layers": 3, "fill": np.inf},
    {"output_len": 9, "num_layers": 2},
    {"output_len": 2, "direction": "reverse", "fill": 1.0},
    {"output_len": 3, "num_layers": 4, "merge": "sum", **BOTH},
    {"output_len": 2, "num_layers": 3, "merge_at": "end", **BOTH},
    {"num_layers": 3, "merge_at": "end", **BOTH},
    {"num_layers": 4, "merge_at": "end", "merge": "sum", "fill": 2.0, **BOTH},
    {"num_layers": 2, "merge": "sum", "reverse_cell": RNN("softsign"), **BOTH},
    {"num_layers": 2, "merge_at": "end", "reverse_cell": GRU(), **BOTH},
    {"num_layers": 2, "merge": "sum", "input_mode": "skip", **BOTH},
]


@pytest.mark.parametrize("options", STACKS, ids=str)
def test_a_stack_follows_its_equations(options, backend):
    assert_forward_is_right(double_spec(RNN(), **options), backend)
    assert_backward_is_right(double_spec(RNN(), **options), backend, recompute=True)


@pytest.mark.parametrize("name", SHIPPED)
@pytest.mark.parametrize("bias", ["both", "input", "recurrent", "none"])
def test_skip_input_and_bias_modes_with_every_cell(name, bias):
    spec = double_spec(SHIPPED[name], 2, input_mode="skip", bias=bias)
    assert "weight_ih_l0" not in spec.parameters
    assert "weight_ih_l1" in spec.parameters
    assert_forward_is_right(spec, "reference")


@pytest.mark.parametrize(
    "name", [n if n == "lstm" else pytest.param(n, marks=pytest.mark.slow) for n in SHIPPED]
)
def test_skip_input_on_the_cpu(name):
    spec = double_spec(SHIPPED[name], input_mode="skip")
    assert_forward_is_right(spec, "cpu")
    assert_backward_is_right(spec, "cpu")


def test_skip_input_gives_cudnns_known_answer(backend):
    spec = double_spec(GRU(), input_mode="skip")
    weights = {name: np.zeros(p.shape) for name, p in spec.parameters.items()}
    y, _ = recurra.Net(spec, weights, backend=backend)(np.ones((1, SIZE)))
    np.testing.assert_allclose(y, 0.204824, atol=1e-6)


@pytest.mark.parametrize("layout", ["batch_major", "packed"])
@pytest.mark.parametrize("options", [STACKS[3], STACKS[6]], ids=str)
def test_output_len_in_other_layouts(layout, options, backend):
    spec, lengths = double_spec(RNN(), layout=layout, **options), np.array([6, 4, 2, 0])
    weights, x = random_weights(spec), np.random.default_rng(0).standard_normal((6, 4, SIZE))
    y, state = oracles.run(spec, weights, x, lengths=lengths)
    x, y = (packed(a, lengths) if layout == "packed" else a.swapaxes(0, 1) for a in (x, y))
    assert_close(recurra.Net(spec, weights, backend=backend)(x, lengths=lengths), (y, state))
    problem = random_problem(replace(spec, fill=0), 6, 4, lengths=list(lengths))
    assert_matches_finite_differences(problem, backend)


def test_output_len_over_many_rows_steps_and_repeated_calls():
    net = random_net(RNN(), "cpu", SIZE, SIZE, dtype="float64", output_len=5, fill=3)
    x, lengths = random_input(net, 130, 110), np.random.default_rng(0).integers(0, 131, 110)
    assert_close(net(x, lengths=lengths), oracles.run(net.spec, net.weights, x, lengths=lengths))
    for few in x[:9, :2], x[:9, :2], x[:3, :2], x[:0]:
        assert_close(net(few), oracles.run(net.spec, net.weights, few))


def test_output_len_stores_no_other_step():
    net = random_net(RNN(), "cpu", SIZE, SIZE, dtype="float64", output_len=2)
    x = random_input(net, 50_000, 2)
    net(x[:10])
    tracemalloc.start()
    y, _ = net(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert y.shape == (2, 2, SIZE)
    assert peak < x.nbytes / 10


def test_frozen_lower_layers_under_a_merge_at_the_end(backend):
    problem = loud_problem(double_spec(RNN(), **STACKS[9], output_len=2))
    lower = [name for name in problem.weights if "_l0" in name or "_l1" in name]
    found = problem.gradients(backend, frozen=["x", "state", *lower])
    assert_all_close(found, {k: a for k, a in problem.gradients(backend).items() if k in found})


def test_two_stacks_draw_dropout_masks_of_their_own():
    spec = double_spec(RNN("affine"), 2, merge_at="end", dropout=0.5, bias="none", **BOTH)
    weights = {name: np.eye(SIZE) * ("ih" in name) for name in spec.parameters}
    y = recurra.train.forward(spec, weights, np.ones((20, 4, SIZE)), seed=0, backend="reference")[0]
    assert set(np.unique(y)) == {0, 2}
    assert 0.3 < (y[..., :SIZE] == y[..., SIZE:]).mean() < 0.7
    assert_backward_is_right(spec, "reference")


def test_specs_that_say_the_same_are_equal():
    spec = double_spec(RNN(), fill=float("nan"), **BOTH)
    same = [
        replace(spec, fill=np.float32("nan"), reverse_cell=RNN(), compute_dtype=np.float64),
        pickle.loads(pickle.dumps(spec)),
    ]
    assert all(other == spec and hash(other) == hash(spec) for other in same)


@recurra.cell()
def joined(p, x, h):
    return p.linear("all", recurra.math.concat(x, h))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"input_mode": "skip", "input_size": 3}, ValueError, "equal to hidden_size; got 3 and 4"),
        ({"input_mode": "skip", "cell": joined}, ValueError, "applies p.linear to x"),
        ({"merge_at": "end"}, ValueError, "merge_at='end' needs direction='bidirectional'"),
        ({"reverse_cell": GRU()}, ValueError, r"reverse_cell=GRU\(\) needs direction="),
        ({"reverse_cell": LSTM(), **BOTH}, ValueError, "the same states and inputs"),
        ({"reverse_cell": "relu", **BOTH}, TypeError, "reverse_cell must be a cell"),
        ({"output_len": 0}, ValueError, "output_len must be between 1 and"),
        ({"fill": None}, TypeError, "fill must be a number, got None"),
        ({"fill": 1e5, "dtype": "float16"}, ValueError, "beyond the range of float16"),
        ({"fill": 10**400}, ValueError, "beyond the range of float32"),
    ],
)
def test_refusals(options, error, message):
    with pytest.raises(error, match=message):
        recurra.Spec(**{"cell": RNN(), "input_size": 4, "hidden_size": 4} | options)
