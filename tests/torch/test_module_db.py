"""PyTorch's own samples for its recurrent modules."""

import copy

import pytest
import torch
from torch.utils._pytree import tree_map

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


def on_our_kernels(name, sample):
    """Left to itself, a cell gives every step that needs gradients to PyTorch's kernels."""
    return recurra.torch.accelerate(build(getattr(recurra.torch, name), sample), backend="cpu")


def call(module, sample):
    return module(*sample.forward_input.args, **sample.forward_input.kwargs)


@pytest.mark.parametrize("name", NAMES)
def test_samples(name, entries):
    entry, dtype = entries[getattr(torch.nn, name)], torch.float64
    samples = entry.module_inputs_func(entry, "cpu", dtype, requires_grad=True, training=True)
    assert samples
    for sample in samples:
        stock = build(entry.module_cls, sample).to(dtype)
        ours = on_our_kernels(name, sample).to(dtype)
        given = flat(sample.forward_input.args)
        expected = with_gradients(call(stock, sample), given, stock)
        assert_close(with_gradients(call(ours, sample), given, ours), expected)
        with torch.no_grad():
            results = flat(call(copy.deepcopy(ours).eval(), sample))
        assert_close(results, expected[: len(results)])
        if "Cell" not in name:
            with recurra.torch.enable():
                assert recurra.torch.explain(call, stock, sample)
                assert_close(with_gradients(call(stock, sample), given, stock), expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_float32_is_about_as_close_to_float64_as_pytorchs(name, entries):
    """The samples' large inputs magnify rounding, so float32 cannot be judged by float32."""
    entry, worst = entries[getattr(torch.nn, name)], [0.0, 0.0]
    for sample in entry.module_inputs_func(entry, "cpu", torch.float32, True, training=True):
        given, exact = sample.forward_input.args, build(entry.module_cls, sample).double()
        doubled = tree_map(
            lambda t: t.double() if t is not None and t.is_floating_point() else t, given
        )
        truth = with_gradients(exact(*doubled), given, exact)
        for k, module in enumerate([build(entry.module_cls, sample), on_our_kernels(name, sample)]):
            for got, want in zip(with_gradients(module(*given), given, module), truth, strict=True):
                assert got.isfinite().all()
                error = (got - want).abs().max() / want.abs().max().clamp(min=1)
                worst[k] = max(worst[k], error.item())
    assert 0 < worst[1] <= 4 * worst[0]


@pytest.mark.parametrize("name", NAMES)
def test_error_samples(name, entries):
    entry = entries[getattr(torch.nn, name)]
    cases = entry.module_error_inputs_func(entry, "cpu", torch.float32, False, training=True)
    assert cases
    for case in cases:
        with pytest.raises(case.error_type, match=case.error_regex):
            sample = case.module_error_input
            call(build(getattr(recurra.torch, name), sample), sample)
        with recurra.torch.enable(), pytest.raises(case.error_type, match=case.error_regex):
            call(build(entry.module_cls, sample), sample)
