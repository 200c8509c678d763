"""No command loses a file, or drops part of a model, in silence."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.numpy
import torch
from onnx import helper, numpy_helper
from typer.testing import CliRunner

import recurra
from nets import random_input, random_net
from platforms import HAS_LINKS, needs_linux, needs_posix
from processes import run_python
from recurra import cells
from recurra.cli import app
from recurra.onnx import writing

GRU = random_net(cells.GRU(), "reference", 3, 4)
RUN = "run net.safetensors x.npy --backend reference"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    GRU.save("net.safetensors")
    np.save("x.npy", random_input(GRU, 60, 2))


def command(line, code=0):
    done = CliRunner().invoke(app, shlex.split(line), catch_exceptions=False)
    assert done.exit_code == code, done.output
    return done


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{RUN} -o x.npy", "same file as the input x.npy"),
        (f"{RUN} -o soft.npy", "same file as the input x.npy"),
        (f"{RUN} -o hard.npy", "same file as the input x.npy"),
        (f"{RUN} --lengths lengths -o lengths", "same file as the input lengths"),
        (f"{RUN} --state state -o state", "same file as the input state"),
        (f"{RUN} -o new --state-out ./new", "one result would be lost"),
        (f"{RUN} -o dangling --state-out new", "one result would be lost"),
        (f"{RUN} -o old.npy --state-out absent/state.npz", repr(str(Path("absent/state.npz")))),
        (f"{RUN} -o old.npy --state-out locked.npz", "read-only"),
        ("run external.onnx x.npy --state-out data.npz", "same file as the input"),
        ("convert external.onnx data.npz", "same file as the input"),
        ("convert net.safetensors locked.npz", "read-only"),
        ("export net.h -o .", "same file as the input net.h"),
        ("export net.safetensors -o . --name locked", "read-only"),
        (f"{RUN} -o y.csv", "writes only NumPy's .npy format, not .csv"),
        (f"{RUN} --state-out state.npy", "writes only NumPy's .npz format"),
        ("run net.safetensors x.csv", "only as NumPy .npy files"),
        ("precision net.safetensors x.csv", "only as NumPy .npy files"),
        (f"{RUN} --lengths x.csv", "only as NumPy .npy files"),
        (f"{RUN} --state x.csv", "not a NumPy .npz file"),
        (f"{RUN} --weight-dtype int8 --set weight_dtype=float16", "disagree"),
    ],
)
def test_a_refusal_changes_no_file(line, message):
    if HAS_LINKS:
        os.symlink("x.npy", "soft.npy")
        os.symlink("new", "dangling")
    elif "soft.npy" in line or "dangling" in line:
        pytest.skip("needs symbolic links")
    os.link("x.npy", "hard.npy")
    GRU.save("net.h")
    for name in "x.csv", "lengths", "state", "old.npy", "locked.npz", "locked.h":
        Path(name).write_text("1,2,3\n")
        os.chmod(name, 0o444 if "locked" in name else 0o644)
    external = {"save_as_external_data": True, "size_threshold": 0, "location": "data.npz"}
    onnx.save(writing.model(GRU.spec, GRU.weights), "external.onnx", **external)
    before = contents()
    assert message in command(line, 1).stderr
    assert contents() == before


def test_functions_keep_a_read_only_file():
    Path("net.h").touch(0o444)
    before = contents()
    for write in GRU.save, lambda path: writing.save(GRU, path):
        with pytest.raises(PermissionError, match=r"read-only: 'net\.h'"):
            write("net.h")
    assert contents() == before


@needs_posix
def test_a_short_write_fails_and_keeps_the_old_files():
    lines = [f"{RUN} -o y.npy --state-out state.npz"]
    lines += (f"convert net.safetensors out.{kind}" for kind in ("npz", "safetensors", "onnx"))
    for line in lines:
        command(line)
    before = contents()
    code = """
        import resource, sys
        from typer.testing import CliRunner
        from recurra.cli import app
        resource.setrlimit(resource.RLIMIT_FSIZE, (400, 400))
        for line in sys.argv[1:]:
            done = CliRunner().invoke(app, line.split())
            assert done.exit_code == 1 and "File too large" in done.stderr, done.output
    """
    run_python(code, *lines)
    assert contents() == before


@pytest.mark.parametrize(
    "name", ["é中", pytest.param("\udcff", marks=needs_linux)], ids=["not Latin", "not text"]
)
def test_a_path_that_the_output_cannot_encode(name):
    line = [
        sys.executable,
        "-m",
        "recurra.cli",
        "convert",
        "net.safetensors",
        f"{name}.safetensors",
    ]
    environment = os.environ | {"PYTHONIOENCODING": "latin-1:strict"}
    done = subprocess.run(line, env=environment, capture_output=True, timeout=600)
    assert done.returncode == 0 and b"wrote" in done.stdout, done.stderr
    assert recurra.load(f"{name}.safetensors", backend="reference").spec == GRU.spec


@pytest.mark.parametrize(
    "line",
    ["run {} x.npy", "convert {} out.npz", "precision {} x.npy --seconds 0", "export {} -o out"],
)
def test_commands_name_the_operators_left_out(line):
    model = writing.model(GRU.spec, GRU.weights)
    graph = model.graph
    graph.node[0].input[0] = "positive"
    graph.node.insert(0, helper.make_node("Relu", ["x"], ["positive"]))
    graph.node.append(helper.make_node("MatMul", ["y", "head"], ["z"]))
    graph.node.append(helper.make_node("Neg", ["x"], ["other"]))
    graph.initializer.append(numpy_helper.from_array(np.ones((4, 2), "f"), "head"))
    graph.output[0].name = "z"
    graph.output.append(helper.make_tensor_value_info("other", 1, None))
    onnx.save(model, "model.onnx")
    said = command(line.format("model.onnx")).stderr
    for part in "before them: Relu", "after them: MatMul", "beside them: Neg":
        assert f"left out: the operators {part}\n" in said
    assert "left out" not in command(line.format("net.safetensors")).stderr


@pytest.mark.parametrize("name", ["a.npz", "a.safetensors", "a.pt", "mixed.pt"])
def test_commands_name_the_arrays_left_out(name):
    arrays = {f"rnn.{key}": array.copy() for key, array in GRU.weights.items()}
    arrays["head.weight"] = np.ones((2, 4), "f")
    np.savez("a", **arrays)
    safetensors.numpy.save_file(arrays, "a.safetensors")
    torch.save(tensors := {key: torch.from_numpy(array) for key, array in arrays.items()}, "a.pt")
    torch.save(tensors | {"head.weight": arrays["head.weight"]}, "mixed.pt")
    assert "left out: the arrays head.weight\n" in command(f"convert {name} out.onnx").stderr


def test_both_spellings_of_the_weight_dtype():
    command("convert net.safetensors new.safetensors --weight-dtype int8")
    command("convert net.safetensors old.safetensors --set weight_dtype=int8")
    assert Path("new.safetensors").read_bytes() == Path("old.safetensors").read_bytes()
    assert recurra.load("new.safetensors", backend="reference").spec.weight_dtype == "int8"
    assert command(f"{RUN} --weight-dtype int8").stdout != command(RUN).stdout
