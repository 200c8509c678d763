"""ONNX's operators against ONNX Runtime."""

import ml_dtypes
import numpy as np
import pytest

import recurra
from nets import assert_close, assert_same_bits, random_weights
from operator_runs import onnx_runtime, random_tensors
from recurra import cells, ops
from recurra.cells import Activation

SIZES = {"T": 5, "N": 3, "I": 4, "H": 6}
# With the alpha and the beta of those that have one.
ACTIVATIONS = {
    "Relu": (),
    "Tanh": (),
    "Sigmoid": (),
    "Affine": (0.5, 0.1),
    "LeakyRelu": (0.2,),
    "ThresholdedRelu": (0.15,),
    "ScaledTanh": (0.9, 0.7),
    "HardSigmoid": (0.3, 0.4),
    "Elu": (0.8,),
    "Softsign": (),
    "Softplus": (),
}


def assert_agree(got, expected):
    assert list(got) == list(expected)
    assert_close(tuple(got.values()), tuple(expected.values()), 2e-5)


def random_attributes(name, random):
    direction = str(random.choice(["forward", "reverse", "bidirectional"]))
    attributes = {"hidden_size": SIZES["H"], "direction": direction}
    count = {"RNN": 1, "GRU": 2, "LSTM": 3}[name] * (1 + (direction == "bidirectional"))
    if random.random() < 0.8:
        attributes["activations"] = names = random.choice(list(ACTIVATIONS), count).tolist()
        for k, field in enumerate(["activation_alpha", "activation_beta"]):
            values = [value for one in names for value in ACTIVATIONS[one][k : k + 1]]
            attributes |= {field: values} if values else {}
    if random.random() < 0.5:
        attributes["clip"] = 0.75
    if name != "RNN":
        flag = "linear_before_reset" if name == "GRU" else "input_forget"
        attributes[flag] = int(random.integers(2))
    return attributes


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.parametrize("name", ["RNN", "GRU", "LSTM"])
def test_random_nodes_agree_with_onnx_runtime(name, seed):
    random = np.random.default_rng(seed)
    attributes = random_attributes(name, random)
    node = ops.find("", name, 14).node(**attributes)
    absent = [port.name for port in node.inputs if port.optional and random.random() < 0.3]
    tensors = random_tensors(node, SIZES, absent, seed)
    got = node.run(tensors, backend="cpu" if seed < 3 else "reference")
    assert_agree(got, onnx_runtime(name, attributes, tensors))


@pytest.mark.parametrize("direction", ["forward", "bidirectional"])
def test_layout_1_is_layout_0_with_the_rows_first(direction):
    attributes = {"hidden_size": SIZES["H"], "direction": direction}
    node = ops.find("", "LSTM").node(**attributes)
    tensors = random_tensors(node, SIZES)
    expected = onnx_runtime("LSTM", attributes, tensors)
    node["layout"] = 1
    turned = {name: tensors[name].swapaxes(0, 1) for name in ("X", "initial_h", "initial_c")}
    got = node.run(tensors | turned)
    assert_agree(got, {name: np.moveaxis(array, -2, 0) for name, array in expected.items()})


def test_a_row_of_length_0_ends_with_zeros():
    attributes = {"hidden_size": SIZES["H"], "direction": "bidirectional"}
    node = ops.find("", "LSTM").node(**attributes)
    tensors = random_tensors(node, SIZES) | {"sequence_lens": np.array([2, 0, 5], np.int32)}
    got = node.run(tensors)
    assert not got["Y_h"][:, 1].any() and not got["Y_c"][:, 1].any()
    assert_agree(got, onnx_runtime("LSTM", attributes, tensors))


def test_with_no_steps_and_no_lengths_the_state_passes_through():
    node = ops.find("", "LSTM").node()
    tensors = random_tensors(node, SIZES | {"T": 0}, ["sequence_lens"])
    got = node.run(tensors)
    assert got["Y"].shape == (0, 1, 3, 6)
    assert_same_bits(got["Y_c"], tensors["initial_c"])


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(np.float64, 1e-6), (np.float16, 2e-3), (ml_dtypes.bfloat16, 2e-2)]
)
def test_results_have_the_type_of_the_tensors(dtype, tolerance):
    node = ops.find("", "GRU").node(hidden_size=SIZES["H"])
    tensors = random_tensors(node, SIZES, ["sequence_lens"], dtype=dtype)
    wide = {name: array.astype(np.float32) for name, array in tensors.items()}
    expected = onnx_runtime("GRU", {"hidden_size": SIZES["H"]}, wide)
    for name, array in node.run(tensors).items():
        assert array.dtype == dtype
        assert_close(array.astype(np.float32), expected[name], tolerance)


def test_alphas_are_a_queue_and_absent_ones_take_the_standards_defaults():
    names = [b"HardSigmoid", b"tanh", b"LeakyRelu", b"Sigmoid", b"Elu", b"ThresholdedRelu"]
    node = ops.find("", "LSTM").node(
        direction=b"bidirectional", activations=names, activation_alpha=[0.25, 0.5, 0.75]
    )
    spec, _ = node.describe(random_tensors(node, SIZES, ["P"]))
    assert spec.cell == cells.LSTM(
        gate_activation=Activation("hard_sigmoid", 0.25, 0.5),
        output_activation=Activation("leaky_relu", 0.5),
    )
    assert spec.reverse_cell == cells.LSTM(
        candidate_activation=Activation("elu", 0.75),
        output_activation=Activation("thresholded_relu", 1.0),
    )


def test_each_opset_has_its_own_attributes():
    def has(version, attribute):
        return attribute in ops.find("ai.onnx", "GRU", version).node().settings

    assert [v for v in range(1, 24) if has(v, "output_sequence")] == [*range(1, 7)]
    assert [v for v in range(1, 24) if has(v, "linear_before_reset")] == [*range(3, 24)]
    assert [v for v in range(1, 24) if has(v, "layout")] == [*range(14, 24)]


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"clip": 0.0}, "clip must be above 0"),
        ({"activations": ["Tanh"]}, "1 entries; expected 2 for a forward GRU"),
        ({"activations": ["Tanh", "Gelu"]}, "among Relu, Tanh.*'Gelu'"),
        ({"hidden_size": 5}, r"R has shape \(1, 18, 6\).*H = 5 \(from hidden_size\)"),
        ({"hidden_size": 0}, "hidden_size must be between"),
        ({"direction": "bidirectional"}, r"W has shape.*D = 2 \(from direction\)"),
    ],
)
def test_attributes_that_do_not_fit_are_refused(attributes, message):
    gru = ops.find("", "GRU")
    with pytest.raises(ValueError, match=message):
        gru.node(**attributes).prepare(random_tensors(gru.node(), SIZES))


@pytest.mark.parametrize(
    ("cell", "options"),
    [
        (cells.RNN("relu"), {"direction": "reverse", "bias": "none"}),
        (cells.RNN(), {"reverse_cell": cells.RNN(Activation("affine", 0.5, 0.25))}),
        (cells.RNN(Activation("elu", 0.5)), {"reverse_cell": cells.RNN("relu")}),
        (cells.GRU(gate_clip=0.5), {"bias": "recurrent"}),
        (cells.GRU(reset="before", biases="candidate", gate_activation="hard_sigmoid"), {}),
        (cells.LSTM(peepholes=True, coupling="forget_from_input"), {}),
        (cells.LSTM(forget_bias=1.0), {"bias": "none"}),
        (cells.LSTM(), {"reverse_cell": cells.LSTM(output_activation="leaky_relu")}),
    ],
    ids=str,
)
def test_a_spec_written_as_attributes_computes_the_same_in_onnx_runtime(cell, options):
    spec = recurra.Spec(cell, 4, 6, **{"direction": "bidirectional"} | options)
    net = recurra.Net(spec, random_weights(spec), backend="reference")
    x = np.random.default_rng(1).standard_normal((5, 3, 4), np.float32)
    arrays = recurra.weights.exported(spec, net.weights, "onnx")
    name, attributes = ops.onnx.attributes_of(spec)
    for result in (
        onnx_runtime(name, attributes, arrays | {"X": x}),
        ops.find("", name).node(**attributes).run(arrays | {"X": x}, backend="reference"),
    ):
        assert_close(net(x)[0], result["Y"].swapaxes(1, 2).reshape(5, 3, -1))


def test_a_spec_that_onnx_cannot_describe_has_no_attributes():
    with pytest.raises(ValueError, match=r"ONNX cannot keep .* no projection"):
        ops.onnx.attributes_of(recurra.Spec(cells.LSTM(proj_size=2), 4, 6))
