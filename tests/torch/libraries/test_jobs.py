"""Real jobs in real libraries give stock's results, with `accelerate` and under `enable()`."""

import contextlib
import copy
import time

import numpy as np
import pytest
import torch
from torch import nn

import jobs
import recurra.torch
from recurra.torch import explain
from torch_models import assert_close

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def traced(function, *args):
    """What the function returns, and the back ends that ran its recurrent calls."""
    results = []
    calls = explain(lambda: results.append(function(*args)))
    return results[0], {call.backend for call in calls}


def under_both(function):
    """The results of a seeded function, stock and under `enable()`, and the back ends of that."""
    outcomes = []
    for context in contextlib.nullcontext, recurra.torch.enable:
        torch.manual_seed(0)
        with context():
            outcomes.append(traced(function))
    (stock, none), (ours, backends) = outcomes
    assert not none
    return stock, ours, backends


@pytest.mark.parametrize("name", ["sb3", "keras_dropout", "deepar", "darts", "torchscript"])
def test_training_ends_at_the_same_weights(name, request):
    if in_keras := name.startswith("keras"):
        request.getfixturevalue("keras")
    make, clock = getattr(jobs, name), time.process_time
    early, stock = (jobs.run(make, "stock", clock, brief)[1] for brief in (True, False))
    for way in ["enable"] if name in ("darts", "torchscript") else ["accelerate", "enable"]:
        (_, ours), backends = traced(jobs.run, make, way, clock)
        assert jobs.difference(ours, stock, early) < 1e-3
        # On the CPU, Keras never calls PyTorch's recurrent operators.
        assert ("cpu" in backends) != (in_keras and way == "enable")


def test_a_loaded_sb3_model():
    from sb3_contrib import RecurrentPPO

    jobs.sb3(True).model.save("model.zip")
    stock, ours, backends = under_both(lambda: RecurrentPPO.load("model.zip").predict(np.ones(4)))
    np.testing.assert_allclose(ours[1], stock[1], atol=1e-6)
    assert backends == {"cpu"}


def test_a_torchscript_file():
    torch.jit.script(jobs.Forecaster(nn.LSTM)).save("model.pt")
    stock, ours, backends = under_both(lambda: torch.jit.load("model.pt")(torch.randn(3, 9, 8)))
    assert_close(ours, stock)
    assert backends == {"cpu"}


@pytest.mark.parametrize("frozen", [False, True], ids=["replaced by Opacus", "frozen"])
def test_opacus(frozen):
    import opacus
    from opacus.validators import ModuleValidator

    def private_epoch():
        model = jobs.Forecaster(nn.LSTM)
        model.rnn.requires_grad_(not frozen)
        assert ModuleValidator.is_valid(model) == frozen
        model = ModuleValidator.fix(model)
        assert type(model.rnn) is (nn.LSTM if frozen else opacus.layers.DPLSTM)
        model, optimizer, batches = opacus.PrivacyEngine().make_private(
            module=model,
            optimizer=torch.optim.SGD([w for w in model.parameters() if w.requires_grad], 0.5),
            data_loader=torch.utils.data.DataLoader(torch.from_numpy(jobs.waves(24, 6, 8)), 8),
            noise_multiplier=0.1,
            max_grad_norm=1.0,
            poisson_sampling=False,
        )
        for batch in batches:
            optimizer.zero_grad()
            nn.functional.mse_loss(model(batch[:, :-1]), batch[:, 1:]).backward()
            optimizer.step()
        return list(model.parameters())

    stock, ours, backends = under_both(private_epoch)
    assert_close(ours, stock)
    assert backends == ({"cpu"} if frozen else set())


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("tool", ["quantize_dynamic", "quantize_fx"])
def test_quantization_finds_the_layer(kind, tool):
    from torch.ao import quantization
    from torch.ao.quantization import quantize_fx

    def quantized_and_plain():
        model, x = jobs.Forecaster(kind).eval(), torch.randn(3, 9, 8)
        if tool == "quantize_dynamic":
            narrow = quantization.quantize_dynamic(model, {kind})
        else:
            mapping = quantization.QConfigMapping()
            mapping.set_object_type(kind, quantization.default_dynamic_qconfig)
            prepared = quantize_fx.prepare_fx(copy.deepcopy(model), mapping, (x,))
            narrow = quantize_fx.convert_fx(prepared)
        assert type(narrow.rnn) is getattr(torch.ao.nn.quantized.dynamic, kind.__name__)
        return [narrow(x), model(x)]

    stock, ours, backends = under_both(quantized_and_plain)
    assert_close(ours, stock)
    assert backends == {"cpu"}
