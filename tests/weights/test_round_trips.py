"""Every layout gives back exactly what it was given, and refuses what it cannot keep."""

import itertools

import numpy as np
import pytest

import recurra
from foreign import random_arrays
from nets import assert_close, assert_same_bits, random_weights
from recurra import Spec, cells
from recurra.weights import SYSTEMS, exported, imported

ONE_BIAS = {"onednn", "openvino", "keras", "tensorflow"}
ALL = set(SYSTEMS)
GENERAL = {"onnx", "openvino", "keras", "tensorflow"}
MXNET = {"mxnet", "mxnet_fused"}
TWO_WAY = {"direction": "bidirectional"}
AT_END = TWO_WAY | {"merge_at": "end", "num_layers": 2}
LEAKY = cells.Activation("leaky_relu", 0.5)

# A cell and options, the systems that can compute them, and what the rest must say.
CASES = [
    (cells.RNN(), {}, ALL, None),
    (cells.RNN("relu"), {}, ALL, None),
    (cells.LSTM(), {}, ALL, None),
    (cells.GRU(), {}, ALL - {"tensorflow"}, "reset='after'"),
    (cells.GRU(biases="gates"), {}, ALL - {"tensorflow"}, "reset='after'"),
    (cells.GRU(reset="before"), {}, GENERAL | {"onednn"}, "reset='before'"),
    (cells.GRU(reset="before", biases="candidate"), {}, GENERAL | {"onednn"}, "reset='before'"),
    (cells.AUGRU(reset="before"), {"direction": "forward"}, {"onednn", "openvino"}, "AUGRU"),
    (cells.AUGRU(), TWO_WAY, set(), "AUGRU that runs in reverse"),
    (cells.RNN("sigmoid"), {}, GENERAL | {"onednn"}, "sigmoid activation"),
    (cells.RNN(LEAKY), {}, GENERAL - {"openvino"} | {"onednn"}, "leaky_relu activation"),
    (cells.RNN(gate_clip=1), {}, {"onnx", "openvino"}, "gate_clip"),
    (cells.RNN(gate_clip=(0, 1)), {}, set(), "gate_clip"),
    (cells.LSTM(peepholes=True), {}, GENERAL - {"keras"} | {"onednn"}, "peepholes"),
    (cells.LSTM(proj_size=2), {}, {"pytorch", "cudnn", "onednn", "tensorflow"} | MXNET, "proj"),
    (cells.LSTM(proj_size=5), {}, {"onednn", "tensorflow"}, "projection"),
    (cells.LSTM(proj_size=2, proj_clip=1), {}, {"tensorflow"}, "proj_clip"),
    (cells.LSTM(read_cell_clip=(-1, 2)), {}, {"cudnn"}, "read_cell_clip"),
    (cells.LSTM(stored_cell_clip=1), {}, {"tensorflow"}, "stored_cell_clip"),
    (cells.LSTM(stored_cell_clip=(0, 1)), {}, set(), "stored_cell_clip"),
    (cells.LSTM(coupling="forget_from_input"), {}, {"onnx"}, "forget_from_input"),
    (cells.LSTM(coupling="input_from_forget"), {}, {"openvino"}, "input_from_forget"),
    (cells.LSTM(gate_activation="relu"), {}, GENERAL - {"tensorflow"}, "gate_activation"),
    (cells.LSTM(candidate_activation="relu"), {}, {"onnx", "openvino"}, "output_activation"),
    (cells.LSTM(candidate_activation="relu", output_activation="relu"), {}, GENERAL, "candidate"),
    (cells.LSTM(), {"input_mode": "skip", "input_size": 5}, {"cudnn", "miopen"}, "skip"),
    (cells.LSTM(), {"direction": "reverse"}, GENERAL | {"onednn"}, "reverse direction"),
    (cells.LSTM(), TWO_WAY | {"merge": "sum"}, GENERAL | {"onednn"}, "merge='sum'"),
    (cells.LSTM(), AT_END, {"keras", "tensorflow"}, "merge_at='end'"),
    (cells.LSTM(), AT_END | {"input_size": 5}, {"keras", "tensorflow", "onednn"}, "merge_at"),
    (cells.RNN(), TWO_WAY | {"reverse_cell": cells.RNN("relu")}, GENERAL - {"openvino"}, "differ"),
    (cells.RNN(), TWO_WAY | {"reverse_cell": cells.GRU()}, {"keras"}, "differ|reset"),
    (cells.LSTM(), {"zoneout": (0, 0.1)}, set(), "zoneout"),
    (cells.LayerNormLSTM(), {}, set(), "LayerNormLSTM"),
]
STACKS = [{}, {"num_layers": 2}, {"num_layers": 3, "input_size": 5}, TWO_WAY | {"num_layers": 2}]
each_case = pytest.mark.parametrize(
    ("cell", "options", "systems", "reason"), CASES, ids=[f"{c[0]}{c[1] or ''}" for c in CASES]
)


def spec_of(cell, **options):
    return Spec(cell, **{"input_size": 3, "hidden_size": 5} | options)


def assert_same(got, expected):
    assert list(got) == list(expected)
    assert_same_bits(tuple(got.values()), tuple(expected.values()))


@each_case
def test_our_weights_come_back_exactly(cell, options, systems, reason):
    """A sum of two biases cannot be taken apart, so where there is one it is the sum that does."""
    for stack, bias in itertools.product(STACKS, ["both", "input", "recurrent", "none"]):
        spec = spec_of(cell, bias=bias, **stack | options)
        weights = random_weights(spec)
        for system in sorted(systems):
            arrays = exported(spec, weights, system)
            back = imported(spec, arrays, system)
            assert_same(exported(spec, back, system), arrays)
            assert_same(imported(spec, list(arrays.values()), system), back)
            summed = bias == "both" and system in ONE_BIAS
            kept = [name for name in weights if not (summed and name.startswith("bias"))]
            assert_same({name: back[name] for name in kept}, {name: weights[name] for name in kept})


@each_case
def test_their_arrays_come_back_exactly(cell, options, systems, reason):
    for stack, system in itertools.product(STACKS, sorted(systems)):
        if getattr(cell, "biases", "all") != "all":
            cell = type(cell)(reset=cell.reset)
        spec = spec_of(cell, dtype="float64", **stack | options)
        shapes = {n: a.shape for n, a in exported(spec, random_weights(spec), system).items()}
        arrays = random_arrays(shapes, dtype=np.float64)
        assert_same(exported(spec, imported(spec, arrays, system), system), arrays)


@each_case
def test_what_a_system_cannot_compute_is_refused_with_the_reason(cell, options, systems, reason):
    spec = spec_of(cell, **options)
    for system, convert in itertools.product(ALL - systems, [exported, imported]):
        with pytest.raises(
            ValueError, match=f"cannot keep this net's maths: it has no .*({reason})"
        ):
            convert(spec, random_weights(spec), system)


@pytest.mark.parametrize("bias", ["both", "recurrent", "none"])
@pytest.mark.parametrize("system", sorted(ALL - {"tensorflow"}))
def test_a_forget_bias_is_added_to_the_bias_where_the_system_has_none(system, bias):
    spec = spec_of(cells.LSTM(forget_bias=1.5), bias=bias, num_layers=2, **TWO_WAY)
    net = recurra.Net(spec, random_weights(spec), backend="reference")
    arrays = exported(spec, net.weights, system)
    plain = spec_of(cells.LSTM(), bias=bias.replace("none", "input"), num_layers=2, **TWO_WAY)
    other = recurra.Net(plain, imported(plain, arrays, system), backend="reference")
    x = random_arrays({"x": (4, 2, 3)})["x"]
    assert_close(other(x), net(x))
    with pytest.raises(ValueError, match="no forget_bias"):
        imported(spec, arrays, system)


def test_quantized_weights_are_exported_as_the_net_computes_with_them():
    spec = spec_of(cells.GRU(), weight_dtype="int8")
    weights = random_weights(spec)
    assert_same(
        exported(spec, weights, "pytorch"),
        exported(spec, recurra.Net(spec, weights, backend="reference").weights, "pytorch"),
    )
    assert (exported(spec, weights, "pytorch")["weight_hh_l0"] != weights["weight_hh_l0"]).any()


def test_arrays_of_any_strides_and_real_types_are_read():
    spec = spec_of(cells.LSTM(), bias="input", **TWO_WAY)
    weights = {name: a.astype(np.float16).astype("f") for name, a in random_weights(spec).items()}
    arrays = {
        n: np.asfortranarray(a, np.float16) for n, a in exported(spec, weights, "onednn").items()
    }
    assert_same(imported(spec, arrays, "onednn"), weights)


def test_a_weight_that_the_spec_has_no_place_for_is_never_dropped():
    full = spec_of(cells.LSTM(peepholes=True))
    arrays = exported(full, random_weights(full), "onnx")
    with pytest.raises(ValueError, match="P holds a peephole for gate 'i' that is not zero"):
        imported(spec_of(cells.LSTM()), arrays, "onnx")
    arrays["P"][...] = 0
    with pytest.raises(ValueError, match="B holds a bias_hh for gate 'i' that is not zero"):
        imported(spec_of(cells.LSTM(), bias="input"), arrays, "onnx")


@pytest.mark.parametrize(
    ("arrays", "system", "error", "message"),
    [
        ({}, "caffe", ValueError, "system must be one of 'pytorch', "),
        ({"w": 0}, "keras", ValueError, r"missing \['kernel', .*unexpected \['w'\]"),
        ([0], "keras", ValueError, r"got 1 arrays; for this spec Keras has \['kernel', "),
        (np.zeros(49), "cudnn", ValueError, r"shape \(49,\); for this spec cuDNN's is \(50,\)"),
        (np.zeros(50, complex), "miopen", TypeError, "complex128; expected real numbers"),
        ("weights.npz", "onnx", TypeError, "a dict or a list of arrays, got str"),
    ],
)
def test_arrays_that_do_not_fit_are_named(arrays, system, error, message):
    with pytest.raises(error, match=message):
        imported(spec_of(cells.RNN()), arrays, system)
