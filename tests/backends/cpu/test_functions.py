"""The generated elementary functions against NumPy's in higher precision."""

import numpy as np
import pytest

import recurra
from platforms import needs_long_double
from recurra import math
from recurra.backends.cpu import hardware
from recurra.backends.cpu.program import CpuProgram
from recurra.stack import schedule

NAMES = ("sigmoid", "tanh", "exp", "expm1", "log", "log1p")
WIDTH = 64


@recurra.cell()
def all_functions(p, x, h):
    return math.concat(*(getattr(math, name)(x) for name in NAMES)), h


def evaluate(x, isa):
    spec = recurra.Spec(all_functions, WIDTH, 1, dtype=x.dtype)
    program = CpuProgram(schedule.inference(spec), hardware.Hardware(isa, isa.target()))
    rows = np.resize(x, (1, -(-len(x) // WIDTH), WIDTH))
    y = np.empty((*rows.shape[:2], len(NAMES) * WIDTH), x.dtype)
    program.run(schedule.Extent(*rows.shape[:2]), {"x": rows, "y": y}, {})
    parts = np.split(y, len(NAMES), axis=-1)
    return {name: part.ravel()[: len(x)] for name, part in zip(NAMES, parts, strict=True)}


def exact(name, x):
    x = x.astype(np.longdouble)
    with np.errstate(all="ignore"):
        return 1 / (1 + np.exp(-x)) if name == "sigmoid" else getattr(np, name)(x)


@pytest.fixture(params=hardware.runnable(), ids=lambda isa: isa.name)
def isa(request):
    return request.param


def test_float32_accuracy(isa):
    bits = np.arange(0x0D000000, 0x7F800000, 4099, dtype=np.uint32).view(np.float32)
    x = np.concatenate([bits, -bits, np.linspace(-20, 20, 400_001, dtype=np.float32)])
    got = evaluate(x, isa)
    for name, low in (("sigmoid", 0), ("tanh", -1)):
        assert np.abs(got[name] - exact(name, x)).max() < 4e-7
        assert (got[name].min(), got[name].max()) == (low, 1)
    for name in NAMES[1:]:
        want = exact(name, x)
        ordinary = (np.abs(want) > 1e-37) & (np.abs(want) < 3e38)
        assert np.abs(got[name][ordinary] / want[ordinary] - 1).max() < 5e-7, name


@needs_long_double
def test_float64_accuracy(isa):
    sizes = np.geomspace(1e-300, 1e300, 20_001)
    x = np.concatenate([sizes, -sizes, np.linspace(-40, 40, 40_001), np.linspace(-705, 709, 999)])
    for name, got in evaluate(x, isa).items():
        want = exact(name, x)
        ordinary = (np.abs(want) > 1e-306) & (np.abs(want) < 1e308)
        assert np.abs(got[ordinary] / want[ordinary] - 1).max() < 1e-15, name


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_limits_and_nan(isa, dtype):
    inf, nan = np.inf, np.nan
    got = evaluate(np.array([nan, inf, -inf, 0, -1e30], dtype), isa)
    expected = {
        "sigmoid": [nan, 1, 0, 0.5, 0],
        "tanh": [nan, 1, -1, 0, -1],
        "exp": [nan, inf, 0, 1, 0],
        "expm1": [nan, inf, -1, 0, -1],
        "log": [nan, inf, nan, -inf, nan],
        "log1p": [nan, inf, nan, 0, nan],
    }
    for name, values in expected.items():
        np.testing.assert_array_equal(got[name], values, err_msg=name)
