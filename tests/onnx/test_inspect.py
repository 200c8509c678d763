"""`recurra inspect`."""

import json

import numpy as np
import onnx
import pytest
from onnx import helper
from typer.testing import CliRunner

from onnx_graphs import Case, value
from recurra.cli import app

STATELESS = ["P", "initial_h", "initial_c"]


def saved(folder, case, model=None):
    model = model or case.model()
    model.graph.input[0].CopyFrom(value("X", shape=["steps", "batch", 5]))
    if "sequence_lens" in case.inputs:
        model.graph.input[1].CopyFrom(value("sequence_lens", np.int32, ["batch"]))
    onnx.save(model, path := folder / "model.onnx")
    return str(path)


def inspect(*arguments, status=0):
    result = CliRunner().invoke(app, ["inspect", "--seconds", "0", "--threads", "1", *arguments])
    assert result.exit_code == status, result.output
    return result.output


def test_the_report(tmp_path):
    case = Case("LSTM", {"direction": "bidirectional"}, STATELESS)
    path = saved(tmp_path, case, case.model([case.node("[red]:smile:")]))
    sizes = "--shape", "steps=200", "--shape", "batch=2", "--value", "sequence_lens=150"
    facts = json.loads(inspect(path, *sizes, "--json"))
    (node,), (ran,) = facts["nodes"], facts["ran"]
    assert node["taken"] and (node["input_size"], node["hidden_size"]) == (5, 6)
    assert node["attributes"] == {"direction": "bidirectional"}
    assert ran == {"name": "[red]:smile:", "x": [200, 2, 5], "calls": 1, "share": 1.0}
    assert facts["inputs"] == {"X": [200, 2, 5], "sequence_lens": [2]}
    assert facts["difference"] < 1e-5 < facts["magnitude"] and facts["share"] == 1
    assert list(facts["seconds"]) == ["stock", "recurra"] and min(facts["seconds"].values()) > 0
    narrow = json.loads(inspect(path, *sizes, "--json", "--weight-dtype", "bfloat16"))
    assert 1e-4 < narrow["difference"] < 0.02

    text = inspect(path, *sizes)
    assert text.count("'[red]:smile:'") == 2
    for part in "5 -> 6, direction=bidirectional", "taken", "100% of", "x as fast", "difference":
        assert part in text


def test_input_from_a_file_for_a_model_that_stock_cannot_run(tmp_path):
    np.save(tmp_path / "x.npy", np.ones((2, 7, 5)))
    path = saved(tmp_path, Case("GRU", {"layout": 1}, [*STATELESS, "sequence_lens"]))
    text = inspect(path, "--value", f"X={tmp_path / 'x.npy'}")
    assert "[2, 7, 5]" in text and "cannot run it" in text and "With Recurra" in text


def test_a_node_that_is_left_and_a_model_with_none(tmp_path):
    case = Case(absent=[*STATELESS, "sequence_lens"])
    text = inspect(
        saved(tmp_path, case, case.model(inputs=case.feed() | case.weights)), "--shape", "X=3x1x5"
    )
    assert "5 -> 6" in text and "left, as its W is not constant" in text
    model = case.model([helper.make_node("Neg", ["X"], ["Y"])], {}, outputs=["Y"])
    assert "no RNN, GRU or LSTM" in inspect(saved(tmp_path, case, model))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "give --value sequence_lens=STEPS"),
        ("--value sequence_lens=1", "give --shape X=N,N,5"),
        ("--shape Z=1", "--shape names 'Z'"),
        ("--value Z=1", "--value names 'Z'"),
        ("--shape X", "--shape takes NAME=VALUE"),
        ("--value sequence_lens=1 --shape X=0,1,5", "sizes above 0"),
        ("--value sequence_lens=1 --shape steps=9999999 --shape batch=9999999", "GiB"),
        ("--value sequence_lens=x --shape steps=1 --shape batch=1", "a number that int32 holds"),
        ("--value sequence_lens=2 --shape steps=1 --shape batch=1", "sequence_lens[0] is 2"),
        ("--weight-dtype int4", "weight_dtype must be one of"),
    ],
)
def test_bad_flags(tmp_path, arguments, message):
    assert message in inspect(saved(tmp_path, Case(absent=STATELESS)), *arguments.split(), status=1)


def test_a_damaged_model(tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(Case().model().SerializeToString()[:500])
    assert "truncated" in inspect(str(path), status=1)
