"""Inputs on which other libraries fail, on every cell, through a net and through a stream."""

import numpy as np
import pytest

import oracles
import recurra
from nets import (
    SHIPPED,
    assert_close,
    assert_same_bits,
    random_input,
    random_net,
    random_state,
    run_checked,
)


@pytest.fixture
def net(cell, backend):
    return random_net(cell, backend, num_layers=2)


@pytest.fixture(params=["net", "stream"])
def call(request, net):
    def through_a_stream(x, state=None, **arguments):
        stream = net.stream(x.shape[1])
        if state is not None:
            stream.state = state
        return stream.step(x, **arguments), stream.state

    return net if request.param == "net" else through_a_stream


def test_an_empty_row_outputs_zeros_and_keeps_its_state(net, call):
    state = random_state(net, 3)
    y, final = run_checked(net, random_input(net, 5, 3), state, lengths=[0, 5, 3], call=call)
    assert not y[:, 0].any()
    assert_same_bits(tuple(a[:, 0] for a in final), tuple(a[:, 0] for a in state))


@pytest.mark.parametrize(("steps", "batch"), [(0, 3), (5, 0), (0, 0)])
def test_no_steps_or_no_rows(net, call, steps, batch):
    x, state = random_input(net, steps, batch), random_state(net, batch)
    for lengths in None, [0] * batch:
        y, final = call(x, state, lengths=lengths)
        assert y.shape == (steps, batch, net.spec.output_size)
        assert_same_bits(final, state)
        assert not any(map(np.shares_memory, final, state))
    run_checked(net, x, call=call)  # the declared initial values


@pytest.mark.parametrize(("lengths", "row"), [([7, 5, 3], 0), ([5, -1, 3], 1), ([1, 1, 2**40], 2)])
def test_a_length_out_of_range_names_its_row_and_the_limit(net, call, lengths, row):
    with pytest.raises(ValueError, match=rf"lengths\[{row}\] is {lengths[row]}; expected 0 to 5"):
        call(random_input(net, 5, 3), lengths=lengths)


def test_steps_past_the_longest_row_are_zeros(net, call):
    x, out = random_input(net, 5, 3), np.full((5, 3, net.spec.output_size), np.nan, np.float32)
    y, _ = run_checked(net, x, lengths=[2, 3, 1], call=call)
    assert len(y) == 5
    assert not y[np.arange(5)[:, None] >= [2, 3, 1]].any()
    assert_same_bits(call(x, lengths=[2, 3, 1], out=out)[0], y)


def test_each_row_of_an_unsorted_batch_equals_that_row_alone(cell, backend):
    net = random_net(cell, backend, num_layers=2, direction="bidirectional")
    x, lengths = random_input(net, 7, 5), [3, 7, 1, 7, 4]
    y, final = run_checked(net, x, lengths=lengths)
    for row, length in enumerate(lengths):
        assert_close((y[:length, row], tuple(a[:, row] for a in final)), net(x[:length, row]))


@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
def test_padding_has_no_effect(cell, backend, poison):
    net = random_net(cell, backend, num_layers=2, direction="bidirectional")
    x, lengths = random_input(net, 6, 4), [2, 6, 0, 5]
    expected, padding = net(x, lengths=lengths), np.arange(6)[:, None] >= lengths
    x[padding] = poison
    assert_same_bits(net(x, lengths=lengths, reset=padding), expected)


def test_nan_stays_in_its_row_until_a_reset(net, call):
    x, reset = random_input(net, 8, 3), np.zeros((8, 3), bool)
    x[2, 1, 4], reset[6, 1] = np.nan, True
    y, _ = run_checked(net, x, reset=reset, call=call)
    expected = np.zeros(y.shape, bool)
    expected[2:6, 1] = True
    assert_same_bits(np.isnan(y), expected)


def test_a_reset_drops_a_state_of_nan(net, call):
    x, state = random_input(net, 3, 2), tuple(a * np.nan for a in random_state(net, 2))
    assert_same_bits(call(x, state, reset=[[True] * 2, [False] * 2, [False] * 2]), call(x))


@pytest.mark.parametrize("name", ["rnn", "lstm", "lstm-peepholes", "lstm-projected", "gru"])
@pytest.mark.parametrize("value", [np.inf, -np.inf])
def test_an_infinite_input_saturates_the_gates(name, value, backend):
    net = random_net(SHIPPED[name], backend, num_layers=2)
    x = random_input(net, 4, 3)
    x[1, 2, 5] = value
    assert np.isfinite(run_checked(net, x)[0]).all()


def test_tiny_inputs_keep_their_relative_accuracy(cell, backend):
    net = random_net(cell, backend, bias="none")
    x = random_input(net, 5, 3) * np.float32(1e-6)
    expected, _ = oracles.run(net.spec, net.weights, x)
    assert np.abs(net(x)[0] - expected).max() <= 1e-5 * np.abs(expected).max()


# A variance of 1e60 is beyond float32, so the normalised cells meet these inputs in float64.
@pytest.mark.parametrize("name", SHIPPED)
def test_huge_inputs_saturate_cleanly(name, backend):
    dtype = "float64" if name.startswith("layernorm") else "float32"
    net = random_net(SHIPPED[name], backend, dtype=dtype)
    y, _ = run_checked(net, random_input(net, 4, 3) * np.float32(1e30))
    assert np.isfinite(y).all()


def test_softplus_of_huge_inputs(backend):
    @recurra.cell()
    def soft(p, x, h):
        return recurra.math.softplus(x)

    x = np.float32([[1e30, -1e30, 100, -100, 0]])
    y, _ = random_net(soft, backend, 5, 5)(x)
    np.testing.assert_allclose(y, np.logaddexp(0, x.astype(np.float64)), rtol=1e-6, atol=1e-37)


@pytest.mark.parametrize("rows", [2, 4])
def test_a_state_of_the_wrong_rows_names_both_shapes(net, call, rows):
    with pytest.raises(ValueError, match=rf"shape \(2, {rows}, \d+\); expected \(2, 3, \d+\)"):
        call(random_input(net, 5, 3), random_state(net, rows))


def test_unbatched_input_with_a_batched_state_names_both_shapes(net):
    with pytest.raises(ValueError, match=r"shape \(2, 1, \d+\).*x of shape \(5, 11\)"):
        net(random_input(net, 5), random_state(net, 1))


@pytest.mark.parametrize("direction", ["forward", "reverse"])
def test_seventy_thousand_steps(direction):
    net = random_net(SHIPPED["lstm"], "cpu", direction=direction)
    run_checked(net, random_input(net, 70_000, 1))


def test_a_state_decays_through_the_subnormals_to_zero(backend):
    spec = recurra.Spec(SHIPPED["rnn"], 11, 11, bias="none")
    weights = {"weight_ih_l0": np.zeros((11, 11)), "weight_hh_l0": np.eye(11) / 2}
    x, h = np.zeros((160, 11), np.float32), np.full((1, 11), 2.0**-20, np.float32)
    y, _ = recurra.Net(spec, weights, backend=backend)(x, (h,))
    expected = 2.0 ** (-21.0 - np.arange(160))
    np.testing.assert_allclose(y[:, 0], expected, rtol=1e-4, atol=2.0**-120)
    assert not y[-1].any()
