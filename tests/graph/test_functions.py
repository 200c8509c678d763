"""The functions of the language, and their derivatives, from minus to plus infinity."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import recurra
import recurra.train
from gradients import BACKENDS
from recurra import math

# name: (ours, PyTorch's, the values at minus and plus infinity, the slopes there)
ACTIVATIONS = {
    "sigmoid": (math.sigmoid, torch.sigmoid, (0, 1), (0, 0)),
    "tanh": (math.tanh, torch.tanh, (-1, 1), (0, 0)),
    "relu": (math.relu, torch.relu, (0, np.inf), (0, 1)),
    "leaky_relu": (math.leaky_relu, functional.leaky_relu, (-np.inf, np.inf), (0.01, 1)),
    "elu": (math.elu, functional.elu, (-1, np.inf), (0, 1)),
    "softplus": (math.softplus, lambda x: -functional.logsigmoid(-x), (0, np.inf), (0, 1)),
    "log_sigmoid": (math.log_sigmoid, functional.logsigmoid, (-np.inf, 0), (1, 0)),
    "softsign": (math.softsign, functional.softsign, (-1, 1), (0, 0)),
    "silu": (math.silu, functional.silu, (0, np.inf), (0, 1)),
    "gelu": (math.gelu, lambda x: functional.gelu(x, approximate="tanh"), (0, np.inf), (0, 1)),
    "hard_sigmoid": (math.hard_sigmoid, lambda x: (0.2 * x + 0.5).clamp(0, 1), (0, 1), (0, 0)),
    "clip": (lambda x: math.clip(x, -1, 3), lambda x: x.clamp(-1, 3), (-1, 3), (0, 0)),
    "abs": (abs, abs, (np.inf, np.inf), (-1, 1)),
    "maximum": (
        lambda x: math.maximum(x, 1),
        lambda x: torch.maximum(x, torch.ones_like(x)),
        (1, np.inf),
        (0, 1),
    ),
}
MAGNITUDES = [0, 1e-30, 1e-6, 0.3, 1, 3, 9, 17, 29, 31, 90, 700, 799, 801, 1e6, 1e30]


@recurra.cell()
def every_activation(p, x, h):
    parts = zip(ACTIVATIONS.values(), x.split(len(ACTIVATIONS)), strict=True)
    return math.concat(*(ours(part) for (ours, *_), part in parts)), h


def values_and_slopes(cell, points, width, dtype, backend):
    spec = recurra.Spec(cell, width, 1, dtype=dtype)
    x = np.array(points, dtype)[:, None].repeat(width, 1)
    y, _, tape = recurra.train.forward(spec, {}, x, backend=backend)
    return y, tape.backward_data(np.ones_like(y)).x


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float64", 1e-13)])
def test_activations_match_pytorch_and_saturate_cleanly(dtype, tolerance, backend):
    finite = np.array([*MAGNITUDES, *np.negative(MAGNITUDES)], dtype)
    points = [*finite, -np.inf, np.inf, np.nan]
    values, slopes = values_and_slopes(every_activation, points, len(ACTIVATIONS), dtype, backend)
    for k, (name, (_, theirs, limits, limit_slopes)) in enumerate(ACTIVATIONS.items()):
        x = torch.tensor(finite, dtype=torch.float64, requires_grad=True)
        (y := theirs(x)).sum().backward()
        close = {"rtol": tolerance, "atol": tolerance, "err_msg": name}
        np.testing.assert_allclose(values[:, k], [*y.tolist(), *limits, np.nan], **close)
        np.testing.assert_allclose(slopes[:-1, k], [*x.grad.tolist(), *limit_slopes], **close)


@pytest.mark.parametrize("exponent", [0, 1, 2, 7, 66, 101, -1, -2, 0.5, 1.5, -0.25])
def test_powers(exponent):
    points = [0.4, 1, 1.3] + [-1.1] * (exponent % 1 == 0) + [0] * (exponent >= 1)
    cell = recurra.cell()(lambda p, x, h: x**exponent)
    values, slopes = values_and_slopes(cell, points, 1, "float64", "reference")
    np.testing.assert_allclose(values[:, 0], np.power(points, exponent), rtol=1e-13)
    expected = exponent * np.power(points, exponent - 1)
    np.testing.assert_allclose(slopes[:, 0], expected, rtol=1e-13)


@pytest.mark.parametrize("backend", BACKENDS)
def test_where_selects_and_does_not_multiply(backend):
    cell = recurra.cell()(lambda p, x, h: math.where(x > 0, math.log(x), 5))
    values, _ = values_and_slopes(cell, [-1, 0, 1], 1, "float32", backend)
    assert values[:, 0].tolist() == [5, 5, 0]
