"""Random nets and arguments for the inference tests, and their comparison with the oracles."""

import numpy as np

import oracles
import recurra
from recurra import cells

SHIPPED = {
    "rnn": cells.RNN(),
    "rnn-relu": cells.RNN("relu"),
    "lstm": cells.LSTM(),
    "lstm-peepholes": cells.LSTM(peepholes=True),
    "lstm-projected": cells.LSTM(proj_size=3),
    "gru": cells.GRU(),
    "gru-before": cells.GRU(reset="before"),
    "layernorm-lstm": cells.LayerNormLSTM(),
    "layernorm-gru": cells.LayerNormGRU(),
    "slstm": cells.SLSTM(),
    "mingru": cells.MinGRU(),
    "indrnn": cells.IndRNN(),
}
# The largest error allowed, as a share of the largest finite magnitude expected (at least 1).
TOLERANCE = {"float32": 1e-5, "float64": 1e-13}
WIDTH = 11  # tests share it as input and hidden size, and so share their compiled code


def random_weights(spec, seed=0):
    """No weight is left at a neutral value, such as a gain of 1, that would hide its misuse."""
    random, weights = np.random.default_rng(seed), {}
    for name, shape, initial in spec.parameters.values():
        bound = shape[1] ** -0.5 if len(shape) == 2 else 0.5
        weight = (initial or 0) + random.uniform(-bound, bound, shape)
        weights[name] = weight.astype(spec.compute_dtype)
    return weights


def random_net(cell, backend, input_size=WIDTH, hidden_size=WIDTH, num_layers=1, **options):
    spec = recurra.Spec(cell, input_size, hidden_size, num_layers, **options)
    return recurra.Net(spec, random_weights(spec), backend=backend)


def random_input(net, *leading, seed=1):
    shape = (*leading, net.spec.input_size)
    return np.random.default_rng(seed).standard_normal(shape).astype(net.spec.dtype)


def random_state(net, batch, seed=2):
    """Positive, as the sLSTM's normaliser must be."""
    spec, random = net.spec, np.random.default_rng(seed)
    rows = spec.num_layers * spec.directions, batch
    return tuple(random.uniform(0.2, 1, (*rows, w)).astype(spec.dtype) for w in spec.state_sizes)


def assert_close(got, expected, tolerance=None):
    """Of arrays, or nested tuples of them. NaN and infinities must be in the same places."""
    if isinstance(expected, tuple):
        assert isinstance(got, tuple)
        for one, other in zip(got, expected, strict=True):
            assert_close(one, other, tolerance)
        return
    assert got.shape == expected.shape
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
    atol = (tolerance or TOLERANCE[got.dtype.name]) * scale
    np.testing.assert_allclose(got, expected, rtol=0, atol=atol)


def assert_same_bits(got, expected):
    if isinstance(expected, tuple):
        for one, other in zip(got, expected, strict=True):
            assert_same_bits(one, other)
    else:
        np.testing.assert_array_equal(got, expected, strict=True)


def run_checked(net, x, state=None, *, call=None, step=None, **arguments):
    """The result of a time-major call, once it has been compared with the oracle's."""
    result = (call or net)(x, state, **arguments)
    assert {array.dtype.name for array in (result[0], *result[1])} == {net.spec.dtype}
    assert_close(result, oracles.run(net.spec, net.weights, x, state, step=step, **arguments))
    return result
