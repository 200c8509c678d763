"""Which weights are quantized, to what, and which are refused."""

import numpy as np
import pytest

import nets
import recurra
from recurra.stack import weight_dtypes


def lstm(weight_dtype, input_size=40):
    return recurra.Spec(recurra.cells.LSTM(), input_size, 24, 2, weight_dtype=weight_dtype)


@pytest.mark.parametrize("weight_dtype", ["float16", "bfloat16", "int8"])
@pytest.mark.parametrize("seed", range(8))
def test_rounding_twice_changes_nothing(weight_dtype, seed):
    spec, random = lstm(weight_dtype), np.random.default_rng(seed)
    draws = [random.standard_cauchy, random.standard_normal, np.ones, np.zeros]
    weights = {
        name: (draws[seed % 4](p.shape).clip(-99, 99) * 10.0 ** random.integers(-38, 3)).astype("f")
        for name, p in spec.parameters.items()
    }
    once = weight_dtypes.rounded(spec, weights)
    for name, array in weight_dtypes.rounded(spec, once).items():
        np.testing.assert_array_equal(array, once[name], strict=True)


def test_only_the_first_input_product_keeps_16_bits_under_int8():
    stored = weight_dtypes.stored(spec := lstm("int8"), nets.random_weights(spec))
    assert {name: a.dtype.name for name, a in stored.items() if a.ndim == 2} == {
        "weight_ih_l0": "int16",
        "weight_hh_l0": "int8",
        "weight_ih_l1": "int8",
        "weight_hh_l1": "int8",
    }
    integers = stored["weight_hh_l1"].astype(int)
    assert np.abs(integers[:, 1:] + integers[:, :-1]).max() == 128
    assert stored["bias_hh_l1"].dtype == np.float32


@pytest.mark.parametrize(
    ("weight_dtype", "value"),
    [("float16", 65520), ("float16", np.nan), ("bfloat16", 3.4e38), ("int8", -np.inf)],
)
def test_a_weight_out_of_range_is_refused_by_name(weight_dtype, value):
    weights = nets.random_weights(spec := lstm(weight_dtype))
    weights["weight_hh_l1"][3, 5] = value
    with pytest.raises(ValueError, match=f"weight_hh_l1.*{weight_dtype}"):
        recurra.Net(spec, weights)


def test_an_integer_matrix_past_the_limit_is_refused():
    spec = lstm("int8", 16385)
    with pytest.raises(ValueError, match=r"weight_ih_l0.*16385 columns.*16384"):
        recurra.Net(spec, nets.random_weights(spec))
