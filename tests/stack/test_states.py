"""An initial state that all rows share, and the state of dropout."""

import pickle

import numpy as np
import pytest

import oracles
import recurra
from gradients import assert_matches_finite_differences, random_problem
from nets import assert_close, assert_same_bits, random_input, random_net, random_state
from option_checks import SIZE, double_spec
from recurra.cells import LSTM, RNN


def test_all_rows_start_from_a_state_without_rows(backend):
    net = random_net(LSTM(), backend, SIZE, SIZE, 2, dtype="float64")
    x, (h, c) = random_input(net, 4, 3), random_state(net, 3)
    expected = oracles.run(net.spec, net.weights, x, (h, c[:, :1].repeat(3, 1)))
    for _ in range(2):
        assert_close(net(x, (h, c[:, 0])), expected)
    (stream := net.stream(3)).state = h, c[:, 0]
    assert_close((stream.step(x), stream.state), expected)


@pytest.mark.parametrize("shape", [(2, 1, SIZE), (3, SIZE), (1, SIZE), (SIZE,)])
def test_no_other_shape_is_shared(shape):
    net = random_net(RNN(), "reference", SIZE, SIZE, 2, dtype="float64")
    with pytest.raises(ValueError, match=r"expected \(2, 3, 5\).*, or \(2, 5\) for all rows"):
        net(random_input(net, 4, 3), (np.zeros(shape),))


@pytest.mark.parametrize("recompute", [None, 2])
def test_a_shared_state_gets_the_sum_of_the_rows_gradients(recompute, backend):
    problem = random_problem(double_spec(LSTM(), 2), lengths=[5, 0, 2])
    problem = problem.changed({"state:1": problem.state[1][:, 0]})
    assert problem.gradients(backend)["state:1"].shape == (2, SIZE)
    assert_matches_finite_differences(problem, backend, recompute=recompute)
    with pytest.raises(ValueError, match=r"dstate\[1\] has shape \(2, 5\); expected \(2, 3, 5\)$"):
        problem.forward(backend)[2].backward_data(None, problem.state)


def test_dropout_goes_on_from_a_saved_state(backend):
    problem = random_problem(double_spec(RNN(), 2, dropout=0.5))

    def outputs(generator, backend=backend):
        return tuple(problem.forward(backend, seed=generator)[0] for _ in range(2))

    generator = np.random.default_rng(1)
    first = outputs(generator)
    saved, pickled = generator.bit_generator.state, pickle.dumps(generator)
    second = outputs(generator)
    assert len({y.tobytes() for y in first + second}) == 4
    generator.bit_generator.state = saved
    with pytest.raises(ValueError, match="buffer has shape"):
        problem.forward(backend, seed=generator, buffer=np.empty(1))
    assert_same_bits(outputs(generator), second)
    assert_close(outputs(pickle.loads(pickled), "reference"), second)


def test_a_tape_keeps_its_masks_while_the_generator_moves_on(backend):
    problem = random_problem(double_spec(RNN(), 2, dropout=0.5))
    generator = np.random.default_rng(1)
    tape = problem.forward(backend, seed=generator)[2]
    recurra.train.initial_weights(problem.spec, generator)
    expected = problem.gradients(backend, seed=np.random.default_rng(1))
    assert_same_bits(problem.backward(tape)["x"], expected["x"])
