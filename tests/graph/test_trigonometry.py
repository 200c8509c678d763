"""Sine and cosine on every route, against the C library's in higher precision."""

import numpy as np
import pytest
import torch

import exported
import recurra
import recurra.torch
from recurra import math
from recurra.backends.cpu import hardware
from recurra.backends.cpu.program import CpuProgram
from recurra.stack import schedule

WIDTH = 16
BOUNDS = {"float32": 3e-7, "float64": 3e-15}


@recurra.cell
def waves(p, x, h):
    return math.concat(math.sin(x), math.cos(x)), h


def exact(x):
    with np.errstate(invalid="ignore"):
        return np.concatenate([f(x.astype(np.longdouble)) for f in (np.sin, np.cos)], -1)


def points(dtype, count):
    """Small and huge ones share vectors."""
    random, largest = np.random.default_rng(0), float(np.finfo(dtype).max)
    sizes = [
        np.geomspace(1e-30, largest / 2, count),
        np.geomspace(1e3, 1e9, count),
        random.uniform(0, 10, count),
        np.pi / 2 * np.arange(WIDTH * 8),
        [0, largest, np.inf, np.nan, 2**12, 2**12 + 1, 2**26, 2**26 + 1],
    ]
    both = np.concatenate([*sizes, *map(np.negative, sizes)]).astype(dtype)
    return random.permutation(both).reshape(-1, 1, WIDTH)


def on_level(isa, x):
    spec = recurra.Spec(waves, WIDTH, 1, dtype=x.dtype)
    program = CpuProgram(schedule.inference(spec), hardware.Hardware(isa, isa.target()))
    y = np.empty((len(x), 1, 2 * WIDTH), x.dtype)
    program.run(schedule.Extent(len(x), 1), {"x": x, "y": y}, {})
    return y


@pytest.mark.parametrize("dtype", BOUNDS)
@pytest.mark.parametrize(
    "isa", [i for i in hardware.runnable() if i.byte_dot != "vnni"], ids=lambda i: i.name
)
def test_accuracy_for_any_argument(isa, dtype):
    x = points(dtype, 16_000)
    y, expected = on_level(isa, x), exact(x)
    np.testing.assert_allclose(y, expected, rtol=0, atol=BOUNDS[dtype])  # NaN where that has NaN
    assert np.nanmax(np.abs(y)) == 1
    small = np.tile(np.abs(x) < 4096, 2)
    np.testing.assert_allclose(y[small], expected[small], rtol=4 * np.finfo(dtype).eps)
    in_order = np.argsort(np.abs(x), axis=None)  # a result does not depend on its neighbours
    again = on_level(isa, x.ravel()[in_order].reshape(x.shape))
    np.testing.assert_array_equal(again[..., :WIDTH].ravel(), y[..., :WIDTH].ravel()[in_order])


def test_saved_and_exported_nets(tmp_path):
    recurra.Net(recurra.Spec(waves, WIDTH, 1), {}, backend="reference").save(tmp_path / "saved")
    net, x = recurra.load(tmp_path / "saved", backend="reference"), points("float32", 40)
    recurra.export.c_library(net, tmp_path)
    for y, _ in net(x), exported.run(net, tmp_path, x):
        np.testing.assert_allclose(y, exact(x), rtol=0, atol=BOUNDS["float32"])


@pytest.mark.filterwarnings("ignore:.*plain PyTorch operations")
@pytest.mark.parametrize("backend", ["reference", "cpu", "torch_ops"])
def test_values_and_gradients_match_pytorch(backend):
    x = torch.linspace(-50, 50, 3 * WIDTH, dtype=torch.float64).view(3, 1, -1).requires_grad_()
    ours = recurra.torch.Recurrent(waves, WIDTH, 1, backend=backend)(x)[0]
    theirs = torch.cat([x.sin(), x.cos()], -1)
    results = [(y, *torch.autograd.grad(y, x, theirs + 2)) for y in (ours, theirs)]
    torch.testing.assert_close(*results, rtol=0, atol=1e-14)
