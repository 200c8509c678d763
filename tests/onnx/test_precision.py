"""Quantized weights in a session: those asked for, and those of a quantized model."""

import numpy as np
import pytest
from onnx import helper

from onnx_graphs import Case, assert_agree, options, ours, stock
from recurra.backends.cpu import hardware
from recurra.loading.onnx import quantized
from recurra.onnx import InferenceSession

SIZES = {"input_size": 24, "hidden_size": 32}


def error(got, expected):
    return max(np.abs(one - other).max() for one, other in zip(got, expected, strict=True))


@pytest.mark.parametrize("weight_dtype", ["float16", "bfloat16"])
def test_16_bit_weights_are_the_rounded_ones(weight_dtype):
    case = Case("GRU", {"direction": "bidirectional"}, [], **SIZES)
    session, feed = ours(case.model(), weight_dtype=weight_dtype), case.feed()
    rounded = {name: case.weights[name].astype(weight_dtype) for name in "WR"}
    assert session.explain()[0].spec.weight_dtype == weight_dtype
    got = session.run(None, feed)
    assert error(got, case.expected(feed)) > 3e-5
    assert_agree(got, case.expected(feed | rounded))


def test_int8_keeps_small_features_beside_large_ones_in_a_stack():
    case = Case(
        absent=["P", "sequence_lens", "initial_h", "initial_c"], input_size=32, hidden_size=32
    )
    case.weights["W"][..., 0] = 0
    nodes = [
        case.node(),
        helper.make_node("Squeeze", ["Y", "axis"], ["between"]),
        helper.make_node("LSTM", ["between", "W", "R", "B"], ["top"], hidden_size=32),
    ]
    model, feed = (
        case.model(nodes, case.weights | {"axis": np.array([1])}, outputs=["Y", "top"]),
        case.feed(),
    )
    feed["X"][..., 0] = 200
    assert (
        1e-4
        < error(ours(model, weight_dtype="int8").run(None, feed), stock(model).run(None, feed))
        < 0.02
    )


def test_a_precision_that_cannot_be_had_is_refused(capsys):
    case = Case()
    case.weights["R"][0, 0, 0] = 1e6
    for model, weight_dtype, message in [
        (case.model(), "float16", r"LSTM 'node': .*weight_hh.* 1000000.*range of .*float16"),
        (Case(dtype=np.float64).model(), "int8", "needs float32 arithmetic"),
        (case.model(), "int4", "weight_dtype must be one of"),
    ]:
        with pytest.raises(ValueError, match=message):
            InferenceSession(model.SerializeToString(), weight_dtype=weight_dtype)
    assert not capsys.readouterr().out


def quantized_model(case, integer, per_column):
    constants, zero = dict(case.weights), 128 * (integer == np.uint8)
    for name in "WR":
        matrix = case.weights[name].swapaxes(1, 2)
        scale = np.abs(matrix).max(1 if per_column else (1, 2)) / 63  # stock saturates past 7 bits
        steps = np.rint(matrix / scale.reshape(len(matrix), 1, -1))
        constants[name] = (steps + zero).astype(integer)
        constants[f"{name}_scale"] = scale
        constants[f"{name}_zero_point"] = np.full(scale.shape, zero, integer)
    inputs = [*case.inputs, *quantized.INPUTS]
    node = helper.make_node(
        quantized.OP_TYPE, inputs, case.outputs, domain="com.microsoft", **case.attributes
    )
    return case.model([node], constants)


@pytest.mark.parametrize(("integer", "per_column"), [(np.int8, True), (np.uint8, False)])
def test_a_quantized_lstm_is_about_as_close_to_float32_as_stock(integer, per_column, monkeypatch):
    monkeypatch.setattr(quantized, "obstacle", lambda *_: None)
    case = Case("LSTM", {"direction": "bidirectional"}, [], **SIZES)
    model, feed = quantized_model(case, integer, per_column), case.feed()
    session, expected = ours(model, weight_dtype="float16"), case.expected(feed)
    assert session.explain()[0].spec.weight_dtype == "int8"
    theirs = error(stock(model).run(None, feed), expected)
    assert error(session.run(None, feed), expected) < 2 * theirs < 0.05


def test_a_quantized_lstm_is_left_where_ours_is_not_known_to_win(monkeypatch):
    monkeypatch.setattr(hardware, "runnable", lambda: [hardware.ISAS["avx512-vnni"]])
    monkeypatch.setattr(hardware, "obstacle", lambda: None)
    case = Case(**SIZES)
    model = quantized_model(case, np.int8, False)
    session = InferenceSession(model.SerializeToString(), options())
    assert "not known to be faster" in session.explain()[0].reason
    assert_agree(session.run(None, case.feed()), stock(model).run(None, case.feed()), 0)


def test_a_large_quantized_lstm_is_taken_only_on_request(monkeypatch):
    avx2 = hardware.ISAS["avx2"]
    monkeypatch.setattr(hardware, "runnable", lambda: [avx2])
    monkeypatch.setattr(hardware, "host", lambda: hardware.Hardware(avx2, avx2.target()))
    assert quantized.obstacle(256, None) is None and quantized.obstacle(512, "int8") is None
    assert "weight_dtype='int8' takes it" in quantized.obstacle(512, "float16")
