"""`recurra.load` on weights in JSON, checked against PyTorch."""

import json

import pytest
import torch
from torch import nn

import recurra
from nets import assert_close
from recurra.loading import json_file, select

X = torch.linspace(-1, 1, 12).reshape(6, 2, 1)


@pytest.fixture
def path(tmp_path):
    torch.manual_seed(0)
    return tmp_path / "amp.json"


def lists(module):
    return {name: tensor.tolist() for name, tensor in module.state_dict().items()}


def assert_same_layer(path, layer, **options):
    net = recurra.load(path, backend="reference", **options)
    assert_close(net(X.numpy())[0], layer(X)[0].detach().numpy())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_guitarml(encoding, path):
    model = nn.ModuleDict({"rec": nn.LSTM(1, 8), "lin": nn.Linear(8, 1)})
    document = {"model_data": {"unit_type": "LSTM", "skip": 1}, "state_dict": lists(model)}
    path.write_text("\r\n " + json.dumps(document, indent=1), encoding)
    assert_same_layer(path, model["rec"])
    arrays, skip = select(path, "rec", None, {}).left_out
    assert "lin.weight" in arrays and "input to its output" in skip


def test_a_bare_state_dict(path):
    layer = nn.utils.parametrizations.weight_norm(nn.GRU(1, 3, 2), "weight_hh_l0", dim=None)
    path.write_text(json.dumps(lists(layer)))
    assert_same_layer(path, layer)


def test_an_rtneural_model(path):
    layer = nn.LSTM(1, 3)
    weights = [layer.weight_ih_l0.T, layer.weight_hh_l0.T, layer.bias_ih_l0 + layer.bias_hh_l0]
    lstm = {"type": "lstm", "activation": "", "weights": [one.tolist() for one in weights]}
    document = {"in_shape": [None, None, 1], "layers": [lstm, {"type": "dense"}], "in_skip": 1}
    path.write_text(json.dumps(document))
    assert_same_layer(path, layer, layout="time_major")
    assert select(path, None, None, {}).left_out == ["the layers 1.dense, in_skip"]
    lstm["activation"] = "relu"
    path.write_text(json.dumps(document))
    with pytest.warns(UserWarning, match="which RTNeural ignores"):
        assert_same_layer(path, layer, layout="time_major")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"weight_ih_l0": [[1, 2], [3]]}', "'weight_ih_l0' is not a regular array"),
        ('{"weight_ih_l0": [["1", null]]}', "not a regular array"),
        ('{"weight_ih_l0": [[1e300]]}', "overflow"),
        ('{"weight_ih_l0": [[1, 2', "not valid JSON.*column 24"),
        ('{"a":' * 100_000, "not valid JSON"),
        ('{"in_shape": [1], "layers": [3]}', "layer 0 has no type"),
        ('{"in_shape": [1], "layers": [{"type": "gru", "weights": [[1]]}]}', "two kernels"),
    ],
    ids=lambda text: text[:30],
)
def test_bad_json(text, message, path):
    path.write_text(text)
    with pytest.raises(ValueError, match=message):
        recurra.load(path)


def test_the_limit(path):
    with open(path, "wb") as file:
        file.write(b"{")
        file.truncate(json_file.MAX_BYTES + 1)
    with pytest.raises(ValueError, match="the limit is 67,108,864"):
        recurra.load(path)
