"""OpenVINO's operators against OpenVINO itself, and against equations where it has no answer."""

import numpy as np
import pytest

from foreign import named, sigmoid, sweep
from nets import assert_close
from operator_runs import openvino, random_tensors
from recurra import ops

SIZES = {"T": 5, "N": 3, "I": 4, "H": 6}
PLAIN = [("RNNCell", 1), ("GRUCell", 3), ("LSTMCell", 4)]
PLAIN += [("RNNSequence", 5), ("GRUSequence", 5), ("LSTMSequence", 5)]


def compare(name, version, opset, attributes, leave_out=(), change=None, backend="cpu"):
    node = ops.find("openvino", name, version).node(hidden_size=SIZES["H"], **attributes)
    tensors = random_tensors(node, SIZES, leave_out) | (change or {})
    got = node.run(tensors, backend=backend)
    settings = {key: list(v) if isinstance(v, tuple) else v for key, v in node.settings.items()}
    expected = openvino(name, opset, settings, tensors, got)
    assert_close(tuple(got.values()), tuple(expected.values()))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize(("name", "version"), PLAIN)
def test_random_nodes_agree_with_openvino(name, version, seed):
    random, attributes = np.random.default_rng([seed, len(name)]), {}
    if "Sequence" in name:
        attributes["direction"] = ["bidirectional", "forward", "reverse"][seed % 3]
    if "GRU" in name:
        attributes["linear_before_reset"] = bool(seed % 2)
    if seed >= 2:
        count = {"R": 1, "G": 2, "L": 3}[name[0]]
        attributes["activations"] = random.choice(["relu", "tanh", "sigmoid"], count).tolist()
    if seed >= 5:
        attributes["clip"] = 0.5
    backend = "cpu" if seed < 2 else "reference"
    compare(name, version, f"opset{version}", attributes, backend=backend)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["AUGRUCell", "AUGRUSequence"])
def test_augru_agrees_with_openvino(name):
    full = {"sequence_lengths": np.full(3, 5, np.int32)} if "Sequence" in name else {}
    compare(name, 1, "ie_internal_opset", {}, change=full)


@pytest.mark.slow
def test_a_row_of_length_0_ends_with_zeros_as_in_openvino():
    lengths = {"sequence_lengths": np.array([2, 0, 5], np.int32)}
    compare("LSTMSequence", 5, "opset5", {"direction": "bidirectional"}, change=lengths)


@pytest.mark.parametrize("weights_format", ["fico", "icof", "ifco", "ifoc", "iofc"])
@pytest.mark.parametrize("input_forget", [False, True])
def test_the_first_lstm_cell_has_peepholes_coupling_and_gate_orders(weights_format, input_forget):
    """OpenVINO's CPU plugin ignores the first two, so the equations are those of its reference."""
    operator = ops.find("openvino", "LSTMCell", 3)
    node = operator.node(weights_format=weights_format, input_forget=input_forget)
    t = random_tensors(node, SIZES)
    gate = named(weights_format, t["X"] @ t["W"].T + t["H"] @ t["R"].T + t["B"])
    peephole = named("fio", t["P"])
    f = sigmoid(gate["f"] + peephole["f"] * t["C"])
    i = 1 - f if input_forget else sigmoid(gate["i"] + peephole["i"] * t["C"])
    c = f * t["C"] + i * np.tanh(gate["c"])
    h = sigmoid(gate["o"] + peephole["o"] * c) * np.tanh(c)
    got = node.run(t, backend="cpu" if weights_format == "fico" else "reference")
    assert_close((got["Ho"], got["Co"]), (h, c))


def test_augru_with_lengths_and_the_reset_after_the_product():
    node = ops.find("openvino", "AUGRUSequence").node(linear_before_reset=True)
    t = random_tensors(node, SIZES)
    bias = named("zrnm", t["B"][0])

    def step(both, h):
        x, attention = both[:, :-1], both[:, -1:]
        a, b = named("zrn", x @ t["W"][0].T), named("zrn", h @ t["R"][0].T)
        z, r = (sigmoid(a[gate] + b[gate] + bias[gate]) for gate in "zr")
        z = (1 - attention) * z
        return (z * h + (1 - z) * np.tanh(a["n"] + bias["n"] + r * (b["n"] + bias["m"])),)

    both = np.concatenate([t["X"], t["A"]], 2).swapaxes(0, 1)
    y, (h,) = sweep(step, both, [t["H"][:, 0]], t["sequence_lengths"])
    got = node.run(t)
    assert_close((got["Y"][:, 0], got["Ho"][:, 0]), (y.swapaxes(0, 1), h))


def test_a_cell_called_step_by_step_is_the_sequence():
    sequence = ops.find("openvino", "LSTMSequence").node()
    t = random_tensors(sequence, SIZES, ["sequence_lengths"])
    cell = ops.find("openvino", "LSTMCell").node().prepare({name: t[name][0] for name in "WRB"})
    state, expected = {"H": t["H"][:, 0], "C": t["C"][:, 0]}, sequence.run(t)
    for step in range(SIZES["T"]):
        state = dict(zip("HC", cell.run({"X": t["X"][:, step]} | state).values(), strict=True))
        assert_close(state["H"], expected["Y"][:, 0, step])
    assert_close(state["C"], expected["Co"][:, 0])
