"""Saved cells with axes: version 2 of the format, and what its verifier refuses."""

import copy
import json
import random
from dataclasses import replace

import numpy as np
import pytest
from safetensors import safe_open

import own_cells
import recurra
import recurra.train
from axes_cells import CELLS, Decoder, Filter, problem_for, run_plainly, several, shape_of
from recurra import Fixed, Spec, storage
from recurra.stack.spec import traced_cells


def version_of(path):
    with safe_open(path, "numpy") as file:
        return json.loads(file.metadata()["recurra"])["version"]


@pytest.mark.parametrize("cell", CELLS, ids=repr)
def test_a_saved_net_computes_the_same(cell, tmp_path):
    spec = Spec(cell, 2, 4, 2, direction="bidirectional", dtype="float64")
    problem = problem_for(spec, lengths=[5, 2, 0], resets=True)
    problem.net(backend="reference").save(path := tmp_path / "net")
    net = recurra.load(path, backend="reference")
    y, state = net(**problem.call())
    for found, expected in zip((*several(y), *state), run_plainly(problem), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-12, strict=True)
    assert version_of(path) == 2 and storage.describe(net.spec) == storage.describe(spec)


def test_a_cell_of_vectors_is_still_version_1(tmp_path):
    spec = Spec(own_cells.augru, 2, 4)
    recurra.Net(spec, recurra.train.initial_weights(spec), backend="reference").save(tmp_path / "a")
    assert version_of(tmp_path / "a") == 1


def stored(nodes, results=None, states=(("h", 0, (2, 3)),)):
    """A cell's first node is its first state."""
    nodes = [["state", [2, 3], [], "h"], *nodes]
    step = {"setting": [1, 1, "both", "linear"], "parameters": [], "nodes": nodes}
    step["results"] = results or [len(nodes) - 1, 0]
    graph = {"name": "c", "states": states, "inputs": {}, "steps": [step]}
    spec = {"cell": {"graph": graph}, "input_size": 1, "hidden_size": 1}
    return storage.parse(json.dumps({"version": 2, "spec": spec}))


ZERO = ["constant", 1, [], 0]
SAME = [[0, 0], [[1, 0], [0, 1]]]


def spread(*shape):
    return ["view", list(shape), [0], [[0, 0], [[0, 0]] * len(shape)]]


@pytest.mark.parametrize(
    ("good", "bad"),
    [
        (["view", 3, [0], [[1, 0], [[0, 1]]]], ["view", 3, [0], [[1, 1], [[0, 1]]]]),
        (["view", 3, [0], [[0, 2], [[0, -1]]]], ["view", 3, [0], [[0, 1], [[0, -1]]]]),
        (["view", 2, [0], [[0, 0], [[1, 1]]]], ["view", 2, [0], [[0, 0], [[1, 1, 0]]]]),
        (["view", 2, [0], [[0, 0], [[1, 0]]]], ["view", 2, [0], [[0, 0], [[0.5, 0]]]]),
        (["place", [3, 3], [0], [SAME]], ["place", [3, 2], [0], [SAME]]),
        (["place", [3, 3], [0, 0], [SAME] * 2], ["place", [3, 3], [0, 0], [SAME]]),
        (["axis_sum", 2, [0], [1]], ["axis_sum", 2, [0], [0]]),
        (["axis_max", 1, [0], [0, 1]], ["axis_max", 1, [0], [1, 0]]),
        (["axis_max", 2, [0], [1]], ["axis_max", 2, [0], [-1]]),
        (["take", 1, [0, 1], [[[1, 0], []], 1]], ["take", 1, [0, 1], [[[0, 1], []], 1]]),
        (["take", 1, [0, 1], [[[0, 0], []], 0]], ["take", 1, [0, 1], [[[0, 0], []], -1]]),
        (["take", 1, [0, 1], [[[0, 0], []], 0]], ["take", 3, [0, 1], [[[0, 0], [[0, 1]]], 0]]),
        (["take", 1, [0, 1], [[[0, 0], []], 0]], ["scatter", 1, [0, 1], [[[0, 0], []], 0]]),
        (["position", 5, [], None], ["position", [2, 3], [], None]),
        (["detach", [2, 3], [0], None], ["detach", [3, 2], [0], None]),
        (["copy", [2, 3], [0], None], ["surrogate", [2, 3], [0], None]),
        (["neg", [2, 3], [0], None], ["neg", 6, [0], None]),
        (["sum", 1, [1], None], ["sum", 1, [0], None]),
        (["state", [2, 3], [], "h"], ["fixed", [2, 3], [], "h"]),
        (["constant", [2] * 8, [], 1], ["constant", [2] * 25, [], 1]),
    ],
    ids=lambda node: node[0],
)
def test_a_node_that_breaks_a_rule_is_refused(good, bad):
    spec = stored([ZERO, good])
    assert recurra.Net(spec, {}, backend="reference")([[0]])[0].shape == (1, np.prod(good[1]))
    with pytest.raises(ValueError, match=r"no valid operation|malformed|an integer for each axis"):
        stored([ZERO, bad])


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([spread(1 << 20, 1 << 20)], "the limit is 67108864 elements"),
        ([spread(1 << 13, (1 << 13) - k) for k in range(20)], "over 1073741824 elements in all"),
        ([["position", 1 << 25, [], None]], "the limit is 16777216"),
        ([["place", [2, 3], [0] * 257, [SAME] * 257]], "257 pieces"),
        (
            [
                ["place", [2 << k, 3], [k - 1] * 2, [SAME, [[1 << k, 0], SAME[1]]]]
                for k in range(1, 21)
            ],
            "512 pieces",
        ),
    ],
)
def test_a_graph_past_a_limit_is_refused(nodes, message):
    with pytest.raises(ValueError, match=message):
        stored(nodes)


def test_a_state_past_the_limit_is_refused():
    with pytest.raises(ValueError, match="the limit is 67108864 elements"):
        stored([], [0, 0, 0], [["h", 0, [2, 3]], ["s", 0, [1 << 20] * 2]])


def damaged(data, draw):
    """A copy in which one entry, chosen by a random walk, has another value."""
    data = parent = copy.deepcopy(data)
    nodes = data["steps"][0]["nodes"]
    parent = draw.choice([data, nodes, nodes, nodes])
    while True:
        key = draw.choice([*parent] if isinstance(parent, dict) else range(len(parent)))
        if not isinstance(old := parent[key], list | dict) or not old or draw.random() < 0.1:
            break
        parent = old
    near = [old + 1, old - 1, -old] * 4 if type(old) is int else []
    parent[key] = draw.choice([*near, None, [], [old], 1 << 40, 0.5, "view", True, [2, 2]])
    return data


@pytest.mark.parametrize("backend", ["reference", pytest.param("cpu", marks=pytest.mark.slow)])
@pytest.mark.parametrize("cell", [Decoder(), Filter()], ids=repr)
def test_a_damaged_graph_is_refused_or_runs(cell, backend):
    document, draw, ran = json.loads(storage.describe(Spec(cell, 2, 4))), random.Random(0), 0
    graph = document["spec"]["cell"]["graph"]
    for _ in range(150):
        document["spec"]["cell"]["graph"] = damaged(graph, draw)
        try:
            spec = replace(storage.parse(json.dumps(document)), dtype="float64")
        except ValueError:
            continue
        inputs = {
            name: np.ones((*(1,) * (not isinstance(form, Fixed)), *shape_of(form)))
            for name, form in traced_cells(spec)[0].inputs.items()
        }
        net = recurra.Net(spec, recurra.train.initial_weights(spec, 0), backend=backend)
        try:
            y, _ = net(np.ones((1, 2)), inputs=inputs)
        except IndexError as error:
            assert "look-up" in str(error)
        else:
            ran += sum(each.size for each in several(y)) == spec.output_size
    assert ran > 5
