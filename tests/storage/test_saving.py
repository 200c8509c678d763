"""`net.save`, and `recurra.load` on what it writes."""

import json
import math
import os
import pickle
import signal
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import own_cells
import recurra
from nets import SHIPPED, assert_same_bits, random_input, random_net, run_checked
from platforms import needs_posix
from processes import run_python
from random_cells import random_cell_problem
from recurra import cells, storage
from recurra.math import tanh
from recurra.stack import schedule

FIXTURES = Path(__file__).parent / "fixtures"
ODD_LSTM = cells.LSTM(
    gate_activation=cells.Activation("hard_sigmoid", 1 / 6),
    read_cell_clip=(-math.inf, 0.5),
    coupling="input_from_forget",
    forget_bias=1.0,
)


@dataclass(frozen=True)
class LSTM(cells.LSTM):
    """Has a shipped cell's name and base, but not its maths."""

    def step(self, p, x, h, c):
        h, c = super().step(p, x, h, c)
        return h + 1, c


def reloaded(net, folder, **options):
    net.save(folder / "net.safetensors")
    return recurra.load(folder / "net.safetensors", **{"backend": "reference"} | options)


def digests(spec):
    return [one.step.digest for one in schedule.inference(spec, training=True).passes]


@pytest.mark.parametrize(
    ("cell", "options"),
    [
        *((cell, {}) for cell in SHIPPED.values()),
        (cells.AUGRU(biases="gates"), {"direction": "reverse", "bias": "recurrent"}),
        (ODD_LSTM, {"direction": "bidirectional", "reverse_cell": cells.LSTM(), "merge": "sum"}),
        (cells.GRU(), {"direction": "bidirectional", "merge_at": "end", "layout": "packed"}),
        (cells.GRU(), {"input_mode": "skip", "fill": math.nan, "output_len": np.int64(2)}),
        (cells.LSTM(), {"dropout": 0.25, "zoneout": (0.1, np.float32(0.5)), "dtype": "float64"}),
        (cells.RNN(), {"dtype": "bfloat16", "compute_dtype": "float64", "fill": -math.inf}),
    ],
    ids=repr,
)
def test_every_option_and_every_bit_comes_back(cell, options, tmp_path):
    net = random_net(cell, "reference", num_layers=2, **options)
    again = reloaded(net, tmp_path)
    assert again.spec == net.spec
    assert_same_bits(tuple(again.weights.values()), tuple(net.weights.values()))


@pytest.mark.parametrize(("name", "share"), [("float16", 0.53), ("bfloat16", 0.53), ("int8", 0.36)])
def test_quantized_weights_are_stored_small_and_exactly(name, share, tmp_path):
    net = random_net(cells.GRU(), "reference", 64, 64, 2, weight_dtype=name)
    again = reloaded(net, tmp_path)
    assert again.spec == net.spec
    assert_same_bits(tuple(again.weights.values()), tuple(net.weights.values()))
    full = sum(array.nbytes for array in net.weights.values())
    assert (tmp_path / "net.safetensors").stat().st_size < share * full


def test_a_file_is_plain_safetensors_and_always_the_same(tmp_path):
    net = random_net(cells.GRU(), "reference", 3, 4)
    for name in "ab":
        net.save(str(tmp_path / name))
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
    with safetensors.safe_open(tmp_path / "a", "numpy") as file:
        assert_same_bits(file.get_tensor("weight_hh_l0"), net.weights["weight_hh_l0"])
        spec = {"cell": {"type": "GRU", "options": {}}, "input_size": 3, "hidden_size": 4}
        description = json.loads(file.metadata()["recurra"])
        assert len(description.pop("crc32")) == 8
        assert description == {"version": 1, "spec": spec}


@pytest.mark.parametrize("weight_dtype", [None, "bfloat16", "int8"])
def test_a_changed_weight_or_option_is_noticed(weight_dtype, tmp_path):
    net = random_net(cells.GRU(), "reference", 3, 4, fill=2.0, weight_dtype=weight_dtype)
    net.save(path := tmp_path / "net")
    sound = path.read_bytes()
    weights = range(8 + int.from_bytes(sound[:8], "little"), len(sound), 7)
    for place in [sound.index(b"2.0"), *weights]:
        path.write_bytes(sound[:place] + bytes([sound[place] ^ 1]) + sound[place + 1 :])
        with pytest.raises(ValueError, match="do not match its checksum"):
            recurra.load(path, backend="reference")


def test_options_can_be_overridden(tmp_path):
    net = random_net(cells.RNN(), "reference")
    options = {"cell": cells.RNN("relu"), "layout": "batch_major", "dtype": "float64"}
    assert reloaded(net, tmp_path, **options).spec == replace(net.spec, **options)
    with pytest.raises(ValueError, match="missing"):
        reloaded(net, tmp_path, num_layers=2)
    with pytest.raises(ValueError, match=r"nothing at prefix 'rnn\.'"):
        reloaded(net, tmp_path, prefix="rnn.")


@pytest.mark.parametrize("seed", range(40))
def test_any_cell_comes_back_as_the_same_graph(seed):
    spec = random_cell_problem(seed).spec
    again = pickle.loads(pickle.dumps(storage.parse(text := storage.describe(spec))))
    assert digests(again) == digests(spec)
    assert again.parameters == spec.parameters
    assert (again.cell.states, again.cell.inputs) == (spec.cell.states, spec.cell.inputs)
    assert storage.describe(again) == text


@pytest.mark.parametrize(
    ("cell", "options"),
    [
        (
            LSTM(),
            {"direction": "bidirectional", "merge_at": "end", "reverse_cell": LSTM(gate_clip=1)},
        ),
        (own_cells.augru, {"input_mode": "skip", "bias": "input", "recurrent_dropout": 0.5}),
        (own_cells.running_sum, {}),
    ],
    ids=["subclass", "skip", "no weights"],
)
def test_a_stored_cell_keeps_the_options_of_its_stack(cell, options, tmp_path):
    net = random_net(cell, "reference", num_layers=3, **options)
    assert digests(reloaded(net, tmp_path).spec) == digests(net.spec)


def test_a_users_cell_loads_and_runs_without_its_code(tmp_path):
    @recurra.cell(states=(recurra.State("m", initial=-math.inf),))
    def peak(p, x, m):
        return recurra.math.maximum(m, tanh(p.linear("ih", x)))

    net = random_net(peak, "cpu", 3, 4)
    net.save(tmp_path / "net")
    np.save(tmp_path / "x.npy", x := random_input(net, 5, 2))
    code = """
        import sys, numpy, recurra
        net = recurra.load(sys.argv[1] + "/net")
        numpy.save(sys.argv[1] + "/y.npy", net(numpy.load(sys.argv[1] + "/x.npy"))[0])
        assert not {"torch", "onnx", "openvino"} & set(sys.modules)
    """
    run_python(code, str(tmp_path))
    assert_same_bits(np.load(tmp_path / "y.npy"), net(x)[0])
    with pytest.raises(recurra.TraceError, match=r"stored as a graph for .*\(3, 4, .* not \(3, 5"):
        recurra.Spec(recurra.load(tmp_path / "net").spec.cell, 3, 5)


def fixture_weights(spec):
    """What the fixtures were made from."""
    return {
        name: np.sin(np.arange(math.prod(shape)) + len(name) + k).reshape(shape) / 2
        for k, (name, shape, _) in enumerate(sorted(spec.parameters.values()))
    }


def plain_readout(cell, w, x, h, level):
    h = np.tanh(w["weight_ih"] @ x + w["bias_ih"] + (w["weight_hh"] @ h + w["bias_hh"]) * level)
    return w["weight_out"] @ h + w["bias_out"], (h, 0.5 * level + h.mean())


@pytest.mark.parametrize(
    ("name", "spec", "error"),
    [
        ("lstm", recurra.Spec(cells.LSTM(peepholes=True), 2, 3, direction="bidirectional"), 1e-7),
        ("int8", recurra.Spec(cells.GRU(reset="before"), 2, 3, 2, weight_dtype="int8"), 4e-3),
        ("graph", recurra.Spec(own_cells.readout, 3, 3, 2, weight_dtype="bfloat16"), 1e-3),
    ],
)
def test_version_1_files_always_load(name, spec, error):
    """Users have files like these. Never write them again to make this pass."""
    net = recurra.load(FIXTURES / f"version1-{name}.safetensors", backend="reference")
    assert replace(net.spec, cell=spec.cell) == spec
    assert name == "graph" or net.spec.cell == spec.cell
    for key, expected in fixture_weights(spec).items():
        np.testing.assert_allclose(net.weights[key], expected, rtol=0, atol=error)
    run_checked(net, random_input(net, 4, 2), step=plain_readout if name == "graph" else None)


@pytest.mark.parametrize("moment", ["halfway", "at the end"])
@needs_posix
def test_a_killed_save_leaves_the_old_file_whole(moment, tmp_path):
    random_net(cells.GRU(), "reference").save(path := tmp_path / "net")
    old = path.read_bytes()
    code = """if True:
        import os, resource, signal, sys, recurra
        spec = recurra.Spec(recurra.cells.LSTM(), 64, 64)
        net = recurra.Net(spec, recurra.train.initial_weights(spec), backend="reference")
        if sys.argv[2] == "halfway":  # the system ends the process in the middle of its write
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, 60_000))
        os.fsync = lambda _: signal.raise_signal(signal.SIGKILL)
        net.save(sys.argv[1])
    """
    done = subprocess.run([sys.executable, "-c", code, path, moment], timeout=600)
    assert -done.returncode == (signal.SIGXFSZ if moment == "halfway" else signal.SIGKILL)
    assert path.read_bytes() == old
    (partial,) = tmp_path.glob(".net.*.partial")
    assert partial.stat().st_size >= 60_000


def test_a_failed_save_leaves_nothing_behind(tmp_path, monkeypatch):
    net = random_net(cells.GRU(), "reference")
    with pytest.raises(FileNotFoundError, match=r"absent.+net'"):
        net.save(tmp_path / "absent" / "net")
    with pytest.raises(IsADirectoryError):
        net.save(tmp_path)
    with pytest.raises(ValueError, match=r"recurra\.onnx\.save"):
        net.save(tmp_path / "net.onnx")
    monkeypatch.setattr(os, "fsync", lambda _: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        net.save(tmp_path / "net")
    assert not list(tmp_path.iterdir())


@needs_posix
def test_saving_keeps_links_and_permissions(tmp_path):
    (real := tmp_path / ("é" * 127)).touch(0o600)
    (link := tmp_path / "latest").symlink_to(real)
    (net := random_net(cells.GRU(), "reference")).save(link)
    assert link.is_symlink()
    assert real.stat().st_mode & 0o777 == 0o600
    assert recurra.load(real, backend="reference").spec == net.spec
