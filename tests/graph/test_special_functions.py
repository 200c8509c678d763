"""`floor`, `erf` and `atan` on each of this machine's CPU levels, against the C library's."""

import math

import numpy as np
import pytest

import recurra
import recurra.train
from gradients import BACKENDS
from recurra.backends.cpu import hardware
from recurra.backends.cpu.program import CpuProgram
from recurra.math import atan, concat, erf, floor
from recurra.stack import schedule

WIDTH = 16
BOUNDS = {"float32": 4e-7, "float64": 1e-15}  # relative


@recurra.cell
def special(p, x, h):
    return concat(floor(x), erf(x), atan(x)), h


def points(dtype):
    info, random = np.finfo(dtype), np.random.default_rng(0)
    whole = np.array([1, 2, 3, 6, 2**22, 2**23, 2**24, 2**51, 2**52, 2**53], dtype)
    sizes = [
        np.geomspace(2 * float(info.tiny), float(info.max) / 2, 4000),
        random.uniform(0, 7, 12_000),
        np.arange(0, 30, 0.5),
        *(whole, np.nextafter(whole, 0), np.nextafter(whole, np.inf)),
        [0, 2 * info.tiny, info.max, np.inf, np.nan, 0],
    ]
    both = np.concatenate([*sizes, *map(np.negative, sizes)]).astype(dtype)
    return both.reshape(-1, 1, WIDTH)


@pytest.mark.parametrize("dtype", BOUNDS)
@pytest.mark.parametrize(
    "isa", [i for i in hardware.runnable() if i.byte_dot != "vnni"], ids=lambda i: i.name
)
def test_accuracy_with_zeros_infinities_and_nan(isa, dtype):
    x, spec = points(dtype), recurra.Spec(special, WIDTH, 1, dtype=dtype)
    program = CpuProgram(schedule.inference(spec), hardware.Hardware(isa, isa.target()))
    y = np.empty((len(x), 1, 3 * WIDTH), dtype)
    program.run(schedule.Extent(len(x), 1), {"x": x, "y": y}, {})
    exact = np.floor(x), np.vectorize(math.erf, [float])(x), np.arctan(x.astype(np.longdouble))
    bounds = 0, BOUNDS[dtype], BOUNDS[dtype]
    for found, expected, bound in zip(np.split(y, 3, -1), exact, bounds, strict=True):
        np.testing.assert_allclose(found, expected, rtol=bound)  # NaN just where that has NaN
        assert (np.signbit(found) == np.signbit(x))[~np.isnan(x)].all()
    assert np.nanmax(np.abs(y[..., WIDTH : 2 * WIDTH])) == 1


@pytest.mark.parametrize("backend", BACKENDS)
def test_slopes(backend):
    x = np.array([[0, -0.0, 0.3, -1, 2.5, 1e200, np.inf, -np.inf]])
    spec = recurra.Spec(special, x.size, 1, dtype="float64")
    with np.errstate(over="ignore"):
        slopes = 0 * np.sign(x), 2 / math.sqrt(math.pi) * np.exp(-x * x), 1 / (1 + x * x)
    tape = recurra.train.forward(spec, {}, x, backend=backend)[2]
    for dy, expected in zip(np.eye(3).repeat(x.size, 1), slopes, strict=True):
        np.testing.assert_allclose(tape.backward_data(dy[None]).x, expected, rtol=1e-14)
