"""The three steps: what they keep, what they skip and where they write."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

import own_cells
from gradients import assert_all_close, random_problem
from recurra import Spec, cells
from recurra.base import memory
from recurra.train import forward, initial_weights, tape_size

AUGRU = Spec(own_cells.augru, 3, 3, 3, direction="bidirectional", merge="sum", dtype="float64")
LSTM = replace(AUGRU, cell=cells.LSTM())
RECOMPUTE = pytest.mark.parametrize("recompute", [None, 2])


def ragged(spec):
    return random_problem(spec, 7, 4, lengths=[3, 0, 7, 6], resets=True)


@pytest.mark.parametrize("recompute", [1, 3, 7, 1000])
@pytest.mark.parametrize(
    "spec",
    [
        AUGRU,
        replace(AUGRU, layout="packed"),
        replace(LSTM, layout="batch_major", direction="reverse", merge="concat"),
        replace(LSTM, input_size=6, merge="concat", dropout=0.3, zoneout=0.3),
    ],
)
def test_recompute_changes_no_result(spec, recompute, backend):
    problem = ragged(spec)
    y, state, tape = problem.forward(backend, recompute=recompute)
    expected_y, expected_state, expected_tape = problem.forward(backend)
    assert_all_close(dict(enumerate((y, *state))), dict(enumerate((expected_y, *expected_state))))
    assert_all_close(problem.backward(tape), problem.backward(expected_tape))


def test_a_large_tape_is_reused_only_once_it_has_gone():
    spec = Spec(cells.LSTM(), 38, 19)
    random = np.random.default_rng(0)
    weights, dy = initial_weights(spec, random), np.ones((1000, 8, 19), np.float32)
    x, other = random.standard_normal((2, 1000, 8, 38), np.float32)
    expected = forward(spec, weights, x)[2].backward_data(dy).x
    tracemalloc.start()
    tape = forward(spec, weights, x)[2]
    _, taken = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert taken < tape_size(spec, 1000, 8)  # bytes against elements: under a quarter
    forward(spec, weights, other)
    np.testing.assert_array_equal(tape.backward_data(dy).x, expected)


def test_recompute_saves_memory():
    problem = random_problem(Spec(cells.LSTM(), 38, 19), 4000, 8)

    def peak(**options):
        problem.gradients("cpu", **options)
        memory.buffers.release()  # or the last tape would serve again, unseen
        tracemalloc.start()
        problem.gradients("cpu", **options)
        _, size = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return size

    assert peak(recompute=64) < peak() / 2


@RECOMPUTE
@pytest.mark.parametrize(
    "frozen",
    [
        ["x"],
        ["state", "inputs"],
        ["weights"],
        ["weight_hh_l1", "bias_ih_l2_reverse"],
        ["x", "state", "inputs", *(name for name in AUGRU.parameters if "_l0" in name)],
        ["x", "state", "inputs", *(name for name in AUGRU.parameters if name != "bias_hh_l2")],
    ],
)
def test_frozen_gradients_are_left_out_and_the_others_stay(frozen, recompute, backend):
    def group(name):
        kind = name.split(":")[0]
        return {"x": "x", "state": "state", "input": "inputs"}.get(kind, "weights")

    problem = ragged(AUGRU)
    expected = {
        name: gradient
        for name, gradient in problem.gradients(backend).items()
        if name not in frozen and group(name) not in frozen
    }
    assert_all_close(problem.gradients(backend, frozen=frozen, recompute=recompute), expected)


def test_what_is_frozen_takes_no_tape(backend):
    def size(*frozen):
        return tape_size(LSTM, 1000, 8, frozen=frozen, backend=backend)

    lower = [name for name in LSTM.parameters if "_l2" not in name]
    assert size("weights") < 0.8 * size()
    assert size("x", "state", *lower) == pytest.approx(size() / 3, rel=0.01)


@RECOMPUTE
def test_set_and_add(recompute, backend):
    problem = ragged(LSTM)
    tape = problem.forward(backend, recompute=recompute)[2]
    tape.backward_data(problem.dy, problem.dstate)
    once = tape.backward_weights()
    into = {name: np.full_like(weight, np.nan) for name, weight in problem.weights.items()}
    returned = tape.backward_weights(into)
    assert all(returned[name] is into[name] for name in into)
    assert_all_close(into, once, tolerance=0)
    tape.backward_weights(into, mode="add")
    assert_all_close(into, {name: 2 * gradient for name, gradient in once.items()})


@RECOMPUTE
def test_a_tape_serves_many_gradients_and_none_means_zeros(recompute, backend):
    problem = ragged(AUGRU)
    tape = problem.forward(backend, recompute=recompute)[2]
    whole = problem.backward(tape)
    from_y = replace(problem, dstate=None).backward(tape)
    from_state = replace(problem, dy=None).backward(tape)
    assert_all_close({name: from_y[name] + from_state[name] for name in whole}, whole)


@RECOMPUTE
def test_the_data_may_change_once_forward_returns(recompute, backend):
    problem = replace(ragged(AUGRU), lengths=np.array([3, 0, 7, 6]))
    expected = problem.gradients(backend, recompute=recompute)
    y, state, tape = problem.forward(backend, recompute=recompute)
    given = problem.arrays["x"], *problem.state, *problem.inputs.values()
    for array in (*given, problem.reset, problem.lengths, y, *state):
        array[...] = 99
    assert_all_close(problem.backward(tape), expected, tolerance=0)


@RECOMPUTE
@pytest.mark.parametrize("layout", ["time_major", "packed"])
def test_tape_size_is_exactly_what_a_buffer_needs(layout, recompute, backend):
    problem = ragged(replace(AUGRU, layout=layout))
    options = {"recompute": recompute, "backend": backend}
    size = tape_size(problem.spec, 7, 4, lengths=problem.lengths, **options)
    assert size <= tape_size(problem.spec, 7, 4, **options)
    memory = np.full(size + 200, np.nan)
    found = problem.gradients(buffer=memory[101 : 101 + size], **options)
    assert_all_close(found, problem.gradients(**options), tolerance=0)
    assert np.isnan(memory[:101]).all() and np.isnan(memory[101 + size :]).all()
    with pytest.raises(ValueError, match=rf"buffer has shape \({size - 1},\); expected \({size},"):
        problem.forward(buffer=memory[: size - 1], **options)


def test_initial_weights_follow_the_declarations():
    spec = Spec(cells.LayerNormLSTM(), 30, 100)
    weights = initial_weights(spec, seed=3)
    assert {n: w.shape for n, w in weights.items()} == {
        n: s for n, s, _ in spec.parameters.values()
    }
    assert all(weight.dtype == np.float32 for weight in weights.values())
    assert (weights["gain_c_l0"] == 1).all() and not weights["bias_c_l0"].any()
    quartiles = np.quantile(weights["weight_hh_l0"], np.linspace(0, 1, 5))
    np.testing.assert_allclose(quartiles, np.linspace(-0.1, 0.1, 5), atol=2e-3)
    assert_all_close(initial_weights(spec, seed=3), weights, tolerance=0)
    assert (initial_weights(spec)["weight_hh_l0"] != weights["weight_hh_l0"]).any()


def test_descent_on_weights_changed_in_place_learns_a_delay(backend):
    spec = Spec(cells.GRU(), 38, 19)
    weights, random = initial_weights(spec, seed=0), np.random.default_rng(0)
    losses = []
    for _ in range(150):
        x = np.zeros((8, 16, 38), np.float32)
        x[..., 0] = random.uniform(-0.5, 0.5, (8, 16))
        y, _, tape = forward(spec, weights, x, backend=backend)
        error = np.zeros_like(y)
        error[1:, :, 0] = y[1:, :, 0] - x[:-1, :, 0]
        losses.append(np.square(error).sum())
        tape.backward_data(error)
        for name, gradient in tape.backward_weights().items():
            weights[name] -= 0.05 * gradient / np.sqrt(np.square(gradient).mean() + 1e-3) / 5
    assert np.mean(losses[-10:]) < np.mean(losses[:10]) / 10
