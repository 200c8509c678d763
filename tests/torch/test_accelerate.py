"""`accelerate` changes the speed and nothing else; `restore` undoes it."""

import copy
import logging
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import recurra.torch
from processes import run_python
from recurra.torch import accelerate, restore
from torch_models import WIDTH, Model, assert_close, assert_same_training, loss, random, twins


class Initialised(nn.GRU):
    def reset_parameters(self):
        for weight in self.parameters():
            nn.init.normal_(weight, std=0.3)


def test_in_place_and_back(caplog):
    names = "RNN", "LSTM", "GRU", "RNNCell", "LSTMCell", "GRUCell"
    model = nn.ModuleDict({name: getattr(nn, name)(3, 4) for name in names})
    modules, parameters = list(model.modules()), list(model.parameters())
    with caplog.at_level(logging.INFO, "recurra"):
        assert accelerate(accelerate(model)) is model
    for name in names:
        assert type(model[name]) is getattr(recurra.torch, name)
        assert caplog.messages.count(f"accelerate: replaced {name} ({name})") == 1
    assert all(a is b for a, b in zip(model.modules(), modules, strict=True))
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert restore(model) is model
    assert [type(model[name]) for name in names] == [getattr(nn, name) for name in names]


def test_hooks_and_an_earlier_optimizer_go_on_working():
    stock, _ = twins()
    ours, calls, x = copy.deepcopy(stock), [], random(5, 3, WIDTH)
    ours.register_forward_pre_hook(lambda *_: calls.append("before"))
    ours.register_forward_hook(lambda *_: calls.append("after"))
    ours.weight_hh_l0.register_hook(lambda _: calls.append("gradient"))
    optimizers = [torch.optim.SGD(layer.parameters(), 0.1) for layer in (ours, stock)]
    accelerate(ours)
    for layer, optimizer in list(zip((ours, stock), optimizers, strict=True)) * 3:
        optimizer.zero_grad()
        loss(layer(x)).backward()
        optimizer.step()
    assert calls == ["before", "after", "gradient"] * 3
    assert_close(list(ours.parameters()), list(stock.parameters()))


@pytest.mark.parametrize("first", [True, False], ids=["then accelerated", "once accelerated"])
def test_a_parametrization(first):
    stock, ours = twins()
    parametrizations.weight_norm(stock, "weight_hh_l0")
    if first:
        ours = accelerate(copy.deepcopy(stock))
    else:
        parametrizations.weight_norm(ours, "weight_hh_l0")
    assert isinstance(ours, recurra.torch.LSTM) and not isinstance(stock, recurra.torch.LSTM)
    x = random(5, 3, WIDTH)
    for _ in range(2):
        assert_same_training(ours, stock, x)
        for layer in stock, ours:
            layer.parametrizations.weight_hh_l0.original0.data.mul_(2)
    restored = restore(copy.deepcopy(ours))
    assert not isinstance(restored, recurra.torch.LSTM)
    assert_close(restored(x), stock(x))
    parametrize.remove_parametrizations(ours, "weight_hh_l0")
    assert type(ours) is recurra.torch.LSTM
    assert_close(ours(x), stock(x))


def test_pruning():
    stock, ours = twins()
    for layer in stock, ours:
        prune.l1_unstructured(layer, "weight_hh_l0", 0.5)
    assert_same_training(ours, stock, random(5, 3, WIDTH))


def test_a_subclass_without_a_forward_keeps_its_class():
    stock = Initialised(WIDTH, WIDTH).double()
    ours = pickle.loads(pickle.dumps(accelerate(copy.deepcopy(stock))))
    assert isinstance(ours, Initialised) and isinstance(ours, recurra.torch.GRU)
    assert_same_training(ours, stock, random(5, 3, WIDTH))
    assert type(restore(ours)) is Initialised


def test_finding_nothing_is_reported(caplog):
    accelerate(nn.Sequential(nn.GRU(3, 4)))
    assert not caplog.messages
    accelerate(nn.Linear(3, 4))
    assert "found no recurrent layer or cell of torch.nn in Linear" in caplog.text
    accelerate(nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 4)))
    assert "it holds Linear, Tanh. recurra.torch.enable() reaches" in caplog.text


@pytest.mark.filterwarnings("ignore")
def test_scripted_and_quantized_layers_are_named(caplog):
    quantized = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.GRU(3, 4)), {nn.GRU})
    accelerate(nn.ModuleList([nn.GRU(3, 4), torch.jit.script(nn.LSTM(3, 4)), quantized]))
    scripted, narrow = caplog.messages
    assert "left 1 (RecursiveScriptModule), as it is TorchScript; recurra.torch.enable" in scripted
    assert "left 2.0 (GRU), as it is quantized" in narrow


def test_no_other_library_is_imported():
    run_python("""
        import sys, torch, recurra.torch
        recurra.torch.restore(recurra.torch.accelerate(torch.nn.GRU(3, 4)))
        assert not {"keras", "stable_baselines3", "sb3_contrib"} & set(sys.modules)
    """)


def test_restore_does_not_drop_an_option():
    layer = recurra.torch.GRU(3, 4, zoneout=0.1)
    with pytest.warns(UserWarning, match="has no zoneout"):
        assert type(restore(layer)) is recurra.torch.GRU


@pytest.mark.filterwarnings("ignore")
def test_quantize_dynamic_needs_restore_first():
    model = Model(twins(dtype=torch.float32)[1])
    quantize = torch.ao.quantization.quantize_dynamic
    assert type(quantize(model, {nn.LSTM}).layer) is recurra.torch.LSTM
    assert type(quantize(restore(model), {nn.LSTM}).layer) is torch.ao.nn.quantized.dynamic.LSTM


@pytest.mark.parametrize("function", [accelerate, restore])
def test_only_modules(function):
    with pytest.raises(TypeError, match=r"got list.*enable\(\)"):
        function([nn.GRU(3, 4)])
