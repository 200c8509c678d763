"""PyTorch's own samples for its recurrent modules."""

import copy

import pytest
import torch

import recurra.torch
from torch_models import assert_close, flat, with_gradients

NAMES = ["RNN", "LSTM", "GRU", "RNNCell", "LSTMCell", "GRUCell"]
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def entries():
    # Importing PyTorch's test kit forbids changes to the back ends' flags from then on.
    with torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.common_modules import module_db
    return {entry.module_cls: entry for entry in module_db}


def build(kind, sample):
    torch.manual_seed(0)
    return kind(*sample.constructor_input.args, **sample.constructor_input.kwargs)


def call(module, sample):
    return module(*sample.forward_input.args, **sample.forward_input.kwargs)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    "dtype", [torch.float64, pytest.param(torch.float32, marks=pytest.mark.slow)]
)
def test_samples(name, dtype, entries):
    entry = entries[getattr(torch.nn, name)]
    samples = entry.module_inputs_func(entry, "cpu", dtype, requires_grad=True, training=True)
    assert samples
    for sample in samples:
        stock = build(entry.module_cls, sample).to(dtype)
        ours = build(getattr(recurra.torch, name), sample).to(dtype)
        given = flat(sample.forward_input.args)
        expected = with_gradients(call(stock, sample), given, stock)
        assert_close(with_gradients(call(ours, sample), given, ours), expected)
        with torch.no_grad():
            results = flat(call(copy.deepcopy(ours).eval(), sample))
        assert_close(results, expected[: len(results)])


@pytest.mark.parametrize("name", NAMES)
def test_error_samples(name, entries):
    entry = entries[getattr(torch.nn, name)]
    cases = entry.module_error_inputs_func(entry, "cpu", torch.float32, False, training=True)
    assert cases
    for case in cases:
        with pytest.raises(case.error_type, match=case.error_regex):
            sample = case.module_error_input
            call(build(getattr(recurra.torch, name), sample), sample)
