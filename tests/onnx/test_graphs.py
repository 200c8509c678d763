"""Where nodes and their weights may lie, and which nodes the session leaves alone."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

from onnx_graphs import Case, assert_agree, options, ours, stock, value
from platforms import needs_links
from recurra.onnx import InferenceSession

UNOPTIMISED = {"graph_optimization_level": onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL}
EITHER_WAY = pytest.mark.parametrize("settings", [{}, UNOPTIMISED], ids=["optimised", "as it is"])
PLAIN = ("sequence_lens", "P", "initial_h", "initial_c", "Y_h", "Y_c")


def constant(name, array):
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(array))


def computing_weights(case):
    """Nodes that give the case's weights, and the initializers that they start from."""
    w, r, b = (case.weights[name] for name in "WRB")
    nodes = [
        helper.make_node("Transpose", ["turned"], ["W"], perm=[0, 2, 1]),
        constant("wide", r[:, :7].astype(np.float64)),
        helper.make_node("Cast", ["wide"], ["top"], to=onnx.TensorProto.FLOAT),
        helper.make_node("Concat", ["top", "rest"], ["R"], axis=1),
        constant("B", b),
    ]
    return nodes, {"turned": w.swapaxes(1, 2), "rest": r[:, 7:]}


def only_reason(session):
    (report,) = session.explain()
    assert not report.taken and report.spec is None
    return report.reason


@EITHER_WAY
def test_computed_weights(settings):
    case = Case()
    nodes, constants = computing_weights(case)
    session, feed = ours(case.model([*nodes, case.node()], constants), **settings), case.feed()
    assert_agree(session.run(None, feed), case.expected(feed))


def test_dequantized_weights():
    case = Case()
    integers, scale = np.rint(case.weights["W"] * 128).astype(np.int8), np.float32(1 / 128)
    case.weights["W"] = integers * scale
    constants = {"integers": integers, "scale": scale} | {name: case.weights[name] for name in "RB"}
    node = helper.make_node("DequantizeLinear", ["integers", "scale"], ["W"])
    case.opset, feed = 21, case.feed()
    assert_agree(
        ours(case.model([node, case.node()], constants)).run(None, feed), case.expected(feed)
    )


@EITHER_WAY
def test_nested_ifs_with_weights_from_the_graphs_around(settings):
    case = Case(absent=PLAIN)
    nodes, constants = computing_weights(case)

    def choice(nodes, result, name):
        other = helper.make_node("Unsqueeze", ["X", "axis"], [f"{name}_x"])
        branches = {
            "then_branch": helper.make_graph(nodes, "then", [], [value(result)]),
            "else_branch": helper.make_graph([other], "else", [], [value(f"{name}_x")]),
        }
        return helper.make_node("If", ["flag"], [name], name, **branches)

    outer = choice([*nodes[:2], choice([*nodes[2:], case.node()], "Y", "inner")], "inner", "outer")
    feed = case.feed() | {"flag": np.array(True)}
    model = case.model([outer], constants | {"axis": np.array([1])}, feed, ["outer"])
    session = ours(model, **settings)
    assert str(*session.explain()) == "LSTM 'outer/then_branch/inner/then_branch/node': taken"
    assert_agree(session.run(None, feed), case.expected(feed))
    assert_agree(session.run(None, feed | {"flag": np.array(False)}), [feed["X"][:, None]], 0)


@EITHER_WAY
@pytest.mark.parametrize("op_type", ["Loop", "Scan"])
def test_loops(op_type, settings):
    case = Case("GRU")
    feed = case.feed()
    state, results = [value("initial_h")], [value("Y_h"), value("Y")]
    if op_type == "Loop":
        counters = [value("count", np.int64, []), value("going", bool, [])]
        nodes = [case.node(), helper.make_node("Identity", ["going"], ["still"])]
        body = helper.make_graph(
            nodes, "body", counters + state, [value("still", bool, []), *results]
        )
        inputs = {"turns": np.array(3), "go": np.array(True), "start": feed["initial_h"]}
        node = helper.make_node("Loop", [*inputs], ["end", "all"], body=body)
        inputs["X"] = feed["X"]
    else:
        body = helper.make_graph([case.node()], "body", [*state, value("X")], results)
        inputs = {"start": feed["initial_h"], "parts": np.stack([feed["X"]] * 3)}
        node = helper.make_node("Scan", [*inputs], ["end", "all"], body=body, num_scan_inputs=1)
    model = case.model([node], inputs=inputs, outputs=["end", "all"])
    y, h = case.expected(feed | {"X": np.concatenate([feed["X"]] * 3)})
    assert_agree(ours(model, **settings).run(None, inputs), [h, y.reshape(3, 5, 1, 3, 6)])


def test_a_node_inside_a_function():
    case = Case(absent=PLAIN)
    model = case.model([helper.make_node("Layer", [*"XWRB"], ["Y"], domain="local")])
    opsets = [helper.make_opsetid("", 14)]
    model.functions.append(
        helper.make_function("local", "Layer", [*"XWRB"], ["Y"], [case.node()], opsets)
    )
    model.opset_import.append(helper.make_opsetid("local", 1))
    assert_agree(ours(model).run(None, case.feed()), case.expected(case.feed()))


@EITHER_WAY
def test_external_data_is_found_and_no_file_is_changed(tmp_path, settings):
    shared = options(**settings)
    for folder, case in (tmp_path / "één", Case()), (tmp_path / "two", Case("GRU")):
        folder.mkdir()
        nodes, constants = computing_weights(case)
        external = {"save_as_external_data": True, "size_threshold": 0, "convert_attribute": True}
        onnx.save(case.model([*nodes, case.node()], constants), folder / "model.onnx", **external)
        before = {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.iterdir()}
        assert len(before) == 2
        for kind in onnxruntime.InferenceSession, InferenceSession:
            session = kind(folder / "model.onnx", shared)
            assert_agree(session.run(None, case.feed()), case.expected(case.feed()))
        assert session.explain()[0].taken
        assert before == {p: (p.read_bytes(), p.stat().st_mtime_ns) for p in folder.iterdir()}


@needs_links
def test_external_data_behind_links_as_in_a_model_cache(tmp_path):
    case, blobs, snapshot = Case(), tmp_path / "blobs", tmp_path / "snapshot"
    blobs.mkdir(), snapshot.mkdir()
    onnx.save(
        case.model(), blobs / "1", save_as_external_data=True, size_threshold=0, location="data"
    )
    (blobs / "data").rename(blobs / "2")
    (snapshot / "model.onnx").symlink_to("../blobs/1")
    (snapshot / "data").symlink_to("../blobs/2")
    assert_agree(ours(snapshot / "model.onnx").run(None, case.feed()), case.expected(case.feed()))


def test_initializers_that_the_options_replace():
    case = Case()
    model, settings = case.model().SerializeToString(), options()
    case.weights["R"] = -case.weights["R"]
    settings.add_initializer(
        "R", kept := onnxruntime.OrtValue.ortvalue_from_numpy(case.weights["R"])
    )
    session = InferenceSession(model, settings)
    assert session.explain()[0].taken and kept.is_tensor()
    assert_agree(session.run(None, case.feed()), case.expected(case.feed()))


def test_weights_that_can_be_fed_are_left_to_onnx_runtime():
    case = Case()
    feed = case.feed() | {"R": -case.weights["R"]}
    for constants, reason in [
        ({name: case.weights[name] for name in "WB"}, "depends on the input 'R'"),
        (case.weights, "an initializer that is listed as an input"),
    ]:
        session = InferenceSession(case.model(constants=constants, inputs=feed).SerializeToString())
        assert reason in only_reason(session)
        assert_agree(session.run(None, feed), case.expected(feed))


def test_before_ir_4_initializers_are_listed_as_inputs_and_still_constant():
    case = Case(opset=7)
    model = case.model(inputs=case.feed() | case.weights)
    model.ir_version = 3
    assert_agree(ours(model).run(None, case.feed()), case.expected(case.feed()))


def test_one_node_that_does_not_fit_leaves_the_others_taken():
    case = Case(absent=PLAIN)
    odd = helper.make_node("LSTM", ["X", "W", "W"], ["Z"], "odd", hidden_size=6)
    session = InferenceSession(
        case.model([case.node(), odd], outputs=["Y", "Z"]).SerializeToString()
    )
    good, bad = session.explain()
    assert good.taken and good.spec.hidden_size == 6
    assert not bad.taken and "R has shape (1, 24, 5)" in bad.reason


def test_a_model_with_no_recurrent_node():
    case = Case(absent=PLAIN)
    session = InferenceSession(
        case.model([helper.make_node("Neg", ["X"], ["Y"])], {}).SerializeToString()
    )
    assert session.explain() == []
    assert_agree(session.run(None, case.feed()), [-case.feed()["X"]], 0)


def test_a_saved_optimised_model_needs_no_recurra(tmp_path):
    case, path = Case(), str(tmp_path / "optimised.onnx")
    session = InferenceSession(
        case.model().SerializeToString(), options(optimized_model_filepath=path)
    )
    assert "to be saved" in only_reason(session)
    assert_agree(stock(path).run(None, case.feed()), case.expected(case.feed()))


def test_a_model_in_onnx_runtimes_own_format_runs_with_a_warning(tmp_path):
    case, path = Case(), str(tmp_path / "model.ort")
    onnxruntime.InferenceSession(
        case.model().SerializeToString(), options(optimized_model_filepath=path)
    )
    with pytest.warns(RuntimeWarning, match="every node is left"):
        session = InferenceSession(path)
    assert_agree(session.run(None, case.feed()), case.expected(case.feed()))


@pytest.mark.parametrize("shape", [None, ["steps", "batch", 5], [None, 3, 5], [5, 3, 5]], ids=str)
def test_shapes_are_inferred_as_for_a_stock_node(shape):
    case = Case(absent=("sequence_lens", "P", "initial_h", "initial_c"))
    sizes = helper.make_node("Shape", ["Y"], ["sizes"])
    model = case.model([case.node(), sizes])
    model.graph.output.append(value("sizes", np.int64))
    model.graph.input[0].CopyFrom(value("X", shape=shape))
    sessions = ours(model), stock(model)
    got, expected = ([(one.name, one.type, one.shape) for one in s.get_outputs()] for s in sessions)
    assert got == expected
    assert sessions[0].run(["sizes"], case.feed())[0].tolist() == [5, 1, 3, 6]


def overridable_weights(case, route):
    """Nodes that compute R from the initializer "source" by some route, and the initializers."""
    r, node = case.weights["R"], helper.make_node
    integers, scale = np.rint(r * 128).astype(np.int8), {"scale": np.float32(1 / 128)}
    nodes, constants = {
        "direct": ([node("Identity", ["source"], ["R"])], {"source": r}),
        "folded": (
            [node("Neg", ["source"], ["a"]), node("Transpose", ["a"], ["R"], perm=[0, 2, 1])],
            {"source": r.swapaxes(1, 2).copy()},
        ),
        "dequantized": (
            [node("DequantizeLinear", ["source", "scale"], ["R"])],
            {"source": integers} | scale,
        ),
        "scale": (
            [node("DequantizeLinear", ["integers", "source"], ["R"])],
            {"integers": integers, "source": np.array(1 / 128, np.float32)},
        ),
        "far behind": (
            [
                node("Transpose", ["source"], ["a"], perm=[1, 0]),
                node("DequantizeLinear", ["a", "scale"], ["b"]),
                node("Reshape", ["b", "shape"], ["c"]),
                node("Neg", ["c"], ["R"]),
            ],
            {"source": integers[0].T.copy(), "shape": np.array(r.shape)} | scale,
        ),
    }[route]
    return nodes, constants | {name: case.weights[name] for name in "WB"}


@EITHER_WAY
@pytest.mark.parametrize("route", ["direct", "folded", "dequantized", "scale", "far behind"])
@pytest.mark.parametrize("method", ["add_initializer", "add_external_initializers"])
def test_replaced_initializers_count_as_in_a_stock_session(method, route, settings, tmp_path):
    case, results = Case(opset=21), []
    nodes, constants = overridable_weights(case, route)
    model = case.model([*nodes, case.node()], constants)
    if method == "add_external_initializers":
        (tensor,) = (one for one in model.graph.initializer if one.name == "source")
        (tmp_path / "data").write_bytes(tensor.raw_data)
        onnx.external_data_helper.set_external_data(tensor, "data")
        tensor.ClearField("raw_data")
    (path := tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    other = onnxruntime.OrtValue.ortvalue_from_numpy(np.array(-constants["source"]))
    for kind in onnxruntime.InferenceSession, InferenceSession:
        given = options(**settings)
        arguments = ("source", other) if method == "add_initializer" else (["source"], [other])
        getattr(given, method)(*arguments)
        results.append((session := kind(path, given)).run(None, case.feed()))
    assert session.explain()[0].taken
    assert_agree(*results)


def test_weights_whose_replacements_cannot_be_seen_are_left_to_onnx_runtime():
    case, results = Case(), []
    nodes, constants = overridable_weights(case, "folded")
    model = case.model([*nodes, case.node()], constants).SerializeToString()
    other = onnxruntime.OrtValue.ortvalue_from_numpy(-constants["source"])
    for kind in onnxruntime.InferenceSession, InferenceSession:
        (given := options()).add_initializer("source", other)
        session = kind(model, given, disabled_optimizers=["ConstantFolding"])
        results.append(session.run(None, case.feed()))
    assert "options may replace" in only_reason(session)
    assert_agree(*results)
