"""Each feature once, against PyTorch's own layer. `make versions` runs this on other releases."""

import copy
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
import torch
from numpy.testing import assert_allclose

import recurra
import recurra.onnx
import recurra.torch
from onnx_graphs import Case, assert_agree
from processes import run_python
from recurra.backends.cpu import hardware
from recurra.export import c_library

pytestmark = pytest.mark.filterwarnings("error:::recurra")

torch.manual_seed(0)
STOCK, X = torch.nn.LSTM(5, 19, 2), torch.randn(7, 3, 5)
COMMAND = Path(sys.executable).with_name("recurra")


def trained(layer, wrap=lambda layer: layer):
    """The output, and the weights' gradients for the sum of its squares."""
    layer.zero_grad()
    y = wrap(layer)(X)[0]
    y.square().sum().backward()
    return {"y": y.detach().numpy()} | {n: w.grad.numpy() for n, w in layer.named_parameters()}


EXPECTED = trained(STOCK)
Y = EXPECTED["y"]


def assert_trained(found):
    for name, expected in EXPECTED.items():
        assert_allclose(found[name], expected, atol=1e-5, err_msg=name)


def net(**options):
    return recurra.from_torch(STOCK, backend="cpu", **options)


@pytest.mark.parametrize("level", [isa.name for isa in hardware.runnable()])
def test_each_level_of_this_machine(level, tmp_path):
    net().save(tmp_path / "net.safetensors")
    np.save(tmp_path / "x.npy", X.numpy())
    line = ["env", f"RECURRA_ISA={level}", COMMAND, "run", "net.safetensors", "x.npy", "-oy.npy"]
    subprocess.run(line, cwd=tmp_path, check=True)
    assert_allclose(np.load(tmp_path / "y.npy"), Y, atol=1e-6)


@pytest.mark.parametrize("weight_dtype", ["float16", "bfloat16", "int8"])
def test_quantized_weights_saved_and_loaded(weight_dtype, tmp_path):
    net(weight_dtype=weight_dtype).save(tmp_path / "net.safetensors")
    loaded = recurra.load(tmp_path / "net.safetensors", backend="cpu")
    assert 0 < np.abs(loaded(X.numpy())[0] - Y).max() < 5e-3


def test_bfloat16_data():
    y, _ = net(dtype="bfloat16")(X.numpy().astype(ml_dtypes.bfloat16))
    assert y.dtype == ml_dtypes.bfloat16
    assert_allclose(y.astype(np.float32), Y, atol=5e-3)


def test_a_stream():
    stream = net().stream(batch=3)
    assert_allclose([stream.step(frame) for frame in X.numpy()], Y, atol=1e-6)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_training(backend):
    y, _, tape = recurra.train.forward(net().spec, net().weights, X.numpy(), backend=backend)
    tape.backward_data(2 * y)
    assert_trained({"y": y, **tape.backward_weights()})


def test_an_export_runs(tmp_path):
    code, _, example = c_library(net(), tmp_path)
    subprocess.run(["gcc", example, code, "-o", tmp_path / "example"], check=True)
    assert subprocess.check_output(tmp_path / "example")


@pytest.mark.parametrize("target", ["aarch64", "armv7", "riscv64"])
def test_exports_for_other_processors(target, tmp_path):
    code, *_ = c_library(net(weight_dtype="int8"), tmp_path, target=target)
    assert code.read_bytes().startswith(b"\x7fELF")


def test_onnx(tmp_path):
    recurra.onnx.save(net(), path := tmp_path / "net.onnx")
    onnx.checker.check_model(path)
    session = recurra.onnx.InferenceSession(path)
    assert [str(node).split(": ")[-1] for node in session.explain()] == ["taken"] * 2
    assert_allclose(session.run(None, {"x": X.numpy()})[0], Y, atol=1e-6)
    assert_allclose(recurra.load(path)(X.numpy())[0], Y, atol=1e-6)


def test_the_onnx_back_end():
    case = Case("GRU")
    model, feed = case.model(), case.feed()
    assert_agree(recurra.onnx.backend.run_model(model, feed), case.expected(feed))


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("--help", "precision"),
        ("export --help", "--target"),
        ("info", "ready"),
        ("convert net.pt out.safetensors --set weight_dtype=int8", "out.safetensors"),
        ("precision net.onnx x.npy --threads 1", "int8"),
        ("inspect net.onnx --shape x=7,3,5 --seconds 0", "taken"),
        ("export net.onnx -o build", "net.h"),
        ("bench --input-size 5 --hidden-size 19 --seconds 0 --peers onnxruntime", "recurra"),
        ("run missing.npz x.npy -o y.npy", "missing.npz"),
    ],
)
def test_the_command(line, said, tmp_path):
    torch.save(STOCK.state_dict(), tmp_path / "net.pt")
    recurra.onnx.save(net(), tmp_path / "net.onnx")
    np.save(tmp_path / "x.npy", X.numpy())
    done = subprocess.run([COMMAND, *line.split()], cwd=tmp_path, capture_output=True, text=True)
    assert bool(done.returncode) == ("missing" in line), done.stderr
    assert said in done.stdout + done.stderr
    assert "Traceback" not in done.stderr and "Warning" not in done.stderr, done.stderr


def test_accelerate_and_compile():
    layer = recurra.torch.accelerate(copy.deepcopy(STOCK), backend="cpu")
    assert_trained(trained(layer))
    assert_trained(trained(layer, torch.compile(fullgraph=True)))


NUMBA = """
import numba
assert numba.njit(lambda a: a.sum())(np.arange(4.0)) == 6
"""
# A new size each time, so that LLVM compiles. Its loader, which only other systems use, runs too.
RECURRA = """
import recurra
from recurra.jit import elf
for elf.can_load in elf.can_load, lambda target: False:
    size = next(sizes)
    weights = {"weight_ih": np.eye(size), "weight_hh": np.eye(size) / 2}
    net = recurra.from_state_dict(weights, cell=recurra.cells.RNN("relu"), backend="cpu")
    assert net(np.ones((3, size)))[0][:, 0].tolist() == [1, 1.5, 1.75]
    del net
    gc.collect()
"""


@pytest.mark.parametrize("turns", [NUMBA + RECURRA, RECURRA + NUMBA], ids=["numba", "recurra"])
def test_taking_turns_with_numba(turns):
    start = "import gc, numpy as np; sizes = iter(range(1, 5))"
    run_python(start + turns * 2, RECURRA_CACHE_MIB="0")
