"""`recurra.precision.compare`."""

from dataclasses import replace

import numpy as np
import pytest

import oracles
import recurra
from nets import random_input, random_net, random_state
from recurra import cells
from recurra.precision import compare

NET = random_net(cells.GRU(), "reference", fill=np.nan)
X = random_input(NET, 6, 3)


def test_the_figures_are_those_of_independent_runs():
    arguments = {"lengths": [6, 0, 2], "reset": X[..., 0] > 1}
    results = compare(NET, X, state := random_state(NET, 3), **arguments, seconds=0).results
    assert list(results) == ["float32", "float16", "bfloat16", "int8"]
    assert (results["float32"].largest_error, results["float32"].relative_error) == (0, 0)
    assert results["float32"].least_cosine == pytest.approx(1, abs=1e-12)

    def truncated(array):  # to bfloat16, rounding to the nearest
        return ((array.view(np.uint32) + 0x8000) & 0xFFFF0000).view(np.float32)

    rounded = {name: truncated(w) if w.ndim == 2 else w for name, w in NET.weights.items()}
    live = np.arange(6)[:, None] < arguments["lengths"]
    a, b = (
        oracles.run(NET.spec, w, X, state, **arguments)[0][live] for w in (NET.weights, rounded)
    )
    cosines = [u @ v / np.sqrt((u @ u) * (v @ v)) for u, v in zip(a, b, strict=True)]
    found = results["bfloat16"]
    assert found.largest_error == pytest.approx(abs(a - b).max(), rel=1e-2)
    assert found.relative_error == pytest.approx(np.sqrt(np.sum((a - b) ** 2) / np.sum(a**2)), 1e-2)
    assert 1 - found.least_cosine == pytest.approx(1 - min(cosines), rel=1e-2)

    matrix, biases, scales = 33 * 11, 2 * 33 * 4, 2 * 33 * 4
    sizes = [8 * matrix, 4 * matrix, 4 * matrix, 3 * matrix + scales]
    assert [result.bytes - biases for result in results.values()] == sizes
    assert all(result.seconds > 0 for result in results.values())


def test_described_data_counts_no_padding_either():
    options = {"weight_dtypes": ["float16"], "seconds": 0}
    data = recurra.SeqData(X[:, :, None], lengths=[6, 0, 2], fill=np.nan)
    found = compare(NET, data, **options).results["float16"]
    expected = compare(NET, X, lengths=[6, 0, 2], **options).results["float16"]
    assert found.relative_error == pytest.approx(expected.relative_error)


def test_a_precision_that_cannot_hold_the_weights_is_left_out_with_the_reason():
    weights = NET.weights | {"weight_hh_l0": NET.weights["weight_hh_l0"] * 1e6}
    net = recurra.Net(NET.spec, weights, backend="reference")
    comparison = compare(net, X, weight_dtypes=["float16", "bfloat16"], seconds=0)
    heads, first, second, last = str(comparison).splitlines()
    assert len(heads) == len(first) == len(second)
    assert first.split()[:6] == ["float32", "0.0e+00", "0.0e+00", "1.000000", "3.2", "kB"]
    assert second.startswith("bfloat16")
    assert last.startswith("float16 is left out: weights['weight_hh_l0'] holds")


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ({"weight_dtype": "int8"}, {}, "rounded to int8 already"),
        ({"dtype": "float64"}, {}, "dtype='float32'"),
        ({}, {"weight_dtypes": ["int4"]}, "got 'int4'"),
        ({}, {"seconds": np.inf}, "seconds must be"),
        ({}, {"x": X[:0]}, "no output"),
        ({}, {"x": X * np.nan}, "holds NaN"),
        ({}, {"x": X[..., :2]}, "x has shape"),
    ],
)
def test_refusals(options, arguments, message):
    net = recurra.Net(replace(NET.spec, **options), NET.weights, backend="reference")
    with pytest.raises(ValueError, match=message):
        compare(net, **{"x": X, "weight_dtypes": []} | arguments)


@pytest.mark.parametrize("names", ["int8", iter(["int8"])], ids=["string", "iterator"])
def test_the_precisions_must_be_listed(names):
    with pytest.raises(TypeError, match="weight_dtypes must be a"):
        compare(NET, X, weight_dtypes=names)
