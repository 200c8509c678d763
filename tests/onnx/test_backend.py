"""The `onnx.backend` interface, and ONNX's own tests of recurrent nodes."""

import importlib
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx.backend.test.case import node as node_cases

from onnx_graphs import Case, assert_agree
from recurra.onnx import backend


def test_onnx_node_tests():
    """Importing a module makes its cases; collecting all operators' would take a minute."""
    for name in "rnn", "gru", "lstm":
        importlib.import_module(f"{node_cases.__name__}.{name}")
    cases = [
        c
        for c in node_cases._NodeTestCases
        if c.model.graph.node[0].op_type in ("RNN", "GRU", "LSTM")
    ]
    assert len(cases) >= 18
    for case in cases:
        assert backend.is_compatible(case.model)
        for inputs, expected in case.data_sets:
            got = backend.prepare(case.model, "CPU").run(inputs)
            assert [array.dtype for array in got] == [array.dtype for array in expected]
            assert_agree(got, expected, 1e-6)


@pytest.mark.parametrize("opset", [1, 3, 6, 7, 13, 14, 21, 22, onnx.defs.onnx_opset_version()])
@pytest.mark.parametrize("op_type", ["RNN", "GRU", "LSTM"])
def test_every_opset(op_type, opset):
    case = Case(op_type, {"output_sequence": 1} if opset < 7 else {}, opset=opset)
    feed = case.feed()
    assert_agree(backend.run_model(case.model(), feed), case.expected(feed))
    given = [(case.weights | feed)[name] for name in case.inputs if name]
    assert_agree(backend.run_node(case.node(), given, opset_version=opset), case.expected(feed))


def test_an_attribute_of_a_later_opset_is_refused():
    with pytest.raises(ValueError, match="no parameter 'layout'"):
        backend.prepare(Case("GRU", {"layout": 1}, opset=13).model())


def test_weights_that_are_inputs_are_read_in_each_run():
    case = Case()
    feed = case.feed() | case.weights
    prepared = backend.prepare(case.model(constants={}, inputs=feed))
    for _ in range(2):
        assert_agree(prepared.run(feed), case.expected(feed))
        feed["R"] *= 2


def test_an_initializer_that_is_an_input_can_be_overridden():
    case = Case()
    feed = case.feed()
    prepared = backend.prepare(case.model(inputs=feed | case.weights))
    assert_agree(prepared.run(list(feed.values())), case.expected(feed))
    feed["W"] = -case.weights["W"]
    assert_agree(prepared.run(feed), case.expected(feed))


def test_nodes_in_a_row_with_computed_weights_from_a_file(tmp_path):
    case = Case("GRU", absent=["sequence_lens", "initial_h"])
    later = helper.make_node("GRU", ["X", "W", "R", "B", "", "Y_h"], ["", "last"], hidden_size=6)
    constant = helper.make_node(
        "Constant", [], ["minus"], value=numpy_helper.from_array(-case.weights["W"])
    )
    nodes = [constant, helper.make_node("Neg", ["minus"], ["W"]), case.node(), later]
    model = case.model(nodes, {name: case.weights[name] for name in "RB"}, outputs=["last"])
    onnx.save(
        model, path := Path(tmp_path, "model.onnx"), save_as_external_data=True, size_threshold=0
    )
    feed = case.feed()
    _, expected = case.expected(feed | {"initial_h": case.expected(feed)[1]})
    assert_agree([backend.prepare(path).run(feed["X"])["last"]], [expected])


def test_other_nodes_and_devices_are_refused():
    case = Case()
    model = case.model([case.node(), helper.make_node("Relu", ["Y"], ["Z"], "last")], outputs=["Z"])
    assert not backend.is_compatible(model)
    with pytest.raises(ValueError, match=r"not the Relu node 'last'.*InferenceSession"):
        backend.prepare(model)
    assert backend.supports_device("CPU") and not backend.supports_device("CUDA")
    with pytest.raises(ValueError, match="'CUDA:0'"):
        backend.prepare(case.model(), "CUDA:0")


def test_wrong_inputs_are_named():
    case = Case()
    prepared, feed = backend.prepare(case.model()), case.feed()
    for inputs, message in [
        ([feed["X"]], "got 1 inputs; expected 3"),
        ({"X": feed["X"]}, "'initial_h', 'initial_c'. are missing"),
        (feed | {"Z": 0}, "no inputs .'Z'."),
        (feed | {"X": feed["X"][..., 1:]}, r"X has shape \(5, 3, 4\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            prepared.run(inputs)


def test_a_constant_too_large_for_the_machine_is_not_computed():
    case = Case()
    constants = {"size": np.array([1, 10**7, 10**7])} | {name: case.weights[name] for name in "RB"}
    model = case.model(
        [helper.make_node("ConstantOfShape", ["size"], ["W"]), case.node()], constants
    )
    with pytest.raises(ValueError, match=r"ConstantOfShape node needs .* GiB"):
        backend.prepare(model)


def test_options_are_refused_and_not_ignored():
    case = Case("GRU")
    model, feed = case.model(), case.feed()
    for call in (
        partial(backend.is_compatible, model),
        partial(backend.prepare, model),
        partial(backend.run_model, model, feed),
        partial(backend.run_node, case.node(), case.weights | feed),
        partial(backend.prepare(model, rtol=1e-3).run, feed),
    ):
        with pytest.raises(TypeError, match="no option 'weight_dtype'"):
            call(weight_dtype="int8")
