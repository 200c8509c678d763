"""Nets written as ONNX, checked by ONNX Runtime; and nets read from ONNX files."""

from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import nn

import onnx_real
import own_cells
import recurra
import recurra.onnx
from nets import assert_close, assert_same_bits, random_input, random_net, random_state
from recurra import cells
from recurra.onnx import writing

LEAKY = cells.Activation("leaky_relu", 0.25)
BOTH = {"direction": "bidirectional"}
KEPT = [  # what a file gives back unchanged
    (cells.RNN("relu", gate_clip=0.5), {"direction": "reverse", "bias": "none"}),
    (cells.RNN(), BOTH | {"reverse_cell": cells.RNN(LEAKY)}),
    (cells.GRU(), {"layout": "batch_major"}),
    (cells.GRU(reset="before"), BOTH | {"merge": "sum", "layout": "batch_major"}),
    (cells.LSTM(peepholes=True), BOTH),
    (cells.LSTM(coupling="forget_from_input", gate_activation="softsign"), {"bias": "none"}),
]
REWRITTEN = [
    (cells.LSTM(forget_bias=1.0), {"bias": "none", "dropout": 0.5}),
    (cells.GRU(biases="candidate"), {"bias": "recurrent"}),
    (cells.LSTM(), {"weight_dtype": "bfloat16"}),
]


@pytest.fixture
def path(tmp_path):
    torch.manual_seed(0)
    return tmp_path / "model.onnx"


def load(path, *arguments, **options):
    return recurra.load(path, *arguments, backend="reference", **options)


def stock(path, **feed):
    return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, feed)


@pytest.mark.parametrize(("cell", "options"), KEPT + REWRITTEN, ids=repr)
def test_onnx_runtime_computes_what_the_net_does(cell, options, path):
    net = random_net(cell, "reference", 3, 4, 2, **options)
    x = random_input(net, 5, 5)
    recurra.onnx.save(net, path)
    onnx.checker.check_model(path, full_check=True)
    assert_close(stock(path, x=x)[0], net(x)[0])
    assert_close(load(path)(x), net(x))

    recurra.onnx.save(net, path, steps=5, batch=5, lengths=True, state=True)
    onnx.checker.check_model(path, full_check=True)
    state, lengths = random_state(net, 5), np.array([2, 5, 1, 4, 3], np.int32)
    y, final = net(x, state, lengths=lengths)

    def by_layer(arrays):
        parts = dict(zip("hc", (np.split(array, 2) for array in arrays), strict=False))
        return {f"{name}_l{k}": parts[name][k] for k in range(2) for name in parts}

    found = stock(path, x=x, lengths=lengths, **by_layer(state))
    assert_close(tuple(found), (y, *by_layer(final).values()))


@pytest.mark.parametrize(("cell", "options"), KEPT, ids=repr)
def test_a_stack_comes_back_exactly(cell, options, path):
    recurra.onnx.save(net := random_net(cell, "reference", 3, 4, 3, **options), path, state=True)
    again = load(path)
    assert again.spec == net.spec
    assert_same_bits(tuple(again.weights.values()), tuple(net.weights.values()))


def test_data_types(path):
    net = random_net(cells.GRU(), "reference", 3, 4, 2, dtype="float16")
    recurra.onnx.save(net, path)
    (y,) = stock(path, x=(x := random_input(net, 5, 2)))
    assert y.dtype == np.float16
    assert_close(y, net(x)[0], 1e-3)
    recurra.onnx.save(net := random_net(cells.GRU(), "reference", dtype="float64"), path)
    assert load(path).spec == net.spec


@pytest.mark.parametrize(
    ("cell", "options", "reason"),
    [
        (cells.LayerNormLSTM(), {}, "LayerNormLSTM"),
        (own_cells.readout, {}, "readout"),
        (cells.LSTM(proj_size=2), {}, "projection"),
        (cells.GRU(), {"zoneout": 0.1}, "zoneout"),
        (cells.GRU(), {"input_mode": "skip"}, "skip"),
        (cells.GRU(), {"fill": np.nan, "output_len": 1}, "no fill and no output_len"),
        (cells.GRU(), {"layout": "packed"}, "packed"),
        (cells.GRU(), BOTH | {"merge_at": "end"}, "merge_at"),
    ],
)
def test_what_onnx_lacks_is_refused(cell, options, reason, path):
    with pytest.raises(ValueError, match=reason):
        recurra.onnx.save(random_net(cell, "reference", num_layers=2, **options), path)
    assert not path.exists()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("kind", "options"),
    [(nn.LSTM, {"bidirectional": True, "batch_first": True}), (nn.GRU, {"hidden_size": 64})],
)
def test_pytorchs_exports(kind, options, dynamo, path):
    layer = kind(**{"input_size": 3, "hidden_size": 4, "num_layers": 2} | options).eval()
    torch.onnx.export(layer, (torch.zeros(5, 2, 3),), path, dynamo=dynamo, verbose=False)
    net, x = load(path), torch.randn(6, 3, 3)
    assert net.spec == recurra.from_torch(layer, backend="reference").spec
    assert_close(net(x.numpy())[0], layer(x)[0].detach().numpy())


class Several(nn.Module):
    """No two of these layers make a stack, though all have the same sizes."""

    def __init__(self):
        super().__init__()
        self.first, self.gated, self.across = (nn.GRU(4, 4) for _ in range(3))
        self.other = nn.RNN(4, 4, nonlinearity="relu")
        self.start = nn.Parameter(torch.ones(1, 1, 4))

    def forward(self, x):
        x = self.gated(self.first(x)[0].relu())[0]
        x = self.across(x.transpose(0, 1))[0]
        return self.other(x, self.start.expand(1, x.shape[1], 4).contiguous())[0]


@pytest.mark.filterwarnings("ignore")
def test_layers_that_are_no_stack_are_listed(path):
    torch.onnx.export(model := Several(), (x := torch.randn(3, 3, 4),), path, dynamo=False)
    with pytest.raises(ValueError, match=r"(?s)4 recurrent .*'/gated/GRU'  1 x forward GRU 4 -> 4"):
        load(path)
    for name in "first", "gated", "across":
        assert_close(load(path, name)(x.numpy())[0], getattr(model, name)(x)[0].detach().numpy())
    with pytest.warns(UserWarning, match="'/other/RNN' starts from a constant state"):
        assert load(path, "/other/RNN").spec.cell == cells.RNN("relu")


def test_part_of_a_stack(path):
    recurra.onnx.save(net := random_net(cells.GRU(), "reference", 3, 4, 3), path)
    middle = load(path, "layer1", num_layers=1)
    assert middle.spec == replace(net.spec, input_size=4, num_layers=1)
    assert_same_bits(middle.weights["weight_hh_l0"], net.weights["weight_hh_l1"])
    assert load(path, "layer1").spec.num_layers == 2
    with pytest.raises(ValueError, match="num_layers must be between 1 and 1024, got 0"):
        load(path, num_layers=0)


def test_a_node_inside_branches_with_computed_external_weights(path):
    net = random_net(cells.LSTM(), "reference", 3, 4)
    model = writing.model(net.spec, net.weights)
    graph = model.graph
    graph.initializer[0].CopyFrom(
        numpy_helper.from_array(-numpy_helper.to_array(graph.initializer[0]), "negated")
    )
    nodes = [helper.make_node("Neg", ["negated"], ["W_l0"]), *graph.node]
    branch = helper.make_graph(nodes, "branch", [], graph.output)
    choice = helper.make_node("If", ["flag"], ["z"], then_branch=branch, else_branch=branch)
    del graph.node[:]
    graph.node.append(choice)
    graph.input.append(helper.make_tensor_value_info("flag", TensorProto.BOOL, []))
    graph.output[0].name = "z"
    onnx.save(model, path, save_as_external_data=True, size_threshold=0, location="weights")
    assert_same_bits(tuple(load(path).weights.values()), tuple(net.weights.values()))
    path.with_name("weights").unlink()
    with pytest.raises(ValueError, match="weights"):
        load(path)


def test_models_without_a_usable_node(path):
    net = random_net(cells.GRU(), "reference", 3, 4)
    model = writing.model(net.spec, net.weights)
    path.write_bytes(model.SerializeToString()[:-200])
    with pytest.raises(ValueError, match="truncated"):
        load(path)
    model.graph.input.append(helper.make_tensor_value_info("W_l0", TensorProto.FLOAT, [1, 12, 3]))
    del model.graph.initializer[0]
    onnx.save(model, path)
    with pytest.raises(ValueError, match=r"'layer0' cannot be a net: .* W depends on the input"):
        load(path)
    model.graph.input.pop()
    model.graph.initializer.append(numpy_helper.from_array(np.array([1, 1 << 22, 1 << 20]), "size"))
    model.graph.node.insert(0, helper.make_node("ConstantOfShape", ["size"], ["W_l0"]))
    onnx.save(model, path)
    with pytest.raises(ValueError, match="but this machine has"):
        load(path)
    del model.graph.node[:2]
    onnx.save(model, path)
    with pytest.raises(ValueError, match="no RNN, GRU or LSTM node"):
        load(path)


@pytest.mark.slow
def test_sileros_nested_nodes(path):
    """The file holds PyTorch's weights, and computes ONNX's from them in each branch."""
    path.write_bytes(onnx_real.silero())
    with pytest.raises(ValueError, match=r"2 recurrent layers(.|\n)*LSTM 128 -> 128"):
        load(path)
    (choice,) = (node for node in onnx.load(path).graph.node if node.op_type == "If")
    for branch in choice.attribute:
        tensors = {n.output[0]: n.attribute[0].t for n in branch.g.node if n.op_type == "Constant"}
        weights = load(path, f"If_0/{branch.name}").weights
        assert len(weights) == 4
        for name, array in weights.items():
            (key,) = (key for key in tensors if key.endswith(f"rnn.{name.removesuffix('_l0')}"))
            assert_same_bits(array, numpy_helper.to_array(tensors[key]))


@pytest.mark.slow
def test_ddddocrs_node(path):
    path.write_bytes(onnx_real.ddddocr())
    assert load(path).spec == recurra.Spec(cells.LSTM(), 512, 512, **BOTH)
    path.write_bytes(onnx_real.ddddocr("common_old"))
    with pytest.raises(ValueError, match="DynamicQuantizeLSTM"):
        load(path)


@pytest.mark.parametrize("name", ["lengths", "state"])
def test_values_are_not_taken_for_flags(path, name):
    with pytest.raises(TypeError, match=f"{name} says whether the model takes it"):
        recurra.onnx.save(random_net(cells.GRU(), "reference"), path, **{name: [1, 2]})
