"""`recurra run`, `recurra convert` and `recurra precision`."""

import itertools
import json
import shlex
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
from typer.testing import CliRunner

import recurra
from nets import assert_close, assert_same_bits, random_input, random_net, random_state
from recurra import cells
from recurra.cli import app

GRU = random_net(cells.GRU(), "reference")
X = random_input(GRU, 6, 3)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    GRU.save("gru.safetensors")
    np.save("x.npy", X.astype(np.float64))


def command(line, code=0):
    done = CliRunner().invoke(app, shlex.split(line), catch_exceptions=False)
    assert done.exit_code == code, done.output
    return done


def test_run_prints_or_writes_the_output():
    command("run gru.safetensors x.npy -o y")
    assert_close(y := np.load("y"), GRU(X)[0])
    assert command("run gru.safetensors x.npy").stdout == f"{y}\n"
    command("run gru.safetensors x.npy -o y --set dtype=bfloat16 --backend reference")
    assert_close(np.load("y"), y, 2e-2)


def test_run_takes_every_argument_of_a_call():
    (net := random_net(cells.AUGRU(), "reference")).save("net")
    state, lengths, reset, attention = random_state(net, 3), [6, 0, 2], X[..., 0] > 1, X[..., :1]
    for name, array in {"lengths": lengths, "reset": reset, "a": attention}.items():
        np.save(name, array)
    np.savez("state", h=state[0])
    command(
        "run net x.npy -o y.npy --lengths lengths.npy --reset reset.npy --input attention=a.npy "
        "--state state.npz --state-out state.npz --backend reference"
    )
    expected = net(X, state, lengths=lengths, reset=reset, inputs={"attention": attention})
    assert_same_bits((np.load("y.npy"), (np.load("state.npz")["h"],)), expected)


def test_convert_goes_through_every_format_and_back():
    names = ["gru.safetensors", "a.onnx", "b.npz", "c.pt", "d.safetensors"]
    for source, target in itertools.pairwise(names):
        assert "1 x forward GRU() 11 -> 11" in command(f"convert {source} {target}").stdout
    assert Path(names[-1]).read_bytes() == Path(names[0]).read_bytes()
    (layer := torch.nn.GRU(11, 11)).load_state_dict(torch.load("c.pt"))
    assert_close(layer(torch.from_numpy(X))[0].detach().numpy(), GRU(X)[0])


def test_convert_takes_a_prefix_a_cell_options_and_a_system():
    np.savez("two", **{f"{p}.{name}": w for name, w in GRU.weights.items() for p in "ab"})
    assert "'a.'\n  'b.'" in command("convert two.npz out.safetensors", 1).stderr
    cell = "gru(reset=before, gate_clip=(-1, 2), gate_activation=Activation('hard_sigmoid', 0.25))"
    options = "--set weight_dtype=int8 --set fill=-inf --set output_len=2"
    command(f'convert two.npz out.safetensors --prefix b --cell "{cell}" {options}')
    slope = cells.Activation("hard_sigmoid", 0.25)
    expected = cells.GRU(reset="before", gate_clip=(-1, 2), gate_activation=slope)
    spec = recurra.Spec(expected, 11, 11, weight_dtype="int8", fill=-np.inf, output_len=2)
    assert recurra.load("out.safetensors", backend="reference").spec == spec
    command("convert gru.safetensors bare.safetensors --system onnx")
    shapes = {name: a.shape for name, a in safetensors.numpy.load_file("bare.safetensors").items()}
    assert shapes == {"W": (1, 33, 11), "R": (1, 33, 11), "B": (1, 66)}


def test_precision():
    lines = command("precision gru.safetensors x.npy --seconds 0").stdout.splitlines()
    assert [line.split()[0] for line in lines[1:]] == ["float32", "float16", "bfloat16", "int8"]
    results = json.loads(command("precision gru.safetensors x.npy --seconds 0 --json").stdout)
    errors = [result["largest_error"] for result in results["results"].values()]
    assert 0 == errors[0] < errors[1] < errors[2] < 0.01


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run absent x.npy", ": 'absent'"),
        ("run x.npy gru.safetensors", "it is a .npy file"),
        ("run gru.safetensors gru.safetensors", "cannot read gru.safetensors as a .npy file"),
        ("run gru.safetensors wide.npy", "x has shape (2, 12)"),
        ("run gru.safetensors huge.npy", "huge.npy holds 1e+300, which is beyond float32"),
        ("run gru.safetensors x.npy --state state.npz", "the arrays ['c']; expected ['h']"),
        ("run gru.safetensors x.npy --lengths x.npy", "expected integers"),
        ("run gru.safetensors x.npy -o absent/y.npy", repr(str(Path("absent/y.npy")))),
        ("run gru.safetensors x.npy --set layout", "--set takes NAME=VALUE"),
        ("run gru.safetensors x.npy --set [red]=1", "got '[red]'"),
        ("run gru.safetensors x.npy --set hidden_size=many", "must be an integer"),
        ("run gru.safetensors x.npy --cell exit(1)", "a cell must be one of"),
        ("run gru.safetensors x.npy --cell os.abort()", "neither a plain value nor a cell"),
        ("convert gru.safetensors out.npz --cell GRU(reset=before)", "PyTorch cannot keep"),
        ("convert gru.safetensors ./gru.safetensors", "same file"),
        ("precision gru.safetensors x.npy --set weight_dtype=int8", "already"),
    ],
)
def test_refusals(line, message):
    np.save("wide", np.zeros((2, 12)))
    np.save("huge", np.full((2, 11), 1e300))
    np.savez("state", c=X)
    before = set(Path().iterdir())
    assert message in command(line, 1).stderr
    assert set(Path().iterdir()) == before
