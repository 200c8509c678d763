"""Truncated, foreign, newer and self-contradicting files are refused, each with its cause."""

import io
import json
import os
import pickle
import tracemalloc
import zipfile

import numpy as np
import pytest
import safetensors.numpy

import own_cells
import recurra
from nets import random_net
from platforms import needs_posix
from processes import run_python
from recurra import cells, storage

GRU = random_net(cells.GRU(), "reference", 3, 4)
ARRAYS = {name: array.copy() for name, array in GRU.weights.items()}


@pytest.fixture
def refused(tmp_path):
    def check(content, message, error=ValueError):
        (path := tmp_path / "file").write_bytes(content)
        with pytest.raises(error, match=message) as caught:
            recurra.load(path)
        assert error is MemoryError or str(path) in str(caught.value)

    return check


def saved(arrays=ARRAYS, version=1, **changes):
    spec = json.loads(storage.describe(GRU.spec))["spec"] | changes
    text = json.dumps({"version": version, "spec": spec})
    return safetensors.numpy.save(arrays, {"recurra": text})


def zipped(**members):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def test_every_truncation_is_called_one(refused):
    content = saved()
    for size in range(1, len(content), 3):
        refused(content[:size], "truncated")
    refused(content + b"\n", "bytes added")
    np.savez(file := io.BytesIO(), **ARRAYS)
    refused(file.getvalue()[:-30], "truncated")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "it is empty"),
        (b"\x89PNG\r\n\x1a\n" + bytes(30), r"no safetensors, .* starts with b'\\x89PNG"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"<!doctype html><title>404</title>", "web page"),
        (b"\x89HDF\r\n\x1a\n" + bytes(30), "damaged HDF5"),
        (b"\x1c\0\0\0TFL3" + bytes(30), "TensorFlow Lite.*tf2onnx"),
        (b"\x08\x01\x12" + bytes(30), "SavedModel.*as .keras"),
        (b'{"architecture": "LSTM", "config": {}, "weights": [0.5]}', r"\(\.nam\).*\.ckpt"),
        (b'{"class_name": "Sequential", "config": {}}', "configuration, with no weights"),
        (b"model.ckpt".ljust(257, b"\0") + b"ustar", "tar archive"),
        (zipped(**{"model/archive_format": "pt2"}), r"\.pt2 archive"),
        (pickle.dumps(GRU.spec), "pickle"),
        (zipped(**{"config.json": "{}"}), "zip file with no arrays"),
        (safetensors.numpy.save({"embedding": np.zeros(2)}), "neither a spec nor .*'embedding'"),
        (b"\x08\0\0\0\0\0\0\0{oops}  ", "header is damaged"),
        (saved(version=3, cell="from the future"), "format version is 3.* up to 2: upgrade"),
        (saved(version="1"), "no valid format version"),
        (safetensors.numpy.save(ARRAYS, {"recurra": "[" * 100_000}), "not valid JSON"),
        (saved(warp=1), "Spec has no option 'warp' in this version"),
        (saved(cell={"type": "eval", "options": {}}), "has no cell 'eval'"),
        (saved(hidden_size="4"), "hidden_size must be an integer"),
        (saved(hidden_size=5), r"weight_ih_l0 is float32 of shape \(12, 3\); expected .*\(15, 3\)"),
        (saved(num_layers=2), r"contradict its spec: missing \['weight_ih_l1'"),
        (saved(bias="none"), r"unexpected \['bias_hh_l0', 'bias_ih_l0'\]"),
        (saved(weight_dtype="float16"), "is float32 .* expected float16"),
        (saved(ARRAYS | {"bias_hh_l0": np.zeros(12, bool)}), "has type BOOL"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_causes(content, message, refused):
    refused(content, message)


def test_what_is_no_file(tmp_path):
    with pytest.raises(FileNotFoundError):
        recurra.load(tmp_path / "absent")
    with pytest.raises(ValueError, match="it is a folder"):
        recurra.load(tmp_path)
    with pytest.raises(TypeError, match="not int"):
        recurra.load(0)


@needs_posix
def test_a_pipe_is_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ValueError, match="not a regular file"):
        recurra.load(tmp_path / "pipe")


def test_declared_sizes_are_checked_before_anything_is_allocated(refused):
    header = json.dumps({"w": {"dtype": "F32", "shape": [1 << 28], "data_offsets": [0, 1 << 30]}})
    member = io.BytesIO()
    layout = {"descr": "<f4", "fortran_order": False, "shape": (1 << 14, 1 << 14)}
    np.lib.format.write_array_header_1_0(member, layout)
    tracemalloc.start()
    try:
        refused(saved(hidden_size=1 << 20, input_size=1 << 20), "contradict")
        refused(saved(hidden_size=1 << 20, num_layers=1024), "contradict")
        refused(len(header).to_bytes(8, "little") + header.encode(), "truncated")
        refused((1 << 31).to_bytes(8, "little") + b"{}", "header alone takes 2,147,483,656")
        refused(zipped(**{"weight_ih_l0.npy": member.getvalue()}), "takes 1,073,741,824 bytes")
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


def with_nodes(*nodes, **changes):
    """The file of `h + x`, of width 4, in which h is node 0 and x node 1, with more nodes."""
    document = json.loads(storage.describe(recurra.Spec(own_cells.running_sum, 4, 4)))
    (step,) = document["spec"]["cell"]["graph"]["steps"]
    step["nodes"] += nodes
    step |= {"parameters": [], "results": [len(step["nodes"]) - 1] * 2} | changes
    return safetensors.numpy.save({}, {"recurra": json.dumps(document)})


@pytest.mark.parametrize(
    "node",
    [
        ["system", 4, [], "ls"],
        ["saved", 4, [], 0],
        ["noise", 4, [], [0, True, True]],
        ["add", 4, [0], None],
        ["tanh", 5, [0], None],
        ["input", 400, [], "x"],
        ["input", 4, [], "tape"],
        ["state", 4, [], "c"],
        ["vector", 4, [], "absent"],
        ["vector", 8, [], "v"],
        ["product", 4, [0], ["m", None]],
        ["product", 3, [0], ["m", "v"]],
        ["slice", 4, [0], 1],
        ["slice", 2, [0], -1],
        ["concat", 4, [0, 1], None],
        ["broadcast", 8, [0], None],
        ["sum", 4, [0], None],
        ["constant", 4, [], "1"],
    ],
    ids=str,
)
def test_a_graph_cannot_reach_outside_its_values(node, refused):
    parameters = [["m", [3, 4], None], ["v", [4], 0]]
    refused(with_nodes(node, parameters=parameters), "node 3 is no valid operation")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (with_nodes(["neg", 4, [3], None]), "node 3 is used before"),
        (with_nodes(["neg", 4, [-1], None]), "node -1 is used before"),
        (with_nodes(["constant", 0, [], 1]), "node 3 is malformed"),
        (with_nodes(["constant", 4, [], 10**400]), "too large"),
        (with_nodes(["constant", 1 << 40, [], 1]), "columns wide"),
        (with_nodes(["concat", 8, [0, 1], None]), "new value has width 8"),
        (with_nodes(parameters=[["a;b", [1], None]]), "parameter is malformed"),
        (with_nodes(parameters=[["a", [1], None]] * 2), "same name"),
        (with_nodes(setting=[4, 5, "both", "linear"]), "no valid operation"),
        (with_nodes(*(["tanh", 4, [k], None] for k in range(2, 5000))), "limit is 2048"),
        (with_nodes(["concat", 40_000, [0] * 10_000, None]), "operands"),
        (
            with_nodes(
                ["concat", 8000, [0] * 2000, None],
                ["concat", 16_000_000, [3] * 2000, None],
                ["sum", 1, [4], None],
            ),
            "over 2048 operations",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_malformed_and_oversized_graphs(content, message, refused):
    refused(content, message)


@pytest.mark.parametrize(
    ("cases", "formats"),
    [
        (1500, "recurra,safetensors,npz"),
        pytest.param(800, "onnx,pt", marks=pytest.mark.slow),
        pytest.param(1500, "torchscript,sb3,json,keras,h5", marks=pytest.mark.slow),
    ],
)
def test_fuzzed_files(cases, formats):
    flags = "--cases", str(cases), "--formats", formats
    counts = json.loads(run_python("import file_fuzzer; file_fuzzer.main()", *flags).stdout)
    assert counts["faults"] == 0
    assert min(counts["refused"], counts["ran"]) > cases / 40
