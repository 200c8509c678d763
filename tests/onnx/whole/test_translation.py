"""Whole models, translated: against ONNX's node tests, and against ONNX Runtime."""

import importlib
import pkgutil
import re
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.backend.test.case import node as node_cases

from random_onnx import random_model
from recurra.backends.scan_interface import GuardFailed
from recurra.graph.operations import Op
from recurra.loading.onnx.graphs import OnnxModel
from recurra.loading.onnx.whole import addresses
from recurra.loading.onnx.whole.model import WholeModel
from recurra.loading.onnx.whole.table import OPERATORS
from recurra.loading.onnx.whole.tensor import NotCompilable
from recurra.loading.onnx.whole.translate import TensorType, translated
from whole_models import (
    Graph,
    assert_same,
    compiled,
    keras_loop,
    on_reference,
    on_stock,
    translation,
)

# What a node test may be refused for.
REFUSALS = (
    "training mode",
    "only its plain nearest and linear modes",
    "it is empty, or a sequence",
    "its reduction is",
    "its output 2",
    "'block_size'",
    "to a power",
    "Mod 'z': its operand",
    "of opset 8",
    "axes don't match",
)
FIRST_CONSTANT = {"Range": 0, "OneHot": 1, "Resize": 1}  # of inputs that decide shapes, in floats
DISPUTED = (  # by ONNX Runtime, which a session has to follow
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
)


def node_tests():
    """Those of our operators, in float32, integers and booleans."""
    wanted = {name.lower() for name in OPERATORS} | {"rangeop"}
    with warnings.catch_warnings(action="ignore"):
        for module in pkgutil.iter_modules(node_cases.__path__):
            if module.name.replace("_", "") in wanted:
                importlib.import_module(f"{node_cases.__name__}.{module.name}")
    for case in node_cases._NodeTestCases:
        inputs, expected = case.data_sets[0]
        arrays = all(isinstance(a, np.ndarray | np.generic) for a in (*inputs, *expected))
        graph = case.model.graph
        if not arrays or "expanded" in case.name or graph.node[0].op_type not in OPERATORS:
            continue
        if graph.node[0].op_type == "Einsum":  # its tests are all in float64
            inputs, expected = ([np.float32(a) for a in side] for side in (inputs, expected))
        if graph.node[0].op_type == "Not":  # and these are of opset 1
            case.model.opset_import[0].version = 7
        if all(a.dtype.kind in "biu" or a.dtype == np.float32 for a in (*inputs, *expected)):
            feed = {x.name: np.array(a) for x, a in zip(graph.input, inputs, strict=True)}
            case.model.ir_version = min(case.model.ir_version, 10)
            yield case, feed, list(map(np.asarray, expected))


@pytest.mark.slow
@pytest.mark.parametrize("how", ["folded", "reference", "compiled"])
def test_onnx_node_tests(how):
    passed = set()
    for case, feed, expected in node_tests():
        model, op_type = case.model.SerializeToString(), case.model.graph.node[0].op_type
        fixed = list(feed)[0 if how == "folded" else FIRST_CONSTANT.get(op_type, len(feed)) :]
        inputs = {k: a if k in fixed else TensorType(a.shape, a.dtype) for k, a in feed.items()}
        try:
            if fixed:
                result = translated(WholeModel(OnnxModel(model)), inputs, 1 << 30)
            else:
                result = translation(model, feed)
        except NotCompilable as error:
            assert any(part in str(error) for part in REFUSALS), case.name
            continue
        got = (compiled if how == "compiled" else on_reference)(result, feed)
        if case.name in DISPUTED:
            expected = on_stock(model, feed)
        for one, other in zip(got, expected, strict=True):
            assert (one.shape, one.dtype) == (other.shape, other.dtype), case.name
            np.testing.assert_allclose(
                one, other, case.rtol, max(case.atol, 2e-6), err_msg=case.name
            )
        passed.add(op_type)
    assert not [name for name in OPERATORS.keys() - passed if not re.search("Sequence|Cast", name)]


def test_the_manual_lists_the_operators():
    page = (Path(__file__).parents[3] / "docs/reference/whole-models.md").read_text()
    rows = page.split("## ")[1].split("|---|---|---|\n")[1].split("\n\n")[0].splitlines()
    assert {name for row in rows for name in row.split(" | ")[1].split(", ")} == OPERATORS.keys()


def check(model, feed, run=compiled):
    result = translation(model, feed)
    assert_same(run(result, feed), on_stock(model, feed))
    return result


@pytest.mark.parametrize("seed", range(24))
def test_random_graphs_on_the_reference(seed):
    check(*random_model(seed), on_reference)


@pytest.mark.parametrize(
    "seed", [*range(100, 106), *(pytest.param(n, marks=pytest.mark.slow) for n in range(106, 400))]
)
def test_random_graphs_compiled(seed):
    check(*random_model(seed))


@pytest.mark.parametrize("fed", [False, True])
def test_a_table_is_not_copied_for_each_index(fed):
    g = Graph()
    x, order = g.Tanh(g.input("x", 8, 300)), g.random.permutation(300)
    y = (
        g.Gather(g.Reshape(x, [-1]), g.input("i", array=order))
        if fed
        else g.Gather(x, order, axis=1)
    )
    (stage,) = check(g.model(y), g.feed).frame.stages
    assert max(node.width for node in stage.recurrence.nodes) == 8 * 300


def test_data_movement_is_bounded_in_all():
    g = Graph()
    y = g.input("x", 2048, 2048)
    for _ in range(1000):
        y = g.Transpose(y)
    with pytest.raises(NotCompilable, match="over 67,108,864 elements in all"):
        translation(g.model(y), g.feed)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda g, x: g.ArgMax(x, keepdims=2), "'keepdims' is neither 0 nor 1"),
        (lambda g, x: g.SequenceAt(g.SplitToSequence(x), 0), "more than 4,000 pieces"),
    ],
)
def test_refusals(build, message):
    g = Graph()
    with pytest.raises(NotCompilable, match=message):
        translation(g.model(build(g, g.input("x", 100_000))), g.feed)


def test_where_onnx_runtime_departs_from_the_standard_it_is_followed():
    g = Graph()
    x = g.input("x", 1, 2, 6)
    backwards = [g.Slice(x, [4], [end], [2], [-1]) for end in (2**31 - 1, 2**63 - 1)]
    check(g.model(*backwards, g.Resize(x, "", [1, 1, 1.1], mode="linear")), g.feed, on_reference)


def steps_of(result):
    return [stage.steps for stage in result.frame.stages if stage.steps > 1]


def test_a_keras_loop_is_a_time_loop_with_no_counter_left():
    result = check(*keras_loop(steps=300))
    (loop,) = (stage.recurrence for stage in result.frame.stages if stage.steps == 300)
    assert len(loop.updates) == 1 and not loop.guards
    assert Op.TAKE not in {node.op for node in loop.nodes}


@pytest.mark.parametrize(("name", "shape"), [("gru", (3, 11, 8)), ("simple_rnn", (1, 20, 8))])
def test_the_loops_that_tf2onnx_wrote_are_time_loops(name, shape):
    model = (Path(__file__).parent / "tf2onnx" / f"{name}.onnx").read_bytes()
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    assert steps_of(check(model, {"x": x})) == [shape[1]]


def loop_model(step, trips=5, state=(3,)):
    """`step(body, t, h)` gives the new state, which is also stacked."""
    g, body = Graph(), Graph(1, "body_")
    g.input("x", 6, 3)
    t, going = body.input("t", array=np.array(0)), body.input("going", array=np.array(True))
    new = step(body, t, body.input("h", *state))
    graph = body.graph(body.Identity(going), new, body.Identity(new))
    return g.model(*g.Loop(trips, "", g.input("first", *state), body=graph, outputs=2)), g.feed


def test_a_loop_that_computes_with_its_counter():
    def step(b, t, h):
        return b.Tanh(b.Add(b.Mul(h, b.Cast(t, to=1)), b.Gather("x", b.Sub(-1, t))))

    assert steps_of(check(*loop_model(step))) == [5]


def test_a_loop_that_slices_by_its_counter_is_unrolled():
    def step(b, t, h):
        start = b.Unsqueeze(t, [0])
        return b.Tanh(b.Add(h, b.Reshape(b.Slice("x", start, b.Add(start, 1)), [3])))

    assert not steps_of(check(*loop_model(step)))


def test_a_recurrent_node_within_a_loop():
    def step(b, t, h):
        weights = b.weight(1, 9, 3), b.weight(1, 9, 3)
        return b.GRU(b.Unsqueeze("x", [1]), *weights, "", "", h, hidden_size=3, outputs=2)[1]

    assert steps_of(check(*loop_model(step, state=(1, 1, 3)))) == [5]


def test_a_loop_that_reads_past_its_sequence_fails_its_guard():
    model, feed = loop_model(lambda b, t, h: b.Add(h, b.Gather("x", t)), trips=7)
    with pytest.raises(GuardFailed):
        compiled(translation(model, feed), feed)


def test_casts():
    g = Graph()
    x = g.input("x", array=np.array([-100.9, -1.5, -0.4, 0, 0.6, 2.5, 127], np.float32))
    types = (
        onnx.TensorProto.INT8,
        onnx.TensorProto.INT32,
        onnx.TensorProto.INT64,
        onnx.TensorProto.BOOL,
    )
    whole = [g.Cast(x, to=type) for type in types]
    bytes_in = g.CastLike(g.input("bytes", array=np.array([0, 200, 255], np.uint8)), x)
    bytes_out = g.Cast(g.Add(g.Abs(x), 128.0), to=onnx.TensorProto.UINT8)
    check(g.model(*whole, *(g.CastLike(one, x) for one in whole), bytes_in, bytes_out), g.feed)


def test_sequences_fold_away():
    g = Graph()
    parts = g.SplitToSequence(g.input("x", 3, 4), axis=0, keepdims=0)
    last = g.SequenceAt(parts, g.Sub(g.SequenceLength(parts), 1))
    grown = g.SequenceInsert(g.SequenceInsert(g.SequenceEmpty(), last), g.Neg(last), 0)
    both = g.ConcatFromSequence(grown, axis=1, new_axis=1)
    check(g.model(both, g.ConcatFromSequence(g.SequenceConstruct(last, last), axis=0)), g.feed)


def test_a_branch_on_the_data_heeds_only_the_chosen_branchs_guards():
    g, yes, no = Graph(), Graph(1, "yes_"), Graph(2, "no_")
    x, index = g.input("x", 4), g.input("index", array=np.array([9, 0, 0, 0]))
    branches = {"then_branch": yes.graph(yes.Gather(x, index)), "else_branch": no.graph(no.Neg(x))}
    model = g.model(g.If(g.Less(0.0, g.ReduceSum(x)), **branches))
    check(model, g.feed | {"x": -np.ones(4, np.float32)})
    check(model, {"x": np.arange(4, dtype=np.float32), "index": np.array([3, -1, 0, 1])})
    with pytest.raises(GuardFailed):
        compiled(translation(model, g.feed), g.feed | {"x": np.ones(4, np.float32)})


def test_lengths_that_come_with_the_feed():
    g = Graph()
    x, lengths = g.input("x", 5, 3, 2), g.input("lengths", array=np.array([0, 5, 3], np.int32))
    weights = g.weight(2, 16, 2), g.weight(2, 16, 4), g.weight(2, 32)
    settings = {"hidden_size": 4, "direction": "bidirectional", "outputs": 3}
    model = g.model(*g.LSTM(x, *weights, lengths, g.input("h", 2, 3, 4), **settings))
    result = check(model, g.feed)
    other = g.feed | {"lengths": np.array([2, 1, 5], np.int32)}
    expected = on_stock(model, other)
    other["x"][2:, 0] = np.nan  # in the padding
    assert_same(compiled(result, other), expected)


def test_a_cache_that_is_scattered_into_is_copied_once():
    g = Graph()
    cache, x = g.input("cache", 4, 6, 5), g.input("x", 1, 6, 5)
    for k in 2, 0, 1:
        cache = g.ScatterND(cache, [[k]], g.Mul(x, k + 2.0))
    (stage,) = check(g.model(g.Transpose(g.Transpose(cache))), g.feed).frame.stages
    (whole,) = (node for node in stage.recurrence.nodes if node.op is Op.PLACE)
    assert len(whole.args) == 4


def test_addresses_with_no_pattern_go_through_a_table():
    g = Graph()
    order = g.random.permutation(400)
    both = g.Concat(g.input("x", 200), g.Exp(g.input("y", 200)), axis=0)
    check(g.model(g.Gather(both, order)), g.feed)
    with pytest.raises(addresses.Scattered):
        addresses.assembled(order, lambda _: addresses.Shaped.positions(400))


def test_equal_weights_and_taps_that_see_only_padding_are_not_stored():
    g = Graph()
    x, filters = g.input("x", 1, 8, 1), g.random.uniform(-1, 1, (8, 8, 3))
    model = g.model(g.Conv(g.Tanh(g.Conv(x, filters, pads=[1, 1])), filters, pads=[1, 1]))
    assert [array.size for array in check(model, g.feed).weights.values()] == [64]


def test_unsorted_nodes_and_tensors_in_typed_fields():
    g = Graph()
    g.constants += [
        onnx.helper.make_tensor("floats", onnx.TensorProto.FLOAT, [2], [1.5, -2]),
        onnx.helper.make_tensor("halves", onnx.TensorProto.FLOAT16, [2], [0.25, -3]),
        onnx.helper.make_tensor("bytes", onnx.TensorProto.INT8, [2], [-7, 5]),
        onnx.helper.make_tensor("longs", onnx.TensorProto.INT64, [2], [-1, 0]),
    ]
    y = g.Sum(g.input("x", 2), "floats", g.Cast("halves", to=1), g.Cast("bytes", to=1))
    y = g.Gather(y, "longs")
    g.nodes.reverse()
    check(g.model(y), g.feed)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda g, x: g.TopK(x, [2], outputs=2)[0], "TopK 'n0_0': Recurra does not compile this"),
        (lambda g, x: g.Relu(x, strength=2), "its attribute 'strength'"),
        (lambda g, x: g.Reshape(x, g.Cast(x, to=7)), "its shape is known only at run time"),
        (lambda g, x: g.Cast(x, to=11), "it computes in float64"),
        (lambda g, x: g.Tile(x, [1 << 40]), "elements; the limit is"),
        (lambda g, x: g.Add(x, g.ConstantOfShape([1 << 30, 1 << 30])), "ConstantOfShape 'n0_0'"),
        (lambda g, x: g.Add(x, g.weight(3)), "Add 'n0_0'"),
        (lambda g, x: g.Add(x, "n0_0"), "nothing computes its input"),
        (lambda g, x: g.Add(g.Cast(x, to=7), 1 << 30), "an integer beyond 16,777,215"),
    ],
)
def test_a_refusal_names_the_operator(build, message):
    g = Graph()
    with pytest.raises(NotCompilable, match=message):
        translation(g.model(build(g, g.input("x", 4))), g.feed)


def test_an_endless_loop_is_refused():
    with pytest.raises(NotCompilable, match="more than 4,096 steps"):
        translation(*loop_model(lambda b, t, h: b.Tanh(h), trips=""))
