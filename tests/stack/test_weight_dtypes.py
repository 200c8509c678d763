"""16-bit and int8 products against float64, on every instruction set and at their extremes."""

import ml_dtypes
import numpy as np
import pytest

import nets
import oracles
import recurra
from levels import LEVELS
from recurra.backends.cpu.program import CpuProgram
from recurra.base.threads import Threads
from recurra.stack import schedule

HALVES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
TOLERANCE = {"float16": 1e-5, "bfloat16": 1e-5, "int8": 2e-2}
QUICK = ("lstm-projected", "gru-before")


def run(net, level, x, lengths=None, threads=1):
    program = CpuProgram(schedule.inference(net.spec), LEVELS[level])
    y = np.full((*x.shape[:2], net.spec.output_size), np.nan, np.float32)
    extent = schedule.Extent(*x.shape[:2], lengths)
    program.run(extent, {"x": x, "y": y}, program.pack(net.weights), None, Threads(threads))
    return y


def cast(weights, weight_dtype):
    kind = HALVES.get(weight_dtype, np.float32)
    return {n: w.astype(kind).astype(np.float32) if w.ndim == 2 else w for n, w in weights.items()}


@pytest.mark.parametrize("weight_dtype", TOLERANCE)
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in nets.SHIPPED]
)
def test_every_cell(name, weight_dtype):
    spec = recurra.Spec(nets.SHIPPED[name], 11, 11, 2, weight_dtype=weight_dtype)
    weights = nets.random_weights(spec)
    net, lengths = recurra.Net(spec, weights), np.array([4, 0, 3, 4, 1])
    x = nets.random_input(net, 4, 5)
    expected = oracles.run(spec, cast(weights, weight_dtype), x, lengths=lengths)
    # Normalising over only 11 units magnifies any error.
    loose = 5 if weight_dtype == "int8" and "layernorm" in name else 1
    nets.assert_close(net(x, lengths=lengths), expected, TOLERANCE[weight_dtype] * loose)
    stream = net.stream(5)
    nets.assert_same_bits(np.stack([stream.step(frame) for frame in x]), net(x)[0])


@pytest.mark.parametrize("weight_dtype", TOLERANCE)
@pytest.mark.parametrize("level", LEVELS)
def test_every_tile_height_and_split(level, weight_dtype):
    spec = recurra.Spec(recurra.cells.GRU(), 37, 133, weight_dtype=weight_dtype)
    weights = nets.random_weights(spec)
    net = recurra.Net(spec, weights, backend="reference")
    x, lengths = nets.random_input(net, 13, 13), np.arange(13, 0, -1)
    y = run(net, level, x, lengths)
    expected = oracles.run(spec, cast(weights, weight_dtype), x, lengths=lengths)[0]
    nets.assert_close(y, expected, TOLERANCE[weight_dtype])
    nets.assert_same_bits(run(net, level, x, lengths, threads=3), y)
    nets.assert_same_bits(run(net, level, x[:, :1], threads=2), y[:, :1])


def test_one_row_of_float16_has_the_same_bits_in_half_registers():
    net = nets.random_net(recurra.cells.LSTM(), "reference", 48, 160, weight_dtype="float16")
    x = nets.random_input(net, 5, 1)
    nets.assert_same_bits(run(net, "avx512-halves", x), run(net, "avx512", x))


@recurra.cell()
def raw(p, x, h):
    return p.linear("ih", x, bias=False)


@recurra.cell()
def squashed(p, x, h):
    return p.linear("ih", recurra.math.tanh(x), bias=False)


def product(cell, matrix, weight_dtype):
    spec = recurra.Spec(cell, matrix.shape[1], len(matrix), weight_dtype=weight_dtype)
    return recurra.Net(spec, {"weight_ih_l0": matrix}, backend="reference")


@pytest.mark.parametrize("level", [name for name in ("sse2", "avx2", "neon") if name in LEVELS])
def test_every_finite_float16_is_widened_exactly(level):
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    column = halves[np.isfinite(halves)].astype(np.float32)[:, None]
    y = run(product(raw, column, "float16"), level, np.ones((1, 1, 1), np.float32))
    np.testing.assert_array_equal(y[0].T, column)


@pytest.mark.parametrize("cell", [raw, squashed])
@pytest.mark.parametrize("level", LEVELS)
def test_integer_sums_neither_saturate_nor_overflow(level, cell):
    """Every weight and every input is as large as can be, in each pattern of signs."""
    patterns = [1], [-1], [1, -1], [1, 1, -1, -1], [1, 0], [1, 1 / 127], [63.5 / 64.5, 1]
    rows = np.array([np.resize(pattern, 1 << 14) for pattern in patterns], np.float32)
    x = np.tile(np.sign(rows), (2, 1))[None] * 50  # more rows than the stack holds at once
    net = product(cell, rows, "int8")
    operand = x if cell is raw else np.tanh(x)
    expected = operand.astype(np.float64) @ net.weights["weight_ih_l0"].T
    nets.assert_close(run(net, level, x), expected, 2e-3 if cell is raw else 1e-6)
    nets.assert_close(net.weights["weight_ih_l0"], rows, 1 / 127)


def test_raw_features_of_very_different_sizes_survive_int8():
    random = np.random.default_rng(0)
    sizes = np.logspace(0, -2.5, 40)
    matrix, x = random.normal(size=(16, 40)) / sizes, random.normal(size=(1, 9, 40)) * sizes
    spec = recurra.Spec(raw, 40, 16, weight_dtype="int8")
    y, _ = recurra.Net(spec, {"weight_ih_l0": matrix})(x.astype(np.float32))
    nets.assert_close(y, x @ matrix.T, 5e-3)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("level", ["avx2", "neon-packed"])
def test_a_row_that_is_not_finite_gives_nan_in_that_row_alone(level, bad):
    """On a level that rounds the input: in float32, an infinity would only saturate the gates."""
    net = nets.random_net(
        nets.SHIPPED["gru-before"], "reference", num_layers=2, weight_dtype="int8"
    )
    x = nets.random_input(net, 3, 4)
    x[0, 0], x[:, 3] = 0, x[:, 3] * 1e30
    clean = run(net, level, x)
    assert np.isfinite(clean).all()
    x[1, 2, 10] = bad
    clean[1:, 2] = np.nan
    nets.assert_same_bits(run(net, level, x), clean)
