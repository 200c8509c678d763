"""Weights go into PyTorch, Keras, ONNX Runtime and OpenVINO, and come out of them."""

import numpy as np
import pytest
import torch

import recurra
from foreign import random_arrays
from nets import assert_close, random_input, random_weights
from operator_runs import onnx_runtime, openvino
from recurra import Spec, cells, ops
from recurra.weights import exported, imported

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")  # in Keras

WIDTH = 11
HARD_SIGMOID = cells.Activation("hard_sigmoid", 1 / 6, 0.5)


def random_net(cell, num_layers=2, **options):
    spec = Spec(cell, 4, WIDTH, num_layers, **{"direction": "bidirectional"} | options)
    return recurra.Net(spec, random_weights(spec), backend="reference")


@pytest.mark.parametrize("bias", ["both", "input", "recurrent", "none"])
@pytest.mark.parametrize(
    ("cell", "name", "options"),
    [
        (cells.RNN("relu"), "RNN", {"nonlinearity": "relu"}),
        (cells.GRU(biases="candidate"), "GRU", {}),
        (cells.LSTM(proj_size=3), "LSTM", {"proj_size": 3}),
    ],
    ids=["RNN", "GRU", "LSTM"],
)
def test_pytorch(cell, name, options, bias):
    net = random_net(cell, bias=bias)
    layer = getattr(torch.nn, name)(4, WIDTH, 2, bidirectional=True, bias=bias != "none", **options)
    arrays = exported(net.spec, net.weights, "pytorch")
    assert list(arrays) == list(layer.state_dict())
    layer.load_state_dict({name: torch.from_numpy(array) for name, array in arrays.items()})
    x = random_input(net, 5, 3)
    expected = layer(torch.from_numpy(x))[0].detach().numpy()
    assert_close(net(x)[0], expected)
    back = imported(net.spec, list(layer.parameters()), "pytorch")
    assert_close(recurra.Net(net.spec, back, backend="reference")(x)[0], expected)


def layer_arrays(net, system, layer):
    arrays = exported(net.spec, net.weights, system)
    return {name[0]: array for name, array in arrays.items() if name.endswith(f"_l{layer}")}


@pytest.mark.parametrize("merge", ["concat", "sum"])
def test_onnx_runtime_runs_a_stack_as_one_node_for_each_layer(merge):
    net = random_net(cells.LSTM(peepholes=True), merge=merge)
    x = y = random_input(net, 5, 3)
    for layer in range(2):
        tensors = layer_arrays(net, "onnx", layer) | {"X": y}
        sides = onnx_runtime(*ops.onnx.attributes_of(net.spec), tensors)["Y"].swapaxes(0, 1)
        y = sum(sides) if merge == "sum" else np.concatenate(sides, -1)
    assert_close(net(x)[0], y)


@pytest.mark.slow
@pytest.mark.parametrize("cell", [cells.LSTM(), cells.GRU(), cells.GRU(reset="before")], ids=str)
def test_openvino_runs_a_stack_whose_two_biases_were_summed(cell):
    net = random_net(cell, layout="batch_major")
    x = y = random_input(net, 3, 5)
    attributes = {"hidden_size": WIDTH, "direction": "bidirectional"}
    attributes["activations"] = ["sigmoid", "tanh", "tanh"][: 1 + len(cell.states)]
    if isinstance(cell, cells.GRU):
        attributes["linear_before_reset"] = cell.reset == "after"
    states = {state.name: np.zeros((3, 2, WIDTH), np.float32) for state in cell.states}
    for layer in range(2):
        tensors = {"X": y, **states, "lengths": np.full(3, 5, np.int32)}
        tensors |= layer_arrays(net, "openvino", layer)
        outputs = {"Y": np.empty((3, 2, 5, WIDTH)), **states}
        result = openvino(f"{type(cell).__name__}Sequence", "opset5", attributes, tensors, outputs)
        y = np.concatenate(result["Y"].swapaxes(0, 1), -1)
    assert_close(net(x)[0], y)


def check_keras(model, spec, turned=False):
    """Both ways: its weights in our net, then ours in its layers."""
    x = random_arrays({"x": (3, 5, spec.input_size)})["x"]
    model(x)
    theirs = random_arrays(dict(enumerate(array.shape for array in model.get_weights())))
    ours = random_weights(spec)
    for arrays, weights in [
        (list(theirs.values()), imported(spec, list(theirs.values()), "keras")),
        (list(exported(spec, ours, "keras").values()), ours),
    ]:
        model.set_weights(arrays)
        y = model(x).detach().numpy()
        assert_close(recurra.Net(spec, weights)(x)[0], y[:, ::-1] if turned else y)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "arguments", "cell", "options"),
    [
        ("SimpleRNN", {"activation": "relu"}, cells.RNN("relu"), {}),
        ("LSTM", {}, cells.LSTM(), {}),
        ("LSTM", {"use_bias": False}, cells.LSTM(), {"bias": "none"}),
        ("GRU", {}, cells.GRU(), {}),
        ("GRU", {"reset_after": False}, cells.GRU(reset="before"), {"bias": "input"}),
        ("GRU", {"go_backwards": True}, cells.GRU(), {"direction": "reverse"}),
        (
            "LSTM",
            {"recurrent_activation": "hard_sigmoid", "activation": "softsign"},
            cells.LSTM(
                gate_activation=HARD_SIGMOID,
                candidate_activation="softsign",
                output_activation="softsign",
            ),
            {},
        ),
    ],
    ids=str,
)
def test_keras_layers(keras, name, arguments, cell, options):
    layer = getattr(keras.layers, name)(WIDTH, return_sequences=True, **arguments)
    spec = Spec(cell, WIDTH, WIDTH, layout="batch_major", **options)
    check_keras(layer, spec, turned="go_backwards" in arguments)


@pytest.mark.slow
@pytest.mark.parametrize("merge", ["concat", "sum"])
@pytest.mark.parametrize("merge_at", ["each_layer", "end"])
def test_keras_stacks_of_two_directions(keras, merge, merge_at):
    layers = keras.layers
    if merge_at == "end":
        inner = [layers.RNN([layers.LSTMCell(WIDTH) for _ in range(2)], return_sequences=True)]
    else:
        inner = [layers.LSTM(WIDTH, return_sequences=True) for _ in range(2)]
    model = keras.Sequential([layers.Bidirectional(one, merge_mode=merge) for one in inner])
    options = {"direction": "bidirectional", "merge": merge, "merge_at": merge_at}
    check_keras(model, Spec(cells.LSTM(), WIDTH, WIDTH, 2, layout="batch_major", **options))
