"""`recurra.load` on arrays with PyTorch's names, checked against PyTorch."""

import argparse
import io
import zipfile
from datetime import datetime

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import downloads
import own_cells
import recurra
from nets import assert_close, assert_same_bits, random_net
from recurra import cells


def save_npz(tensors, path, write=np.savez_compressed):
    with open(path, "wb") as file:
        write(file, **{name: tensor.numpy() for name, tensor in tensors.items()})


def save_zipped_anew(tensors, path):
    torch.save(tensors, file := io.BytesIO())
    with zipfile.ZipFile(file) as old, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))


WRITERS = {
    "safetensors": safetensors.torch.save_file,
    "npz": save_npz,
    "pt": torch.save,
    "compressed pt": save_zipped_anew,
    "old pt": lambda tensors, path: torch.save(tensors, path, _use_new_zipfile_serialization=False),
}


@pytest.fixture
def path(tmp_path):
    torch.manual_seed(0)
    return tmp_path / "weights.bin"  # the content tells the format


def assert_same_layer(path, layer, *arguments, **options):
    net = recurra.load(path, *arguments, backend="reference", **options)
    x = torch.randn(4, 2, layer.input_size, dtype=layer.weight_ih_l0.dtype)
    assert_close(net(x.numpy())[0], layer(x)[0].detach().numpy())


@pytest.mark.parametrize("form", WRITERS)
def test_the_only_layer_is_found_and_several_are_listed(form, path):
    model = nn.ModuleDict({"rnn": nn.LSTM(3, 5, 2, bidirectional=True, proj_size=2)})
    model["head"] = nn.Linear(4, 4)
    WRITERS[form](model.state_dict(), path)
    assert_same_layer(path, model["rnn"])
    model["rnn2"] = nn.GRU(3, 4, bias=False).double()
    model["deep"] = nn.Sequential(nn.RNN(2, 3, nonlinearity="relu", batch_first=True))
    WRITERS[form](model.state_dict(), path)
    with pytest.raises(ValueError, match=r"3 recurrent layers.*\n  'deep.0.'\n  'rnn.'\n  'rnn2.'"):
        recurra.load(path)
    with pytest.raises(ValueError, match=r"no recurrent layer at 'rn'.*\n  'deep.0.'"):
        recurra.load(path, "rn")
    assert_same_layer(path, model["rnn"], "rnn")
    assert_same_layer(path, model["rnn2"], prefix="rnn2.")
    with pytest.raises(ValueError, match="tanh from ReLU"):
        recurra.load(path, "deep")
    assert_same_layer(path, model["deep"][0], "deep", cells.RNN("relu"), layout="batch_major")


def test_a_checkpoint_is_searched_at_any_depth(path):
    layer, average = nn.GRU(3, 4), nn.GRU(3, 4)
    model = nn.ModuleDict({"module": nn.ModuleDict({"rnn": layer})})
    optimizer = torch.optim.Adam(model.parameters())
    layer(torch.ones(1, 1, 3))[0].sum().backward()
    optimizer.step()
    checkpoint = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": 3}
    torch.save(checkpoint, path)
    assert_same_layer(path, layer)
    checkpoint |= {"averages": [dict(average.named_parameters())], "itself": [checkpoint["epoch"]]}
    torch.save(checkpoint, path)
    for prefix in "rnn.", "model", "model.module.rnn.":
        assert_same_layer(path, layer, prefix)
    assert_same_layer(path, average, "averages.0")


@pytest.mark.parametrize("form", ["pt", "old pt"])
def test_a_training_scripts_notes_are_skipped(form, path):
    layer = nn.GRU(3, 4)
    notes = {"loss": np.float64(1), "mean": np.ones(3), "when": datetime(2020, 1, 1)}
    WRITERS[form](notes | {"args": argparse.Namespace(data=path), "net": layer.state_dict()}, path)
    assert_same_layer(path, layer)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("form", ["safetensors", "pt"])
def test_16_bit_weights_are_widened(form, dtype, path):
    layer = nn.LSTM(3, 4).to(dtype)
    WRITERS[form](layer.state_dict() | {"other.odd": torch.zeros(2).to(torch.float8_e4m3fn)}, path)
    assert_same_layer(path, layer.float())


def test_arrays_of_any_order_and_endianness(path):
    layer = nn.GRU(3, 4).double()
    arrays = {n: np.asfortranarray(t.numpy().astype(">f8")) for n, t in layer.state_dict().items()}
    with open(path, "wb") as file:
        np.savez(file, **arrays)
    assert_same_layer(path, layer)


def test_a_cell_module_and_a_users_cell(path):
    net = random_net(own_cells.readout, "reference", 3, 4)
    tensors = {f"own.{name}": torch.tensor(array) for name, array in net.weights.items()}
    torch.save(tensors | nn.GRUCell(2, 5).state_dict(prefix="step."), path)
    assert recurra.load(path, "step", backend="reference").spec == recurra.Spec(cells.GRU(), 2, 5)
    again = recurra.load(path, "own.", own_cells.readout, backend="reference")
    assert_same_bits(tuple(again.weights.values()), tuple(net.weights.values()))


def test_no_array_is_unpickled(path):
    with open(path, "wb") as file:
        np.savez(file, weight_ih_l0=np.array([datetime(2020, 1, 1)]))
    with pytest.raises(ValueError, match="dtype object"):
        recurra.load(path)


def test_odd_checkpoints(path):
    def refused(message, error=ValueError):
        with pytest.raises(error, match=message):
            recurra.load(path)

    layer = nn.GRU(3, 4)
    torch.save({"weight_ih_l0": torch.zeros(1).half().expand(1 << 22, 1 << 20)}, path)
    refused("but this machine has", MemoryError)
    torch.save(nn.GRU(3, 4, device="meta").state_dict(), path)
    refused("on meta")
    (loop := []).append(loop)
    torch.save(loop, path)
    refused("neither a spec nor weights")
    for form in "pt", "old pt":
        WRITERS[form](layer.state_dict(), path)
        path.write_bytes(path.read_bytes()[:-40])
        refused("truncated")


@pytest.mark.slow
def test_the_speaker_encoders_own_checkpoint(path):
    with zipfile.ZipFile(downloads.speaker_encoder_wheel()) as wheel:
        path.write_bytes(wheel.read("resemblyzer/pretrained.pt"))
    model = nn.ModuleDict({"lstm": nn.LSTM(40, 256, 3)})
    model.load_state_dict(torch.load(path, "cpu")["model_state"], strict=False)
    net = recurra.load(path, backend="reference")
    for name, tensor in model["lstm"].state_dict().items():
        assert_same_bits(net.weights[name], tensor.numpy())
