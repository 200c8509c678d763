"""Properties of every registered operator: inferred shapes, and orders of axes."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nets import assert_same_bits
from operator_runs import random_tensors
from recurra import ops

each_operator = pytest.mark.parametrize("operator", ops.registered(), ids=str)
seeded = settings(max_examples=12, deadline=None, derandomize=True, database=None)


def drawn_case(draw, operator):
    """A node with any parameters that bear on shapes, and tensors for it."""
    tengine = operator.domain == "tengine"
    sizes = {"T": draw(st.integers(int(tengine), 4)), "N": draw(st.integers(0, 3))}
    sizes |= {"I": draw(st.sampled_from([1, 2])), "H": draw(st.sampled_from([1, 3]))}
    node, sizes["P"] = operator.node(), sizes["H"]
    for parameter in operator.parameters:
        choices = (False, True) if parameter.type is bool else parameter.choices
        if choices and not parameter.name.endswith(("_act", "_clip")):
            node[parameter.name] = draw(st.sampled_from(choices))
    absent = [] if tengine else [p.name for p in node.inputs if p.optional and draw(st.booleans())]
    if tengine or draw(st.booleans()):
        node["hidden_size"] = sizes["H"]
    if node.settings.get("mxnet_flag"):
        for flag in {"has_peephole", "has_projection"} & set(node.settings):
            node[flag] = 0
        separate = ["i2h_weight", "h2h_weight", "i2h_bias", "h2h_bias"]
        absent = draw(st.sampled_from([separate, ["parameters"]]))
    elif tengine:
        node["output_len"] = draw(st.integers(1, sizes["T"]))
    if node.settings.get("has_projection"):
        node["cell_size"], node["hidden_size"], sizes["P"] = sizes["H"], 2, 2
    return node, random_tensors(node, sizes, absent), sizes


@each_operator
@seeded
@given(data=st.data())
def test_inferred_shapes_are_those_that_running_gives(operator, data):
    node, tensors, sizes = drawn_case(data.draw, operator)
    run = {name: array.shape for name, array in node.run(tensors, backend="reference").items()}
    shapes = {name: array.shape for name, array in tensors.items()}
    assert node.infer_shapes(shapes) == run

    for port in node.inputs:
        if port.role != "weight" and port.name in shapes:
            pairs = zip(port.axes, shapes[port.name], strict=True)
            shapes[port.name] = [axis if axis in "TN" else size for axis, size in pairs]
    symbolic = node.infer_shapes(shapes)
    assert all("N" in shape for shape in symbolic.values())
    assert {n: tuple(sizes.get(size, size) for size in s) for n, s in symbolic.items()} == run


@each_operator
@seeded
@given(data=st.data())
def test_any_order_of_axes_gives_the_same_numbers(operator, data):
    node, tensors, _ = drawn_case(data.draw, operator)
    ports = {port.name: port for port in (*node.inputs, *node.outputs) if port.role != "weight"}
    orders = {name: "".join(data.draw(st.permutations(port.axes))) for name, port in ports.items()}

    def turned(arrays):
        return {n: np.einsum(f"{ports[n].axes}->{orders[n]}", a) for n, a in arrays.items()}

    weights = {name: array for name, array in tensors.items() if name not in ports}
    prepared = node.prepare(weights, orders, backend="reference")
    got = prepared.run(turned({name: a for name, a in tensors.items() if name in ports}))
    expected = turned(node.run(tensors, backend="reference"))
    assert_same_bits(tuple(got.values()), tuple(expected.values()))
    assert all(array.flags.c_contiguous for array in got.values())
    copied = [name for name, order in orders.items() if order not in node.layouts[name]]
    assert [reorder.tensor for reorder in prepared.reorders] == copied


def test_unknown_sizes_stay_unknown_until_another_input_tells_them():
    node = ops.find("", "GRU").node(direction="bidirectional")
    assert node.infer_shapes({})["Y"] == (None, 2, None, None)
    shapes = {"X": ("steps", -1, None), "initial_h": (2, None, "units"), "B": None}
    assert node.infer_shapes(shapes)["Y"] == ("steps", 2, None, "units")
    shapes |= {"W": ("two", 12, 7), "sequence_lens": [8]}
    assert node.infer_shapes(shapes) == {"Y": ("steps", 2, 8, 4), "Y_h": (2, 8, 4)}


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"X": (5, 3)}, r"X has shape \(5, 3\); expected \(T, N, I\)"),
        ({"X": (5, 3, 4), "initial_h": (1, 2, 6)}, r"\(1, 2, 6\).*N = 3 \(from X\)"),
        ({"W": (1, 13, 4)}, r"W has shape \(1, 13, 4\); expected \(D, 3H, I\)"),
        ({"W": (1, 12, 4), "B": (1, 12)}, r"B has shape.*H = 4 \(from W\)"),
        ({"x": (5, 3, 4)}, r"\['x'\] are not inputs"),
    ],
)
def test_shapes_that_disagree_are_refused_without_data(shapes, message):
    with pytest.raises(ValueError, match=message):
        ops.find("", "GRU").node().infer_shapes(shapes)


@pytest.mark.parametrize(
    ("direction", "layouts", "reorders"),
    [
        ("forward", {}, []),
        ("bidirectional", {}, [("Y", "after", "TNDH", "TDNH")]),
        ("bidirectional", {"X": "INT", "Y": "NTDH", "Y_h": "NDH"}, []),
    ],
)
def test_a_run_copies_only_what_prepare_reported(direction, layouts, reorders):
    node = ops.find("", "GRU").node(direction=direction)
    tensors = random_tensors(node, {"T": 4000, "N": 8, "I": 11, "H": 11})
    prepared = node.prepare({name: tensors[name] for name in "WRB"}, layouts, backend="cpu")
    assert list(prepared.reorders) == reorders
    x = np.einsum(f"TNI->{layouts.get('X', 'TNI')}", tensors["X"]).copy()
    prepared.run({"X": x})
    tracemalloc.start()
    try:
        y = prepared.run({"X": x})["Y"]
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert 0 <= peak - y.nbytes * (1 + len(reorders)) < x.nbytes / 2
