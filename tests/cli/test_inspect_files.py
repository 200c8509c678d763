"""`recurra inspect` on the files that are no ONNX model."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn
from typer.testing import CliRunner

from nets import random_net
from recurra import cells
from recurra.cli import app


def inspect(*arguments, status=0):
    result = CliRunner().invoke(app, ["inspect", *map(str, arguments)])
    assert result.exit_code == status, result.output
    return result.output


def test_a_saved_net(tmp_path):
    random_net(cells.GRU(), "reference", 3, 4).save(path := tmp_path / "net.safetensors")
    text = inspect(path)
    assert "a safetensors file, with 1 recurrent layer." in text and "108 parameters" in text
    assert "weight_dtype='int8'" in inspect(path, "--weight-dtype", "int8")
    assert "are for ONNX models" in inspect(path, "--shape", "x=1", status=1)
    path.write_bytes(path.read_bytes()[:-1] + b"\x01")
    assert "checksum" in inspect(path, status=1)


def test_every_layer_of_a_checkpoint(tmp_path):
    layers = {"a\x1b[2J": nn.LSTM(3, 4), "plain": nn.RNN(2, 2), "head": nn.Linear(1, 1)}
    torch.save(nn.ModuleDict(layers).state_dict(), path := tmp_path / "model.pt")
    facts = json.loads(inspect(path, "--json"))
    lstm, plain = facts["layers"]
    assert facts["format"] == "a PyTorch checkpoint"
    assert lstm["parameters"] == sum(p.numel() for p in layers["a\x1b[2J"].parameters())
    assert "head.weight" in lstm["left_out"][0]
    assert plain["prefix"] == "plain." and "tanh from ReLU" in plain["error"]
    assert r"--prefix 'a\x1b[2J.'" in (text := inspect(path)) and "\x1b" not in text


def test_a_keras_file():
    text = inspect(Path(__file__).parents[1] / "loading/keras2/weights.h5")
    assert "--prefix 'both'" in text and "warning: the layer 'both' has weights but no" in text


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"\x1c\0\0\0TFL3" + bytes(20), "TensorFlow Lite"), (b"a,b\n1,2\n3,4\n", "no safetensors")],
)
def test_an_unread_format_is_not_called_damaged(content, message, tmp_path):
    (path := tmp_path / "model").write_bytes(content)
    assert message in (text := inspect(path, status=1)) and "damaged" not in text
