"""`recurra.load` on Keras's files, checked against what Keras 3 computes and Keras 2 computed."""

import io
import json
import shutil
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch

import recurra
from nets import assert_close
from recurra import cells
from recurra.loading import select

KERAS_2 = Path(__file__).with_name("keras2")
RESULTS = dict(np.load(KERAS_2 / "results.npz"))
X = RESULTS["x"]
each_format = pytest.mark.parametrize("suffix", [".keras", ".h5"])
pytestmark = pytest.mark.filterwarnings("error:the layer")


def output(path, *arguments, x=X, **options):
    return recurra.load(path, *arguments, backend="reference", **options)(x)[0]


@each_format
@pytest.mark.parametrize("name", ["both", "inner.frozen", "leaky"])
def test_keras_2(name, suffix):
    assert_close(output(KERAS_2 / f"model{suffix}", name), RESULTS[name])


def test_keras_2s_cudnn_layers():
    path = KERAS_2 / "cudnn.h5"
    assert_close(output(path, "GRU", x=output(path, "LSTM")), RESULTS["cudnn"])


def test_the_stacks_are_listed():
    listed = r"3 recurrent layers.*\n  'both'  1 x bidirectional LSTM 3 -> 2\n  'inner.frozen'  2 x"
    with pytest.raises(ValueError, match=listed):
        recurra.load(KERAS_2 / "model.h5")
    lower = output(KERAS_2 / "model.h5", "frozen", num_layers=1)
    assert_close(output(KERAS_2 / "model.h5", "inner.trained", x=lower), RESULTS["inner.frozen"])


def test_keras_2s_weights_alone():
    with pytest.warns(UserWarning, match="no configuration"):
        assert_close(output(KERAS_2 / "weights.h5", "both"), RESULTS["both"])
        leaky = cells.RNN(cells.Activation("leaky_relu", 0.1))
        assert_close(output(KERAS_2 / "weights.h5", "leaky", leaky), RESULTS["leaky"])


@pytest.fixture
def edited(tmp_path):
    """A copy of Keras 2's model, open for writing."""
    with h5py.File(shutil.copy(KERAS_2 / "model.h5", tmp_path), "a") as file:
        yield file


def refused(file, message):
    path = file.filename
    file.close()
    with pytest.raises(ValueError, match=message):
        recurra.load(path, "leaky")


def replace_kernel(file):
    group = file["model_weights/leaky"]
    del group[name := group.attrs["weight_names"][0]]
    return group, name


def test_other_files_are_not_opened(edited, tmp_path):
    (tmp_path / "other").write_bytes(bytes(24))
    group, name = replace_kernel(edited)
    group.create_dataset(name, (3, 2), "f4", external=[(tmp_path / "other", 0, 24)])
    refused(edited, "lies in other files")


def test_links_are_not_followed(edited):
    group, name = replace_kernel(edited)
    group[name] = h5py.ExternalLink(KERAS_2 / "model.h5", f"{group.name}/{name}")
    refused(edited, "does not hold it")


def test_a_declared_size_is_checked(edited):
    group, name = replace_kernel(edited)
    group.create_dataset(name, (1 << 20, 1 << 10), "f4")
    refused(edited, "more than the file can hold")


def test_a_heap_that_hdf5_would_never_leave(tmp_path):
    content = bytearray((KERAS_2 / "model.h5").read_bytes())
    first_object = content.index(b"GCOL") + 16
    content[first_object : first_object + 16] = bytes(16)
    (path := tmp_path / "model.h5").write_bytes(content)
    with pytest.raises(ValueError, match="damaged HDF5 file: its heap"):
        recurra.load(path)


@pytest.mark.parametrize(
    ("limit", "message"),
    [
        ("hdf5.MAX_OBJECTS", "over 2 groups"),
        ("files.MAX_CONFIG_BYTES", "over 2 bytes"),
        ("layers.MAX_RECURRENT_LAYERS", "over 2 recurrent"),
    ],
)
def test_limits(limit, message, edited, monkeypatch):
    monkeypatch.setattr(f"recurra.loading.keras.{limit}", 2)
    refused(edited, message)


def test_a_users_activation_is_not_taken_for_kerass(edited):
    config = json.loads(edited.attrs["model_config"])
    own = {"class_name": "function", "module": "builtins", "config": "relu"}
    config["config"]["layers"][-1]["config"]["activation"] = own
    edited.attrs["model_config"] = json.dumps(config)
    refused(edited, "its activation 'relu' is none of Keras")


def test_pytorchs_names_in_hdf5(tmp_path, monkeypatch):
    layer = torch.nn.GRU(3, 4)
    with h5py.File(path := tmp_path / "arrays.h5", "w") as file:
        for name, tensor in layer.state_dict().items():
            file.create_dataset(f"rnn/{name}", data=tensor.numpy(), compression="gzip")
    assert_close(output(path, "rnn"), layer(torch.tensor(X))[0].detach().numpy())
    monkeypatch.setattr("recurra.loading.formats.find_spec", lambda name: None)
    with pytest.raises(ImportError, match="pip install h5py"):
        recurra.load(path)


def test_the_paths_of_keras_2_13_on_windows(tmp_path):
    with zipfile.ZipFile(KERAS_2 / "model.keras") as old, h5py.File(new := io.BytesIO(), "w") as to:
        with h5py.File(io.BytesIO(old.read("model.weights.h5"))) as weights:
            folder = "_layer_checkpoint_dependencies"
            for now, then in ("gru", "gru"), ("gru_1", "gru_2"):
                early = "\\".join([folder, "sequential", folder, then, "cell"])
                weights.copy(f"layers/sequential/layers/{now}/cell", to, early)
        to.flush()
        with zipfile.ZipFile(path := tmp_path / "model.keras", "w") as archive:
            archive.writestr("config.json", old.read("config.json"))
            archive.writestr("metadata.json", old.read("metadata.json"))
            archive.writestr("model.weights.h5", new.getvalue())
    assert_close(output(path, "inner.frozen"), RESULTS["inner.frozen"])


def saved(model, path):
    """With weights that are not the initial ones, of which the biases are zero."""
    draw = np.random.default_rng(0)
    model.set_weights([draw.uniform(-0.5, 0.5, one.shape) for one in model.get_weights()])
    model.save_weights(path) if path.name.endswith(".weights.h5") else model.save(path)
    return path


def sequential(keras, *layers):
    return keras.Sequential([keras.Input((None, 3)), *layers])


def computed(model, x=X):
    return model(x).detach().numpy()


ALL = {"return_sequences": True}
LAYERS = {
    "lstm": lambda k: [k.LSTM(4, **ALL)],
    "gru": lambda k: [k.GRU(4, **ALL)],
    "gru before": lambda k: [k.GRU(4, reset_after=False, **ALL)],
    "no bias": lambda k: [k.GRU(4, use_bias=False, **ALL)],
    "no bias, before": lambda k: [k.GRU(4, use_bias=False, reset_after=False, **ALL)],
    "relu": lambda k: [k.SimpleRNN(4, activation="relu", **ALL)],
    "linear": lambda k: [k.SimpleRNN(4, activation=None, **ALL)],
    "hard": lambda k: [k.LSTM(4, "softsign", "hard_sigmoid", **ALL)],
    "selu": lambda k: [k.LSTM(4, "selu", **ALL), k.LSTM(4, "selu", **ALL)],
    "swish": lambda k: [k.GRU(4, "swish", "hard_sigmoid", **ALL)],
    "mish before": lambda k: [k.GRU(4, "mish", reset_after=False, **ALL)],
    "leaky layer": lambda k: [k.GRU(4, k.LeakyReLU(0.4), **ALL)],
    "stack": lambda k: [k.LSTM(4, dropout=0.5, **ALL), k.Dropout(0.5), k.LSTM(4, **ALL)],
    "cell": lambda k: [k.RNN(k.LSTMCell(4), **ALL)],
    "cells": lambda k: [k.RNN([k.GRUCell(4), k.GRUCell(4)], **ALL), k.GRU(4, **ALL)],
    "both": lambda k: [k.Bidirectional(k.LSTM(4, **ALL)), k.Bidirectional(k.LSTM(4, **ALL))],
    "sum": lambda k: [k.Bidirectional(k.GRU(4, **ALL), "sum")],
    "both of cells": lambda k: [k.Bidirectional(k.RNN([k.LSTMCell(4), k.LSTMCell(4)], **ALL))],
    "own backward": lambda k: [
        k.Bidirectional(k.GRU(4, **ALL), backward_layer=k.GRU(4, "elu", go_backwards=True, **ALL))
    ],
}


@pytest.mark.slow
@each_format
@pytest.mark.parametrize("case", LAYERS)
def test_keras_3(case, suffix, keras, tmp_path):
    model = sequential(keras, *LAYERS[case](keras.layers))
    path = saved(model, tmp_path / f"model{suffix}")
    assert_close(output(path), computed(model))
    recurra.load(path, backend="reference").save(tmp_path / "net")
    assert_close(output(tmp_path / "net"), computed(model))


@pytest.mark.slow
@pytest.mark.parametrize("case", ["lstm", "gru", "gru before", "no bias"])
def test_keras_3s_weights_alone(case, keras, tmp_path):
    model = sequential(keras, *LAYERS[case](keras.layers))
    with pytest.warns(UserWarning, match="defaults are assumed"):
        assert_close(output(saved(model, tmp_path / "model.weights.h5")), computed(model))


@pytest.mark.slow
@each_format
def test_a_trained_model_with_other_layers(suffix, keras, tmp_path):
    k = keras.layers
    parts = [k.Dense(3, name="in"), k.LSTM(5, name="wide", **ALL), k.LSTM(2, name="narrow")]
    model = sequential(keras, *parts, k.Lambda(lambda x: x, output_shape=(2,), name="code"))
    model.compile("adam", "mse")
    model.train_on_batch(X, X[:, 0, :2])
    path = saved(model, tmp_path / f"model{suffix}")
    hidden = output(path, "wide", x=computed(parts[0]))
    assert_close(output(path, "narrow", x=hidden)[:, -1], computed(model))
    others, last = select(path, "narrow", None, {}).left_out
    assert others == "the layers wide, in, code" and "last step" in last


@pytest.mark.slow
@each_format
def test_where_a_net_differs_it_warns(suffix, keras, tmp_path):
    k, x = keras.layers, keras.Input((None, 3))
    y, state = k.GRU(3, return_state=True, name="encoder", **ALL)(x)
    results = {
        "decoder": k.GRU(3, name="decoder", **ALL)(y, initial_state=state),
        "back": k.GRU(3, go_backwards=True, name="back", **ALL)(x),
        "mean": k.Bidirectional(k.GRU(3, **ALL), "ave", name="mean")(x),
        "masked": k.GRU(3, name="masked", **ALL)(k.Masking()(x)),
    }
    path = saved(model := keras.Model(x, results), tmp_path / f"model{suffix}")
    expected = {name: value.detach().numpy() for name, value in model(X).items()}
    y, state = recurra.load(path, "encoder", backend="reference")(X)
    with pytest.warns(UserWarning, match="pass `state`"):
        decoder = recurra.load(path, "decoder", backend="reference")
    assert_close(decoder(y, state)[0], expected["decoder"])
    with pytest.warns(UserWarning, match="last to first"):
        assert_close(output(path, "back")[:, ::-1], expected["back"])
    with pytest.warns(UserWarning, match="merge_mode='ave'"):
        assert_close(output(path, "mean").reshape(2, 5, 2, 3).mean(2), expected["mean"])
    with pytest.warns(UserWarning, match="pass `lengths`"):
        assert_close(output(path, "masked"), expected["masked"])


@pytest.mark.slow
def test_a_users_classes(keras, tmp_path):
    class Tagger(keras.Model):
        def __init__(self):
            super().__init__()
            self.memory = keras.layers.Bidirectional(keras.layers.LSTM(4, **ALL))

        def call(self, x):
            return self.memory(x)

    class Odd(keras.layers.LSTMCell):
        """It could compute anything."""

    (model := Tagger())(X)
    with pytest.warns(UserWarning, match="defaults are assumed"):
        assert_close(output(saved(model, tmp_path / "own.keras")), computed(model))
    with pytest.raises(ValueError, match="its 'Odd' is none of LSTM"):
        recurra.load(saved(sequential(keras, keras.layers.RNN(Odd(4))), tmp_path / "odd.keras"))
    with pytest.raises(ValueError, match="no LSTM, GRU or SimpleRNN layer; its layers are dense"):
        recurra.load(saved(sequential(keras, keras.layers.Dense(4)), tmp_path / "dense.keras"))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "mixed_float16"])
def test_16_bit_layers_are_widened(dtype, keras, tmp_path):
    options = ALL | {"recurrent_initializer": "ones"}  # the usual one has no 16-bit form
    model, wide = (
        sequential(keras, keras.layers.GRU(4, dtype=d, **options)) for d in (dtype, None)
    )
    path = saved(model, tmp_path / "model.keras")
    wide.set_weights([one.value.detach().float().numpy() for one in model.weights])
    assert_close(output(path), computed(wide))


@pytest.mark.slow
def test_rtneurals_export(keras, tmp_path):
    k = keras.layers
    model = sequential(keras, k.GRU(4, **ALL), k.GRU(4, **ALL), k.LSTM(2, **ALL))
    saved(model, tmp_path / "model.keras")
    layers = [
        {
            "type": type(layer).__name__.lower(),
            "activation": "tanh",
            "shape": [None, None, layer.units],
            "weights": [array.tolist() for array in layer.get_weights()],
        }
        for layer in model.layers
    ]
    path = tmp_path / "model.json"
    path.write_text(json.dumps({"in_shape": [None, None, 3], "layers": layers}))
    assert_close(output(path, "lstm", x=output(path, "gru")), computed(model))
