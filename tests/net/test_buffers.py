"""Memory that the caller owns: results, workspaces and tapes."""

import tracemalloc

import numpy as np
import pytest

import recurra
from gradients import assert_all_close, random_problem
from nets import assert_same_bits, random_input, random_net, random_state
from option_checks import SIZE, double_spec
from recurra import train
from recurra.cells import AUGRU, LSTM, RNN

DEEP = {"num_layers": 3, "direction": "bidirectional", "merge": "sum"}


def junk(size):
    """It starts at an odd address, and reads as NaN."""
    return np.full(size + 1, 255, np.uint8)[1:]


def peak_memory(call):
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


@pytest.fixture(params=[1, 3])
def threads(request):
    before = recurra.get_num_threads()
    recurra.set_num_threads(request.param)
    yield
    recurra.set_num_threads(before)


def test_a_net_allocates_nothing_large_in_the_callers_memory(threads):
    net = random_net(RNN(), "cpu", SIZE, SIZE, dtype="float64", **DEEP)
    x, state = random_input(net, 2000, 12), random_state(net, 12)
    expected, workspace = net(x, state), junk(net.workspace_size(2000, 12))
    own = {"out": np.empty_like(x), "state_out": state, "workspace": workspace}
    assert peak_memory(lambda: net(x, state, **own)) < x.nbytes / 20
    assert_same_bits((own["out"], state), expected)
    few = {"x": x[:7, :3], "lengths": [7, 0, 2]}
    assert_same_bits(net(**few, workspace=workspace), net(**few))


def test_the_state_may_be_written_over_any_argument(backend):
    net = random_net(RNN(), backend, SIZE, SIZE, dtype="float64", **DEEP)
    x, (h,) = random_input(net, 6, 4), random_state(net, 4)
    expected = net(x, (h,))
    for pick in (lambda x, h: h[::-1, ::-1]), (lambda x, h: x):
        own = x.copy(), h.copy()
        y, (final,) = net(own[0], own[1:], state_out=(target := pick(*own),))
        assert final is target
        assert_same_bits((y, (final,)), expected)


def test_states_may_be_halves_of_one_array():
    net = random_net(LSTM(), "reference")
    x, both = random_input(net, 3, 2), np.empty((1, 2, 22), np.float32)
    net(x, state_out=tuple(np.split(both, 2, axis=2)))
    assert_same_bits(both, np.concatenate(net(x)[1], axis=2))


@pytest.mark.parametrize("recompute", [None, 64])
@pytest.mark.parametrize("lowest", [0, 1])
def test_training_allocates_nothing_large_in_the_callers_memory(recompute, lowest, threads):
    spec = double_spec(RNN(), **DEEP)
    problem = random_problem(spec, 1000, 12)
    frozen = ["x", "state", *(name for name in spec.parameters if "_l0" in name)] * lowest
    options = {"recompute": recompute, "frozen": frozen}
    expected = problem.gradients("cpu", **options)
    workspace = junk(train.workspace_size(spec, 1000, 12, **options))
    own = {"buffer": np.empty(train.tape_size(spec, 1000, 12, **options)), "workspace": workspace}
    own |= {"out": np.empty_like(problem.dy), "state_out": (np.empty_like(problem.state[0]),)}
    found = {name: np.full_like(array, np.nan) for name, array in expected.items()}
    out = None if lowest else (found["x"], (found["state:0"],), None)
    into = {name: array for name, array in found.items() if name in spec.parameters}

    def all_steps():
        tape = problem.forward("cpu", **options, **own)[2]
        workspace.fill(255)
        tape.backward_data(problem.dy, problem.dstate, out=out, workspace=workspace)
        workspace.fill(255)
        tape.backward_weights(into, workspace=workspace)

    assert peak_memory(all_steps) < problem.dy.nbytes / 4
    assert_all_close(found, expected, 0)
    assert_same_bits((own["out"], own["state_out"]), problem.forward("cpu", **options)[:2])


def test_gradients_may_be_written_over_those_that_came_in(backend):
    problem = random_problem(double_spec(AUGRU()), lengths=[5, 0, 3])
    expected, dy, dh = problem.gradients(backend), problem.dy.copy(), problem.dstate[0].copy()
    out = train.DataGradients(dy, (dh,), {"attention": np.full((5, 3, 1), np.nan)})
    result = problem.forward(backend)[2].backward_data(dy, (dh,), out=out)
    assert result.x is dy and result.state[0] is dh
    found = {"x": dy, "state:0": dh, "input:attention": out.inputs["attention"]}
    assert_all_close(found, {name: expected[name] for name in found}, 0)


def test_a_nets_refusals():
    net = random_net(RNN(), "cpu", SIZE, SIZE, dtype="float64")
    x, size = random_input(net, 4, 2), net.workspace_size(4, 2)
    y, space = np.empty_like(x), np.empty(size, np.uint8)
    inside = space[: y.nbytes].view(float).reshape(y.shape)
    for arguments, error, message in [
        (
            {"workspace": space[1:]},
            ValueError,
            rf"expected \({size},\) or longer, from workspace_s",
        ),
        ({"workspace": np.empty(size)}, TypeError, "workspace has dtype float64; expected uint8"),
        ({"workspace": bytes(size)}, TypeError, "workspace must be a NumPy array"),
        ({"workspace": junk(2 * size)[::2]}, ValueError, "workspace must be C-contiguous"),
        ({"workspace": space, "out": inside}, ValueError, "workspace shares memory with out"),
        ({"out": y, "state_out": (y[:1],)}, ValueError, r"state_out\[0\] shares memory with out"),
        ({"state_out": (y[0],)}, ValueError, r"state_out\[0\] has shape \(2, 5\); expected \(1, 2"),
        ({"state_out": y[:1]}, ValueError, "state_out must be a tuple"),
    ]:
        net(x)
        with pytest.raises(error, match=message):
            net(x, **arguments)
    with pytest.raises(ValueError, match="steps must be between 0 and"):
        net.workspace_size(-1, 2)


def test_trainings_refusals():
    problem = random_problem(double_spec(RNN()), 5, 1)
    buffer = np.empty(train.tape_size(problem.spec, 5, 1))
    inside, weight = buffer[:25].reshape(5, 1, 5), problem.weights["weight_hh_l0"][:, None]
    with pytest.raises(ValueError, match="out shares memory with the tape's buffer"):
        problem.forward("cpu", buffer=buffer, out=inside)
    with pytest.raises(ValueError, match=r"out shares memory with weights\['weight_hh_l0'\]"):
        problem.forward("cpu", out=weight)
    tape = problem.forward("cpu", buffer=buffer, frozen=["state"])[2]
    for arguments, error, message in [
        ({"out": (inside, None, None)}, ValueError, "out.x shares memory with the tape's buffer"),
        ({"out": (weight, None, None)}, ValueError, "out.x shares memory with weights"),
        ({"out": (None, problem.state, None)}, ValueError, "out.state must be None"),
        ({"out": problem.dy}, TypeError, r"out must be a tuple \(x, state, inputs\)"),
        ({"workspace": junk(8)}, ValueError, "from workspace_size"),
    ]:
        with pytest.raises(error, match=message):
            tape.backward_data(problem.dy, **arguments)
    assert_all_close(problem.backward(tape), problem.gradients("cpu", frozen=["state"]), 0)
