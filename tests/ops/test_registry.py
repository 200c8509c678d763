"""The registry, parameters, and an operator of a user's own."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import oracles
import recurra
from nets import assert_close, assert_same_bits
from operator_runs import random_tensors
from recurra import ops

SIZES = {"T": 5, "N": 3, "I": 4, "H": 6}


def own_ports(settings):
    """It reads the Y of a bidirectional ONNX node as it is."""
    inputs = [ops.Port("x", "sequence", "T D N I"), ops.Port("matrix", "weight", "2H DI")]
    outputs = [ops.Port("y", "sequence", "T N H")]
    return ops.Ports(inputs, outputs, {"D": ops.Size(2, "the operator")})


def own_build(settings, sizes, arrays, dtype):
    options = {"direction": settings["direction"], "bias": "none", "dtype": dtype}
    spec = recurra.Spec(recurra.cells.MinGRU(), 2 * sizes["I"], sizes["H"], **options)
    return spec, {"weight_ih_l0": arrays["matrix"]}


DIRECTION = ops.Parameter("direction", str, "forward", ("forward", "reverse"))
OWN = ops.Operator("org.example", "MinGRU", 2, [DIRECTION], own_ports, own_build)


@pytest.fixture
def own():
    ops.register(OWN)
    yield OWN
    ops.unregister("org.example", "MinGRU", 2)


def test_the_version_in_force_is_the_newest_that_is_not_newer(own):
    ops.register(newer := replace(own, version=5))
    assert [ops.find("org.example", "MinGRU", v) for v in (2, 4, 5, 9)] == [own, own, newer, newer]
    assert ops.find("org.example", "MinGRU") is newer
    with pytest.raises(KeyError, match=r"MinGRU at versions \[2, 5\], not 1"):
        ops.find("org.example", "MinGRU", 1)
    assert ops.unregister("org.example", "MinGRU", 5) is newer
    assert ops.find("org.example", "MinGRU") is own
    assert own in ops.registered() and newer not in ops.registered()


def test_a_duplicate_is_an_error_and_leaves_the_first(own):
    with pytest.raises(ValueError, match="MinGRU 2> is registered already"):
        ops.register(replace(own))
    assert ops.find("org.example", "MinGRU") is own
    with pytest.raises(ValueError, match="registered already"):
        ops.register(replace(ops.find("ai.onnx", "GRU"), domain=""))


def test_what_is_not_there_is_named():
    with pytest.raises(KeyError, match=r"no operator 'Conv'; there are ai.onnx GRU"):
        ops.find("ai.onnx", "Conv")
    with pytest.raises(KeyError, match=r"versions \[1, 7, 14, 22\], not 8"):
        ops.unregister("ai.onnx", "LSTM", 8)


def test_an_operator_of_ones_own_runs_and_reports_a_reorder_before(own):
    node = ops.find("org.example", "MinGRU").node(direction="reverse")
    tensors = random_tensors(node, SIZES | {"D": 2})
    x, matrix = tensors.pop("x"), tensors["matrix"]
    assert node.infer_shapes({"x": x.shape, "matrix": matrix.shape}) == {"y": (5, 3, 6)}
    prepared = node.prepare(tensors)
    assert prepared.reorders == (ops.Reorder("x", "before", "TDNI", "TNDI"),)
    joined = np.concatenate([x[:, 0], x[:, 1]], -1)
    expected, _ = oracles.run(prepared.net.spec, {"weight_ih_l0": matrix}, joined)
    assert prepared.net.spec.direction == "reverse"
    assert_close(prepared.run({"x": x})["y"], expected)


@pytest.mark.parametrize(
    ("outputs", "message"),
    [
        ([("h", "state", "N H"), ("c", "state", "N H")], "2 outputs have the role 'state'"),
        ([("y", "sequence", "T N Q")], r"tells the outputs' axes \['Q'\]"),
        ([("y", "sequence", "T N 2H")], "the shape of y must be like"),
    ],
)
def test_ports_that_do_not_fit_their_spec_are_refused(outputs, message):
    def ports(settings):
        return replace(own_ports(settings), outputs=[ops.Port(*port) for port in outputs])

    with pytest.raises(ValueError, match=message):
        replace(OWN, ports=ports).node().run(random_tensors(OWN.node(), SIZES | {"D": 2}))


def test_parameters_have_defaults_and_are_read_and_set_by_name():
    operator = ops.find("tengine", "GRU")
    node = operator.node(hidden_size=np.int64(8))
    assert (node["output_len"], node["clip"], node["hidden_size"]) == (1, 0.0, 8)
    assert "has_clip" in node and "layout" not in node
    node["clip"], node["mxnet_flag"] = 3, True
    assert [type(node[name]) for name in ("clip", "mxnet_flag", "hidden_size")] == [float, int, int]
    assert (node["clip"], node["mxnet_flag"], operator.node()["clip"]) == (3.0, 1, 0.0)


@pytest.mark.parametrize(
    ("name", "value", "error", "message"),
    [
        ("hidden_size", 2.5, TypeError, "hidden_size must be of type int, got 2.5"),
        ("hidden_size", True, TypeError, "must be of type int"),
        ("clip", "3", TypeError, "must be of type float"),
        ("clip", None, TypeError, "must be of type float"),
        ("activations", "tanh", TypeError, "must be a list of str"),
        ("activations_alpha", [1, "2"], TypeError, "must be a list of float"),
        ("linear_before_reset", 2, TypeError, "must be of type bool"),
        ("direction", "both", ValueError, "one of 'forward', 'reverse', 'bidirectional'"),
        ("hidden", 3, ValueError, "has no parameter 'hidden'; it has .*'hidden_size'"),
    ],
)
def test_a_wrong_parameter_is_refused_and_changes_nothing(name, value, error, message):
    node = ops.find("openvino", "GRUSequence").node()
    before = dict(node.settings)
    with pytest.raises(error, match=message):
        node[name] = value
    assert node.settings == before


def test_a_prepared_node_keeps_its_constants_and_serves_many_threads():
    node = ops.find("", "LSTM").node()
    tensors = random_tensors(node, SIZES)
    expected, x = node.run(tensors), tensors.pop("X")
    prepared = node.prepare(tensors)
    node["direction"] = "reverse"
    for array in tensors.values():
        array.fill(0)
    with ThreadPoolExecutor(4) as pool:
        for got in pool.map(prepared.run, [{"X": x}] * 16):
            assert_same_bits(tuple(got.values()), tuple(expected.values()))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"X": None}, ValueError, r"\['X'\] are missing"),
        ({"X": np.zeros((5, 3, 4))}, TypeError, "X has dtype float64; expected float32"),
        ({"X": np.zeros((5, 4), "f")}, ValueError, r"X has shape \(5, 4\)"),
        ({"X": np.zeros((5, 3, 2), "f")}, ValueError, r"I = 4 \(from W\)"),
        ({"initial_c": np.zeros((1, 1, 6), "f")}, ValueError, r"initial_c has.*N = 3 \(from X\)"),
        ({"sequence_lens": [1, 6, 2]}, ValueError, r"\[1\] is 6; expected 0 to 5"),
        ({"sequence_lens": [1.0, 2.0, 2.0]}, TypeError, "expected integers"),
        ({"B": np.zeros((1, 48), "f")}, ValueError, r"\['B'\] were fixed by prepare"),
    ],
)
def test_wrong_tensors_are_named(change, error, message):
    node = ops.find("", "LSTM").node()
    tensors = random_tensors(node, SIZES)
    prepared = node.prepare({name: tensors.pop(name) for name in "WRBP"})
    with pytest.raises(error, match=message):
        prepared.run(tensors | change)


def test_wrong_weights_and_layouts_are_named():
    node = ops.find("", "RNN").node()
    tensors = random_tensors(node, SIZES)
    with pytest.raises(TypeError, match=r"must share one of .*'R': 'float64'"):
        node.prepare(tensors | {"R": tensors["R"].astype(float)})
    with pytest.raises(ValueError, match="letters 'TNI' in some order; got 'NTC'"):
        node.prepare(tensors, {"X": "NTC"})
    with pytest.raises(ValueError, match="layouts names 'W'"):
        node.prepare(tensors, {"W": "DIH"})
