"""Each refusal names the argument, what came and what was expected."""

import numpy as np
import pytest

import recurra
from nets import SHIPPED, random_net, random_weights

X, H = np.zeros((5, 3, 11), np.float32), np.zeros((1, 3, 11), np.float32)
SPEC = recurra.Spec(SHIPPED["lstm"], 11, 11)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"x": X[..., 1:]}, ValueError, r"x has shape \(5, 3, 10\); expected \(steps, batch, 11\)"),
        ({"x": X[0, 0]}, ValueError, r"x has shape \(11,\)"),
        ({"x": X[None]}, ValueError, r"x has shape \(1, 5, 3, 11\)"),
        ({"x": X.astype(float)}, TypeError, "x has dtype float64; expected float32"),
        ({"x": X.astype(np.int32)}, TypeError, "x has dtype int32; expected float32"),
        ({"x": X.astype(">f4")}, TypeError, "x has dtype >f4; expected float32"),
        ({"x": None}, TypeError, "x must be an array, got NoneType"),
        ({"x": [[1.0], [1.0, 2.0]]}, ValueError, "x is not a regular array"),
        ({"state": H}, ValueError, r"state must be a tuple .* \['h', 'c'\], got ndarray"),
        ({"state": (H,)}, ValueError, r"state must be a tuple .* got 1"),
        ({"state": (H, None)}, TypeError, r"state\[1\] must be an array"),
        ({"state": (H, H.astype(float))}, TypeError, r"state\[1\] has dtype float64"),
        ({"state": (H, H[..., 1:])}, ValueError, r"\(1, 3, 10\); expected \(1, 3, 11\)"),
        ({"lengths": [5, 5]}, ValueError, r"lengths has shape \(2,\); expected \(3,\)"),
        ({"lengths": [5.0, 5, 5]}, TypeError, "lengths has dtype float64; expected integers"),
        ({"lengths": np.uint64([1, 2**63, 1])}, ValueError, r"lengths\[1\] is 9223372036854775808"),
        ({"reset": np.zeros((5, 3))}, TypeError, "reset has dtype float64; expected bool"),
        ({"reset": np.zeros(3, bool)}, ValueError, r"reset has shape \(3,\); expected \(5, 3\)"),
        ({"inputs": {"gate": X}}, ValueError, r"inputs must be a dict of \[\], got \['gate'\]"),
        ({"out": X[1:].copy()}, ValueError, r"out has shape \(4, 3, 11\); expected \(5, 3, 11\)"),
        ({"out": X.astype(float)}, TypeError, "out has dtype float64; expected float32"),
        ({"out": X.tolist()}, TypeError, "out must be a NumPy array, got list"),
        ({"out": np.broadcast_to(X, X.shape)}, ValueError, "out is read-only"),
    ],
)
def test_calls(arguments, error, message, backend):
    net = random_net(SPEC.cell, backend)
    for _ in "a first call", "a call after a good one of the same shape":
        with pytest.raises(error, match=message):
            net(**{"x": X} | arguments)
        net(X, (H, H))


@pytest.mark.parametrize(
    ("x", "lengths", "message"),
    [
        (X[:, 0], None, "layout='packed' needs lengths"),
        (X[:, 0], [2, 3], "lengths must not increase"),
        (X[:, 0], [2, 2], "lengths add up to 4; expected 5"),
        (X, [5], r"x has shape \(5, 3, 11\); expected \(total, 11\)"),
    ],
)
def test_packed_calls(x, lengths, message, backend):
    with pytest.raises(ValueError, match=message):
        random_net(SPEC.cell, backend, layout="packed")(x, lengths=lengths)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"cell": recurra.cells.LSTM}, TypeError, "cell must be a cell such as"),
        ({"input_size": 0}, ValueError, "input_size must be between 1 and 1048576, got 0"),
        ({"hidden_size": 2.0}, TypeError, "hidden_size must be an integer, got 2.0"),
        ({"hidden_size": 2**40}, ValueError, "hidden_size must be between 1 and"),
        ({"num_layers": 10**6}, ValueError, "num_layers must be between 1 and 1024"),
        ({"direction": "both"}, ValueError, "direction must be one of 'forward', .* got 'both'"),
        ({"bias": False}, ValueError, "bias must be one of 'both', .* got False"),
        ({"dtype": "int8"}, ValueError, "dtype must be one of 'float32', 'float64'"),
        ({"merge": "sum"}, ValueError, "merge='sum' needs direction='bidirectional'"),
        ({"dropout": float("nan")}, ValueError, "dropout must be a number from 0 to 1"),
        ({"batch_first": True}, TypeError, "batch_first"),
    ],
)
def test_specs(options, error, message):
    with pytest.raises(error, match=message):
        recurra.Spec(**{"cell": SPEC.cell, "input_size": 3, "hidden_size": 4} | options)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"bias_hh_l0": None}, ValueError, r"missing \['bias_hh_l0'\]"),
        ({"bias_hh_l1": np.zeros(44)}, ValueError, r"unexpected \['bias_hh_l1'\]"),
        ({"bias_hh_l0": np.zeros(43)}, ValueError, r"_l0'\] has shape \(43,\); expected \(44,\)"),
        ({"bias_hh_l0": np.zeros(44, complex)}, TypeError, "has dtype complex128"),
    ],
)
def test_weights(change, error, message, backend):
    weights = {name: w for name, w in (random_weights(SPEC) | change).items() if w is not None}
    with pytest.raises(error, match=message):
        recurra.Net(SPEC, weights, backend=backend)


def test_settings():
    with pytest.raises(ValueError, match=r"backend must be one of .* got 'fast'"):
        random_net(SPEC.cell, "fast")
    with pytest.raises(ValueError, match="the number of threads must be between 1 and 256, got 0"):
        recurra.set_num_threads(0)


def test_requests_that_cannot_fit_in_memory(backend):
    net = random_net(SPEC.cell, backend)
    with pytest.raises(MemoryError, match=r"the output .* needs [\d,.]+ GiB, but this machine has"):
        net(np.broadcast_to(X[0, 0], (10**7, 10**6, 11)))
    with pytest.raises(MemoryError, match=r"the state .* needs"):
        net(np.broadcast_to(X[0, 0], (0, 10**12, 11)))
    with pytest.raises(MemoryError, match=r"the state .* needs"):
        net.stream(10**12)
    huge = recurra.Spec(SPEC.cell, 2**20, 2**20)
    weights = {name: np.broadcast_to(X[0, 0, 0], p.shape) for name, p in huge.parameters.items()}
    with pytest.raises(MemoryError, match=r"the weights.* needs"):
        recurra.Net(huge, weights, backend=backend)
