"""Tengine's operators against TensorFlow's and MXNet's equations, written out."""

import numpy as np
import pytest

import foreign
from nets import assert_close
from operator_runs import random_tensors
from recurra import ops

STEPS, BATCH, INPUT, HIDDEN, PROJECTED = 5, 3, 4, 6, 2
SIZES = {"T": STEPS, "N": BATCH, "I": INPUT, "H": HIDDEN, "P": HIDDEN}
SEPARATE = ["i2h_weight", "h2h_weight", "i2h_bias", "h2h_bias"]


def node_of(name, **settings):
    return ops.find("tengine", name).node(**{"hidden_size": HIDDEN} | settings)


def initial(tensors, **widths):
    return [np.tile(tensors.get(name, np.zeros(w)), (BATCH, 1)) for name, w in widths.items()]


@pytest.mark.parametrize(
    ("gate_bias", "candidate_bias", "output_len", "clip"),
    [(0, 0, 1, None), (1, 0, 2, None), (0, 1, STEPS, 0.4), (1, 1, 3, 0.4)],
)
def test_gru_with_flag_0_is_tensorflows(gate_bias, candidate_bias, output_len, clip):
    node = node_of("GRU", has_gate_bias=gate_bias, has_candidate_bias=candidate_bias, clip=0.4)
    node["output_len"], node["has_clip"], node["has_init_state"] = output_len, bool(clip), gate_bias
    t = random_tensors(node, SIZES)
    assert ("gates/bias" in t, "candidate/bias" in t) == (gate_bias, candidate_bias)
    step = foreign.tensorflow_gru(t, clip)
    y, _ = foreign.sweep(step, t["input"].swapaxes(0, 1), initial(t, init_h=HIDDEN))
    assert_close(node.run(t)["output"], y[-output_len:].swapaxes(0, 1))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"has_bias": 1, "forget_bias": 1.0, "output_len": 2, "cell_size": HIDDEN},
        {"has_peephole": 1, "has_init_state": 1, "has_clip": 1, "clip": 0.6, "forget_bias": 0.25},
        {"has_projection": 1, "hidden_size": PROJECTED, "cell_size": HIDDEN, "has_init_state": 1},
        {"cellin_act": 1, "cellout_act": 2, "forget_act": 1},
    ],
    ids=str,
)
def test_lstm_with_flag_0_is_tensorflows(settings):
    node = node_of("LSTM", **settings)
    t = random_tensors(node, SIZES | {"P": node["hidden_size"]})
    candidate = foreign.sigmoid if node["cellin_act"] == 1 else np.tanh
    step = foreign.tensorflow_lstm(t, node["forget_bias"], node["clip"], candidate=candidate)
    states = initial(t, init_h=node["hidden_size"], init_c=HIDDEN)
    y, _ = foreign.sweep(step, t["input"].swapaxes(0, 1), states)
    assert_close(node.run(t)["output"], y[-node["output_len"] :].swapaxes(0, 1))


@pytest.mark.parametrize("settings", [{}, {"has_bias": 1, "has_init_state": 1, "output_len": 4}])
def test_rnn_is_time_major(settings):
    node = node_of("RNN", has_clip=1, clip=0.5, **settings)
    t = random_tensors(node, SIZES)
    y, _ = foreign.sweep(foreign.tensorflow_rnn(t, 0.5), t["input"], initial(t, init_h=HIDDEN))
    assert_close(node.run(t)["output"], y[-node["output_len"] :])


@pytest.mark.parametrize("biases", [[], ["h2h_bias"], ["i2h_bias", "h2h_bias"]], ids=str)
@pytest.mark.parametrize(("name", "gates"), [("GRU", "rzn"), ("LSTM", "ifgo")])
def test_flag_1_is_mxnets_with_nothing_added_to_the_forget_gate(name, gates, biases):
    node = node_of(name, mxnet_flag=1, has_init_state=1)
    t = random_tensors(node, SIZES, {"parameters", "i2h_bias", "h2h_bias"} - set(biases))
    step = foreign.split_step(name, gates, *(t.get(one, 0) for one in SEPARATE))
    states = initial(t, init_h=HIDDEN, init_c=HIDDEN)[: 1 + (name == "LSTM")]
    y, _ = foreign.sweep(step, t["input"], states)
    assert_close(node.run(t)["output"], y)
    if len(biases) == 2:
        t["parameters"] = np.concatenate([t.pop(one).ravel() for one in SEPARATE])
        assert_close(node.run(t)["output"], y)


def test_shapes_follow_the_flag():
    node = node_of("GRU", output_len=2)
    assert node.infer_shapes({"input": ("rows", "steps", 4)}) == {"output": ("rows", 2, HIDDEN)}
    node["mxnet_flag"], node["output_len"] = 1, 1
    assert node.infer_shapes({"input": ("steps", 3, 4)}) == {"output": ("steps", 3, HIDDEN)}


@pytest.mark.parametrize(
    ("settings", "leave_out", "message"),
    [
        ({"output_len": 6}, [], "output_len is 6, but input has only 5 steps"),
        ({"sequence_len": 4}, [], r"T = 4 \(from sequence_len\)"),
        ({"input_size": 3}, [], r"I = 3 \(from input_size\)"),
        ({"has_clip": 1}, [], "clip must be above 0 when has_clip is set"),
        ({"has_bias": 1}, ["bias"], r"\['bias'\] are missing"),
        ({"has_init_state": 1}, ["init_c"], r"\['init_c'\] are missing"),
        ({"cell_size": 5}, [], "needs has_projection"),
        ({"input_act": 2}, [], "must name one activation"),
        ({"mxnet_flag": 1, "has_peephole": 1}, [], "has_peephole needs mxnet_flag 0"),
        ({"mxnet_flag": 1, "output_len": 2}, SEPARATE, r"T = 2 \(from output_len\)"),
        ({"mxnet_flag": 1}, [], "unexpected .*i2h_weight"),
        ({"mxnet_flag": 1}, ["parameters", "h2h_weight"], "h2h_weight.* missing"),
        ({"mxnet_flag": 1, "has_bias": 1}, ["parameters", *SEPARATE[2:]], "has_bias is set, but"),
    ],
)
def test_parameters_that_contradict_the_tensors_are_refused(settings, leave_out, message):
    with pytest.raises(ValueError, match=message):
        node = node_of("LSTM", **settings)
        node.run(random_tensors(node, SIZES, leave_out), backend="reference")


def test_a_tensor_whose_flag_is_not_set_is_refused():
    tensors = random_tensors(node_of("GRU", has_gate_bias=1), SIZES)
    with pytest.raises(ValueError, match=r"\['gates/bias'\] are not inputs"):
        node_of("GRU").run(tensors)
