"""A loaded net equals the model, or `load` refuses, warns, or lists what it left out."""

import collections
import warnings

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import nn

import recurra
from nets import assert_close, random_net
from onnx_graphs import stock
from random_models import RandomModel
from recurra import cells
from recurra.loading import select
from recurra.onnx import writing


def verdict(model, path):
    """Fails where the net differs in silence, or a plain model does not load in silence."""
    try:
        found = select(path, None, None, {})
    except ValueError as error:
        assert not model.is_plain, error
        assert "choose one with prefix" in str(error)
        return "refused"
    if found.warnings or found.left_out:
        assert not model.is_plain, (found.warnings, found.left_out)
        return "warned" if found.warnings else "partial"
    net = recurra.Net(found.spec, found.weights, backend="reference")
    assert_close(net(model.x)[0], stock(model.proto).run(None, {"x": model.x})[0])
    return "equal"


def check_random_models(seeds, write):
    counts = collections.Counter()
    for seed in seeds:
        model = RandomModel(seed)
        try:
            counts[verdict(model, write(model.proto))] += 1
        except AssertionError as error:
            raise AssertionError(f"seed {seed}: {error}") from None
    assert min(counts[kind] for kind in ("refused", "warned", "equal")) > len(seeds) / 10, counts


@pytest.mark.parametrize(
    "seeds", [range(120), pytest.param(range(120, 2000), marks=pytest.mark.slow)], ids=str
)
def test_random_onnx_models(seeds, tmp_path):
    def write(proto):
        onnx.save(proto, path := tmp_path / "model.onnx")
        return path

    check_random_models(seeds, write)


@pytest.mark.slow
def test_random_models_as_openvino_ir(tmp_path):
    import openvino

    def write(proto):
        model = openvino.Core().read_model(proto.SerializeToString())
        openvino.save_model(model, path := tmp_path / "model.xml", compress_to_fp16=False)
        return path

    check_random_models(range(300), write)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(9, 3), nn.Linear(8, 2)
        self.rnn = nn.LSTM(3, 4, 2, batch_first=True, bidirectional=True)

    def forward(self, x):
        return self.head(self.rnn(self.embedding(x))[0])


def ordinary_models():
    both = {"bidirectional": True, "batch_first": True}
    x, state = torch.zeros(5, 2, 3), (torch.ones(4, 5, 4), torch.ones(4, 5, 4))
    return {
        "stack": (nn.GRU(3, 4, 2, **both), (x,)),
        "given state": (nn.LSTM(3, 4, 2, **both), (x, state)),
        "one frame": (nn.LSTM(3, 4, 2, batch_first=True), (x[:1, :1],)),
        "no batch": (nn.GRU(3, 4, 2), (x[:, 0],)),
        "tagger": (Tagger(), (torch.zeros(5, 2, dtype=torch.int64),)),
    }


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ordinary_models())
@pytest.mark.parametrize("is_open", [False, True], ids=["fixed", "open"])
@pytest.mark.parametrize(
    "exporter", ["script", *(pytest.param(e, marks=pytest.mark.slow) for e in ("dynamo", "ir"))]
)
def test_ordinary_exports_load_in_silence(name, is_open, exporter, tmp_path):
    (model, inputs), path = ordinary_models()[name], tmp_path / "model.onnx"
    axes = {"x": {0: "first"}} if is_open else None
    if exporter == "ir":
        import openvino

        converted = openvino.convert_model(model.eval(), example_input=inputs)
        if not is_open:
            converted.reshape({0: list(inputs[0].shape)})
        openvino.save_model(converted, path := path.with_suffix(".xml"), compress_to_fp16=False)
    elif exporter == "dynamo":
        if is_open and name == "no batch":
            pytest.skip("PyTorch cannot export it")
        shapes = torch.export.ShapesCollection()
        shapes[inputs[0]] = {0: torch.export.Dim.AUTO} if is_open else {}
        shapes = shapes.dynamic_shapes(model, inputs)
        torch.onnx.export(model.eval(), inputs, path, dynamic_shapes=shapes, verbose=False)
    else:
        torch.onnx.export(model, inputs, path, dynamo=False, input_names=["x"], dynamic_axes=axes)
    with warnings.catch_warnings(action="error"):
        spec = recurra.load(path, backend="reference").spec
    left_out = select(path, None, None, {}).left_out
    if name == "tagger":
        assert spec.num_layers == 2
        assert left_out[0].startswith("the operators before them: ") and "Gather" in left_out[0]
        assert left_out[1] == "the operators after them: MatMul, Add"
    else:
        expected = recurra.from_torch(model, backend="reference").spec
        assert (spec.num_layers, spec.direction) == (expected.num_layers, expected.direction)
        assert name == "no batch" or spec.layout == expected.layout
        assert not left_out


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("merge", ["concat", "sum"])
@pytest.mark.parametrize("options", [{}, {"steps": 1, "batch": 1, "lengths": True, "state": True}])
def test_our_own_models_load_whole(dtype, merge, options, tmp_path):
    stack = {"direction": "bidirectional", "layout": "batch_major", "merge": merge}
    net = random_net(cells.LSTM(), "reference", 3, 4, 2, dtype=dtype, **stack)
    writing.save(net, tmp_path / "model.onnx", **options)
    spec, _, caveats, left_out = select(tmp_path / "model.onnx", None, None, {})
    assert (spec.num_layers, spec.layout, spec.merge) == (2, "batch_major", merge)
    assert not caveats and not left_out


def test_layers_with_different_lengths_or_rounding_between_them_are_no_stack(tmp_path):
    net, path = random_net(cells.GRU(), "reference", 3, 4, 2), tmp_path / "model.onnx"
    for change in "lengths", "rounding":
        model = writing.model(net.spec, net.weights, lengths=True)
        (upper,) = (node for node in model.graph.node if node.name == "layer1")
        if change == "lengths":
            upper.input[4] = ""
        else:
            source, upper.input[0] = upper.input[0], "wide"
            half = helper.make_node("Cast", [source], ["half"], to=TensorProto.FLOAT16)
            model.graph.node.insert(2, half)
            model.graph.node.insert(3, helper.make_node("Cast", ["half"], ["wide"], to=1))
        onnx.save(model, path)
        with pytest.raises(ValueError, match="2 recurrent layers"):
            recurra.load(path)


def test_a_default_state_that_is_not_zero_warns(tmp_path):
    net = random_net(cells.GRU(), "reference", 3, 4)
    model = writing.model(net.spec, net.weights, batch=1, state=True)
    model.graph.initializer.append(numpy_helper.from_array(np.ones((1, 1, 4), "f"), "h_l0"))
    onnx.save(model, tmp_path / "model.onnx")
    with pytest.warns(UserWarning, match="constant state") as caught:
        recurra.load(tmp_path / "model.onnx", backend="reference")
    assert caught[0].filename == __file__
