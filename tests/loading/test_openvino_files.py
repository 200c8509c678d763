"""Nets read from OpenVINO's IR, checked against OpenVINO's own run of the same file."""

import numpy as np
import pytest

import recurra
import recurra.onnx
from nets import assert_close, random_input, random_net
from recurra import cells

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:the node")]
RANDOM = np.random.default_rng(0)


@pytest.fixture
def ov():
    import openvino

    return openvino


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.xml"


def load(path, *arguments):
    return recurra.load(path, *arguments, backend="reference")


def stock(ov, path, *feed):
    return ov.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(feed)[0]


def uniform(*shape):
    return RANDOM.uniform(-0.5, 0.5, shape).astype(np.float32)


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize(
    ("cell", "options"),
    [
        (cells.LSTM(gate_clip=0.7), {"direction": "bidirectional", "layout": "batch_major"}),
        (cells.GRU(), {"direction": "bidirectional", "merge": "sum"}),
        (cells.GRU(reset="before"), {"direction": "reverse"}),
        (cells.RNN("relu"), {}),
    ],
    ids=repr,
)
def test_a_stack_converted_from_onnx(cell, options, compressed, ov, path):
    source = random_net(cell, "reference", 3, 4, 2, **options)
    recurra.onnx.save(source, path.with_suffix(".onnx"), steps=5, batch=5)
    ov.save_model(ov.Core().read_model(path.with_suffix(".onnx")), path, compressed)
    x = random_input(source, 5, 5)
    assert_close(load(path)(x)[0], stock(ov, path, x))


@pytest.mark.filterwarnings("ignore")
def test_a_stack_converted_from_pytorch(ov, path):
    import torch

    layer, x = torch.nn.GRU(3, 4, 2, bidirectional=True).eval(), torch.randn(5, 2, 3)
    ov.save_model(ov.convert_model(layer, example_input=x), path, compress_to_fp16=False)
    assert_close(load(path)(x.numpy())[0], layer(x)[0].detach().numpy())


def save_looped_cell(ov, path, backwards=False, start=0, carried=lambda h: h):
    op = ov.opset13
    x_t, h, r = (op.parameter(shape, np.float32) for shape in ([2, 1, 3], [2, 4], [12, 4]))
    cell = op.gru_cell(op.squeeze(x_t, 1), h, uniform(12, 3), r, uniform(12), 4)
    body = ov.Model([op.result(carried(cell)), op.result(op.unsqueeze(cell, 1))], [x_t, h, r])
    x, loop = op.parameter([2, 5, 3], np.float32), ov.op.tensor_iterator()
    loop.set_body(body)
    span = (-1, -1, 1, 0, 1) if backwards else (0, 1, 1, -1, 1)
    loop.set_sliced_input(x_t, x.output(0), *span)
    loop.set_merged_input(
        h, op.constant(start * uniform(2, 4)).output(0), body.results[0].output(0)
    )
    loop.set_invariant_input(r, op.constant(uniform(12, 4)).output(0))
    y = loop.get_concatenated_slices(body.results[1].output(0), *span)
    ov.save_model(ov.Model([y], [x]), path)


@pytest.mark.parametrize("backwards", [False, True])
def test_a_cell_in_a_tensor_iterator(backwards, ov, path):
    save_looped_cell(ov, path, backwards)
    assert_close(load(path)(data := uniform(2, 5, 3))[0], stock(ov, path, data))


def test_a_loop_that_is_no_plain_recurrence_warns(ov, path):
    save_looped_cell(ov, path, start=1)
    with pytest.warns(UserWarning, match="constant state"):
        load(path)
    save_looped_cell(ov, path, carried=ov.opset13.relu)
    with pytest.warns(UserWarning) as caught:
        load(path)
    assert "does more than carry its state" in str(caught[0].message)


@pytest.mark.parametrize("layout", ["batch_major", "time_major"])
def test_a_sequence_in_the_branches_of_an_if(layout, ov, path):
    from onnx import TensorProto, helper

    from recurra.onnx import writing

    source = random_net(cells.LSTM(), "reference", 3, 4, 2, layout=layout)
    model = writing.model(source.spec, source.weights, steps=5, batch=5)
    graph = model.graph
    branch = helper.make_graph(graph.node, "branch", [], graph.output)
    del graph.node[:]
    graph.node.append(helper.make_node("If", ["c"], ["z"], then_branch=branch, else_branch=branch))
    graph.input.append(helper.make_tensor_value_info("c", TensorProto.BOOL, []))
    graph.output[0].name = "z"
    ov.save_model(ov.Core().read_model(model.SerializeToString()), path)
    x = random_input(source, 5, 5)
    assert_close(load(path)(x)[0], stock(ov, path, x, np.array(True)))


def test_several_cells_are_listed(ov, path):
    op = ov.opset13
    x, h, w = (op.parameter(shape, np.float32) for shape in ([2, 3], [2, 4], [4, 3]))
    results = [
        op.lstm_cell(x, h, h, uniform(16, 3), uniform(16, 4), uniform(16), 4).output(0),
        op.rnn_cell(x, h, w, uniform(4, 4), uniform(4), 4, ["tanh"], [], []).output(0),
    ]
    for result, name in zip(results, ["encoder", "fed"], strict=True):
        result.get_node().set_friendly_name(name)
    ov.save_model(ov.Model(results, [x, h, w]), path)
    with pytest.raises(ValueError, match=r"(?s)2 recurrent.*'encoder'  1 x forward LSTM 3 -> 4"):
        load(path)
    with pytest.raises(ValueError, match="weight W is not a constant"):
        load(path, "fed")
    x, h = uniform(2, 3), uniform(2, 4)
    y, _ = load(path, "encoder")(x[:, None], (h[None], h[None]))
    assert_close(y[:, 0], stock(ov, path, x, h, uniform(4, 3)))


def test_damaged_files(ov, path):
    recurra.onnx.save(random_net(cells.GRU(), "reference"), path.with_suffix(".onnx"))
    ov.save_model(ov.Core().read_model(path.with_suffix(".onnx")), path)
    weights = path.with_suffix(".bin")
    weights.write_bytes(weights.read_bytes()[:100])
    with pytest.raises(ValueError, match=r"OpenVINO cannot read it: .*(?i:weights|bin file)"):
        load(path)
    weights.unlink()
    with pytest.raises(ValueError, match=r"should be in .*model\.bin"):
        load(path)
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(ValueError, match="OpenVINO cannot read it"):
        load(path)
