"""Wrong use is an error that names its cause."""

import copy

import numpy as np
import pytest

from gradients import assert_all_close, random_problem
from recurra import Spec, cells
from recurra.train import forward, initial_weights, tape_size

SPEC = Spec(cells.LSTM(), 3, 3, dtype="float64")
PROBLEM = random_problem(SPEC, 5, 2)
ROOMY = 100_000


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"seed": -1}, ValueError, "seed must be between 0 and"),
        ({"seed": 1 << 64}, ValueError, "seed must be between 0 and"),
        ({"seed": 0.5}, TypeError, "seed must be an integer"),
        ({"recompute": 0}, ValueError, "recompute must be between 1 and"),
        ({"recompute": True}, TypeError, "recompute must be an integer"),
        ({"frozen": "x"}, TypeError, "frozen must be a collection"),
        ({"frozen": ["weight_ih"]}, ValueError, r"frozen holds \['weight_ih'\]"),
        ({"frozen": ["x", "state", "weights"]}, ValueError, "no gradient to compute"),
        ({"lengths": [6, 1]}, ValueError, r"lengths\[0\] is 6"),
        ({"buffer": [0.0] * ROOMY}, TypeError, "buffer must be a NumPy array"),
        ({"buffer": np.empty(ROOMY, np.float32)}, TypeError, "buffer has dtype float32"),
        ({"buffer": np.empty((ROOMY, 1))}, ValueError, "buffer has shape"),
        ({"buffer": np.empty(())}, ValueError, "buffer has shape"),
        ({"buffer": np.empty(ROOMY)[::2]}, ValueError, "buffer must be C-contiguous"),
        ({"buffer": np.empty(8 * ROOMY + 1, np.uint8)[1:].view(float)}, ValueError, "aligned"),
        ({"buffer": read_only(np.empty(ROOMY))}, ValueError, "buffer is read-only"),
    ],
)
def test_bad_options(options, error, message, backend):
    with pytest.raises(error, match=message):
        PROBLEM.forward(backend, **options)


def test_bad_spec_weights_and_sizes():
    with pytest.raises(TypeError, match=r"spec must be a recurra\.Spec"):
        initial_weights(cells.LSTM())
    with pytest.raises(TypeError, match=r"spec must be a recurra\.Spec"):
        forward(PROBLEM.weights, SPEC, PROBLEM.arrays["x"])
    with pytest.raises(ValueError, match=r"weights\['bias_hh_l0'\] has shape \(3,\)"):
        PROBLEM.changed({"bias_hh_l0": np.zeros(3)}).forward("auto")
    with pytest.raises(ValueError, match="backend must be one of"):
        PROBLEM.forward("abacus")
    with pytest.raises(ValueError, match="steps must be between 0 and"):
        tape_size(SPEC, -1, 2)
    with pytest.raises(ValueError, match=r"lengths has shape \(3,\); expected \(2,\)"):
        tape_size(SPEC, 5, 2, lengths=[1, 2, 3])


@pytest.mark.parametrize("recompute", [None, 2])
def test_a_request_beyond_memory_is_refused(recompute, backend):
    x = np.broadcast_to(0.0, (1 << 30, 1 << 10, 3))
    with pytest.raises(MemoryError, match=r"the tape .* needs [\d,.]+ GiB"):
        forward(SPEC, PROBLEM.weights, x, recompute=recompute, backend=backend)


def test_weights_beyond_memory_are_refused():
    with pytest.raises(MemoryError, match="drawing the weights needs"):
        initial_weights(Spec(cells.LSTM(), 1 << 20, 1 << 20))


def test_bad_gradients_leave_the_tape_usable(backend):
    tape = PROBLEM.forward(backend)[2]
    with pytest.raises(ValueError, match=r"dy has shape \(4, 2, 3\); expected \(5, 2, 3\)"):
        tape.backward_data(PROBLEM.dy[:4])
    with pytest.raises(TypeError, match="dy has dtype float32; expected float64"):
        tape.backward_data(PROBLEM.dy.astype(np.float32))
    with pytest.raises(ValueError, match=r"dstate must be a tuple .* \['h', 'c'\], got 1"):
        tape.backward_data(PROBLEM.dy, PROBLEM.dstate[:1])
    with pytest.raises(ValueError, match=r"dstate\[1\] has shape \(1, 1, 3\); expected \(1, 2, 3"):
        tape.backward_data(PROBLEM.dy, (PROBLEM.dstate[0], PROBLEM.dstate[1][:, :1]))
    with pytest.raises(RuntimeError, match="backward_weights needs backward_data"):
        tape.backward_weights()
    with pytest.raises(TypeError, match="a tape cannot be copied"):
        copy.deepcopy(tape)
    assert_all_close(PROBLEM.backward(tape), PROBLEM.gradients(backend), tolerance=0)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"other": np.ones(1)}, ValueError, r"unexpected \['other'\]"),
        ({"weight_hh_l0": np.ones((3, 12))}, ValueError, r"into\['weight_hh_l0'\] has shape"),
        ({"weight_hh_l0": np.ones((3, 12)).T}, ValueError, "must be C-contiguous"),
        ({"bias_hh_l0": np.ones(12, np.float32)}, TypeError, "has dtype float32"),
        ({"bias_hh_l0": read_only(np.ones(12))}, ValueError, "is read-only"),
        ({"bias_hh_l0": PROBLEM.weights["bias_hh_l0"]}, ValueError, "with the weight itself"),
    ],
)
def test_a_bad_destination_is_refused_before_any_is_written(change, error, message, backend):
    tape = PROBLEM.forward(backend)[2]
    tape.backward_data(PROBLEM.dy)
    into = {name: np.ones_like(weight) for name, weight in PROBLEM.weights.items()} | change
    with pytest.raises(error, match=message):
        tape.backward_weights(into)
    assert (into["weight_ih_l0"] == 1).all()


def test_bad_modes_and_missing_destinations(backend):
    tape = PROBLEM.forward(backend)[2]
    tape.backward_data(PROBLEM.dy)
    with pytest.raises(ValueError, match="mode must be one of 'set', 'add'"):
        tape.backward_weights(mode="sum")
    with pytest.raises(ValueError, match="mode='add' needs into"):
        tape.backward_weights(mode="add")
    with pytest.raises(ValueError, match=r"missing \['weight_ih_l0', "):
        tape.backward_weights({})


@pytest.mark.parametrize("recompute", [None, 2])
def test_a_reused_or_overwritten_buffer_is_noticed(recompute, backend):
    buffer = np.empty(ROOMY)
    first = PROBLEM.forward(backend, buffer=buffer, recompute=recompute)[2]
    second = PROBLEM.forward(backend, buffer=buffer, recompute=recompute)[2]
    with pytest.raises(RuntimeError, match="buffer has been overwritten"):
        first.backward_data(PROBLEM.dy)
    second.backward_data(PROBLEM.dy)
    buffer[3:] = -1e300
    with pytest.raises(RuntimeError, match="buffer has been overwritten"):
        second.backward_weights()


def test_the_buffer_may_hold_no_argument(backend):
    buffer = np.zeros(ROOMY)
    inside = buffer[20:50].reshape(5, 2, 3)
    with pytest.raises(ValueError, match="x shares memory with the tape's buffer"):
        PROBLEM.changed({"x": inside}).forward(backend, buffer=buffer)
    tape = PROBLEM.forward(backend, buffer=buffer)[2]
    with pytest.raises(ValueError, match="dy shares memory with the tape's buffer"):
        tape.backward_data(inside)
    tape.backward_data(PROBLEM.dy)
    with pytest.raises(ValueError, match=r"into\['bias_ih_l0'\] shares memory with the tape's"):
        tape.backward_weights(tape.backward_weights() | {"bias_ih_l0": buffer[20:32]})
