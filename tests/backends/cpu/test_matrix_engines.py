"""Products on AMX and on bfloat16 dot products, against NumPy and PyTorch in float64.

A level that the host has runs its own instructions, and any other runs their twins.
"""

import functools
import random
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import nets
import recurra
from guards import Guard
from levels import LEVELS, MATRIX_LEVELS
from recurra import storage
from recurra.backends import reference
from recurra.backends.cpu import hardware, plan
from recurra.backends.cpu.program import CpuProgram
from recurra.base.threads import Threads
from recurra.stack import schedule
from training_runs import assert_close, train_step

# The level, the precision, and the error of a whole layer over its largest result.
MODES = {
    "amx": ("amx", "medium", 2e-2),
    "vdpbf16ps": ("avx512-bf16", "medium", 2e-2),
    "bfdot": ("neon-bf16", "medium", 2e-2),
    "three products": ("amx", "high", 3e-5),
    "six products": ("amx-six", "highest", 3e-6),
}
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture(autouse=True)
def always_packed(monkeypatch):
    """Weights that a short call reads in place are not rounded."""
    monkeypatch.setattr(plan, "in_place_records", lambda *_: 0)


def on(level, **options):
    return functools.partial(CpuProgram, hardware=MATRIX_LEVELS[level], **options)


def rounded(array):
    return array.astype(ml_dtypes.bfloat16).astype(np.float64)


@recurra.cell()
def linear(p, x, h):
    y = p.linear("ih", x)
    return y, y


def linear_step(mode, weight, x, dy):
    """y, dx, and the gradient of the weight; the bias is one."""
    level, precision, _ = MODES[mode]
    spec = recurra.Spec(linear, *weight.shape[::-1], matmul_precision=precision)
    weights = {"weight_ih_l0": weight, "bias_ih_l0": np.ones(len(weight), np.float32)}
    with Guard(random.Random(0)).active():
        results = train_step(on(level), spec, weights, x[None], dy[None], None)
    return [array.squeeze(0) if array.ndim == 3 else array for array in results[:3]]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("depth", "width"),
    [(45, 47), slow(16, 16), slow(31, 17), slow(32, 32), slow(33, 64), slow(131, 97)],
)
def test_operands_are_rounded_to_nearest_even_and_sums_are_not(mode, depth, width):
    generator = np.random.default_rng(0)

    def with_ties(*shape):
        bits = generator.standard_normal(shape, np.float32).view(np.uint32)
        return np.where(bits & 3, bits, bits & 0xFFFF0000 | 0x8000).view(np.float32)

    parts = {"three products": 2, "six products": 3}.get(mode, 1)
    for rows in (1, 2, 3, 5, 15, 16, 17, 31, 32, 33, 96, 97):
        given = with_ties(width, depth), with_ties(rows, depth), with_ties(rows, width)
        w, x, dy = (rounded(a) if parts == 1 else a.astype(np.float64) for a in given)
        expected = x @ w.T + 1, dy @ w, dy.T @ x
        assert_close(linear_step(mode, *given), expected, 2e-5 if parts == 2 else 1e-6)


@pytest.mark.parametrize("mode", MODES)
def test_nan_and_infinity_are_where_the_equations_have_them(mode):
    generator = np.random.default_rng(1)
    w, x, dy = (generator.standard_normal(s, np.float32) for s in ((47, 45), (9, 45), (9, 47)))
    w[0], w[1, :6] = np.round(w[0] * 4), 0  # no remainder to meet an infinity, and nothing at all
    x[0, 0], x[1, 1], x[2, 2], x[3, 3:5], dy[5, 46] = np.inf, -np.inf, np.nan, np.inf, -np.inf
    w[2, 0], w[3, 44] = -np.inf, np.inf
    x.view(np.uint32)[4, 5] = 0x7F800001  # NaNs that rounding their bits would make numbers of
    x.view(np.uint32)[6, 6] = 0x7FFFFFFF
    with np.errstate(invalid="ignore"):
        wide = [a.astype(np.float64) for a in (w, x, dy)]
        products = (wide[1], wide[0].T), (wide[2], wide[0]), (wide[2].T, wide[1])
        expected = [(a[:, :, None] * b).sum(1) for a, b in products]
    for got, want in zip(linear_step(mode, w, x, dy), expected, strict=True):
        np.testing.assert_array_equal(*(np.where(np.isfinite(a), 0, a) for a in (got, want)))


@pytest.mark.parametrize("mode", ["three products", "six products"])
def test_the_largest_float32_survives_splitting(mode):
    w, x = np.full((47, 45), 2.0**-10, np.float32), np.zeros((9, 45), np.float32)
    x[:, 7] = np.finfo(np.float32).max
    y, *_ = linear_step(mode, w, x, np.zeros((9, 47), np.float32))
    np.testing.assert_allclose(y, x[0, 7] / 1024, rtol=2e-5)


@pytest.mark.parametrize(
    ("mode", "kind", "inputs", "hidden"),
    [
        slow("amx", "GRU", 19, 45),
        ("amx", "RNN", 19, 45),
        *(slow(mode, "LSTM", 33, 113) for mode in MODES),
        *(slow(mode, "GRU", 3, 20) for mode in MODES),
    ],
)
def test_layers_with_any_number_of_threads(mode, kind, inputs, hidden):
    level, precision, tolerance = MODES[mode]
    torch.manual_seed(0)
    module = getattr(torch.nn, kind)(inputs, hidden).double()
    spec = recurra.Spec(getattr(recurra.cells, kind)(), inputs, hidden, matmul_precision=precision)
    weights = {name: p.detach().float().numpy() for name, p in module.named_parameters()}
    lengths = np.arange(35, 0, -1)
    x = torch.randn(35, 35, inputs, dtype=torch.float64, requires_grad=True)
    y = pad_packed_sequence(module(pack_padded_sequence(x, lengths.tolist()))[0])[0]
    dy = torch.randn_like(y)
    expected = [
        e.numpy() for e in (y.detach(), *torch.autograd.grad(y, [x, *module.parameters()], dy))
    ]
    arrays = x.detach().float().numpy(), dy.float().numpy()
    for array in arrays:
        array[np.arange(35)[:, None] >= lengths] = np.nan
    outputs = set()
    for threads, algorithm in (1, "persistent_static"), (3, "persistent_static"), (3, "standard"):
        with Guard(random.Random(threads)).active():
            make = on(level, algorithm=algorithm)
            actual = train_step(make, spec, weights, *arrays, lengths, threads=threads)
        assert_close(actual, expected, tolerance)
        outputs.add(actual[0].tobytes())
    assert len(outputs) == 1


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["three products", "bfdot"])
@pytest.mark.parametrize("name", nets.SHIPPED)
def test_every_cell(name, mode):
    level, precision, tolerance = MODES[mode]
    spec = recurra.Spec(nets.SHIPPED[name], 45, 45, matmul_precision=precision)
    for seed in range(10):
        x, dy = (
            np.random.default_rng(seed).standard_normal((3, 5, n), np.float32)
            for n in (45, spec.output_size)
        )
        problem = spec, nets.random_weights(spec), x, dy, None
        expected = train_step(reference.ReferenceProgram, *problem)
        actual = train_step(on(level), *problem)
        # Where rounding moves a unit across the kink of a ReLU, its gradient rightly jumps.
        if ((actual[0] == 0) == (expected[0] == 0)).all():
            break
    assert_close(actual, expected, 4 * tolerance)


def inferred(machine, spec, weights, x, lengths=None, threads=1, packs=True):
    program, extent = (
        CpuProgram(schedule.inference(spec), machine),
        schedule.Extent(*x.shape[:2], lengths),
    )
    y = np.full((*x.shape[:2], spec.output_size), np.nan, np.float32)
    weights = program.pack(weights) if packs else weights
    with Guard(random.Random(0)).active():
        program.run(extent, {"x": x, "y": y}, weights, None, Threads(threads))
    return y


@pytest.mark.parametrize(
    ("precision", "inputs", "hidden"),
    [("medium", 37, 141), slow("highest", 37, 141), slow("medium", 64, 64), slow("medium", 65, 31)],
)
def test_bytes_have_the_same_bits_on_tiles_as_on_vectors(precision, inputs, hidden):
    options = {"weight_dtype": "int8", "matmul_precision": precision}
    net = nets.random_net(recurra.cells.GRU(), "reference", inputs, hidden, **options)
    x, lengths = nets.random_input(net, 35, 35), np.arange(35, 0, -1)
    y = inferred(MATRIX_LEVELS["amx"], net.spec, net.weights, x, lengths, threads=2)
    nets.assert_close(y, net(x, lengths=lengths)[0], 3e-2)
    nets.assert_same_bits(y, inferred(LEVELS["avx512"], net.spec, net.weights, x, lengths))


def test_medium_gives_an_int8_net_byte_inputs():
    spec = recurra.Spec(linear, 40, 16, bias="none", weight_dtype="int8")
    weights, x = {"weight_ih_l0": np.eye(16, 40)}, np.zeros((1, 1, 40), np.float32)
    x[..., :2] = 127, 0.4
    assert recurra.Net(spec, weights)(x)[0][0, 0, 1] == pytest.approx(0.4, abs=0.01)
    assert recurra.Net(replace(spec, matmul_precision="medium"), weights)(x)[0][0, 0, 1] == 0


@pytest.mark.parametrize("weight_dtype", ["bfloat16", slow("float16")])
def test_narrow_weights_are_packed_as_pairs(weight_dtype):
    spec = recurra.Spec(linear, 45, 47, weight_dtype=weight_dtype, matmul_precision="medium")
    net = recurra.Net(spec, nets.random_weights(spec), backend="reference")
    x, (weight, bias) = nets.random_input(net, 2, 3), net.weights.values()
    y = inferred(MATRIX_LEVELS["amx"], spec, net.weights, x)
    nets.assert_close(y, rounded(x) @ rounded(weight).T + bias, 1e-6)


@recurra.cell()
def delay(p, x, h):
    return p.linear("hh", h, bias=False), x + 0 * p.linear("hh", h, bias=False)


@pytest.mark.parametrize(
    ("l2_bytes", "rows", "rounds"), [(1, 1, True), (1, 2, False), (1 << 20, 1, False)]
)
def test_one_row_halves_live_weights_beyond_the_cache_on_any_processor(l2_bytes, rows, rounds):
    net = nets.random_net(delay, "reference", 45, 45, matmul_precision="medium")
    machine = next(iter(LEVELS.values()))._replace(l2_bytes=l2_bytes)
    machine = machine._replace(isa=machine.isa._replace(bfloat16_dot=""))
    x, (weight,) = nets.random_input(net, 32, rows), net.weights.values()
    y = inferred(machine, net.spec, net.weights, x, packs=False)
    nets.assert_close(
        y[1:], rounded(x[:-1]) @ rounded(weight).T if rounds else x[:-1] @ weight.T, 1e-6
    )


@pytest.fixture
def sapphire_rapids(monkeypatch):
    levels = [isa for isa in hardware.ISAS.values() if isa.architecture == "x86_64"]
    monkeypatch.setattr(hardware, "supported", lambda: levels)
    monkeypatch.setattr(hardware, "permitted", lambda isa: True)
    monkeypatch.delenv("RECURRA_ISA", raising=False)
    return levels


def test_an_unproven_level_runs_only_when_it_is_named(sapphire_rapids, monkeypatch):
    sapphire_rapids[:2] = (isa._replace(proven=False) for isa in sapphire_rapids[:2])
    assert hardware.host.__wrapped__().isa.name == "avx512-vnni"
    assert hardware.bfloat16_instruction() == "amx"
    monkeypatch.setenv("RECURRA_ISA", "amx")
    assert hardware.host.__wrapped__().isa.name == "amx"


def test_linux_may_refuse_the_tiles(sapphire_rapids, monkeypatch):
    sapphire_rapids[:] = (isa._replace(proven=True) for isa in sapphire_rapids)
    assert hardware.host.__wrapped__().isa.name == "amx"
    monkeypatch.setattr(hardware, "permitted", lambda isa: not isa.has_tiles)
    assert hardware.host.__wrapped__().isa.name == "avx512-bf16"
    monkeypatch.setenv("RECURRA_ISA", "amx")
    with pytest.raises(ValueError, match="Linux refuses"):
        hardware.host.__wrapped__()


def test_a_workspace_serves_smaller_calls_whose_weights_are_packed_otherwise():
    net = nets.random_net(delay, "reference", 45, 45, matmul_precision="medium")
    program = CpuProgram(schedule.inference(net.spec), hardware.host()._replace(l2_bytes=1))
    for largest, shape in ((32, 3), (32, 1)), ((32, 1), (31, 1)):
        size = program.workspace_size(schedule.Extent(*largest), Threads(1), packed=False)
        x, y = nets.random_input(net, *shape), np.empty((*shape, 45), np.float32)
        buffers = {"x": x, "y": y, "workspace": np.empty(size, np.uint8)}
        program.run(schedule.Extent(*shape), buffers, net.weights, None, Threads(1))
        nets.assert_close(y, net(x)[0], 1e-2)


def test_the_option_is_saved_and_reaches_every_schedule(tmp_path):
    net = nets.random_net(recurra.cells.GRU(), "reference", matmul_precision="high")
    net.save(tmp_path / "net.safetensors")
    assert recurra.load(tmp_path / "net.safetensors", backend="reference").spec == net.spec
    assert "matmul" not in storage.describe(replace(net.spec, matmul_precision="highest"))
    for options in {"defer_weights": True}, {"recompute": 2}:
        for one in filter(None, schedule.training(schedule.inference(net.spec), **options)):
            assert one.matmul_precision == one.running().matmul_precision == "high"
    with pytest.raises(ValueError, match="matmul_precision must be one of 'highest'"):
        replace(net.spec, matmul_precision="bfloat16")


def test_float64_is_never_rounded():
    net = nets.random_net(linear, "reference", 45, 47, dtype="float64", matmul_precision="medium")
    x, dy = nets.random_input(net, 1, 9), np.random.default_rng(0).normal(size=(1, 9, 47))
    weight, bias = net.weights.values()
    got = train_step(on("amx"), net.spec, net.weights, x, dy, None)
    assert_close(got[:3], [x @ weight.T + bias, dy @ weight, dy[0].T @ x[0]], 1e-14)
