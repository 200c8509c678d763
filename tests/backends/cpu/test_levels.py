"""Every instruction set's plans, and every way to split the work, against PyTorch in float64."""

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import recurra
from levels import LEVELS
from recurra.backends import reference
from recurra.backends.cpu import plan
from recurra.backends.cpu.program import CpuProgram
from training_runs import assert_close, train_step


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize(
    ("kind", "inputs", "hidden", "dtype"),
    [
        ("GRU", 5, 19, "float32"),
        pytest.param("LSTM", 9, 3, "float32", marks=pytest.mark.slow),
        pytest.param("LSTM", 33, 113, "float32", marks=pytest.mark.slow),
        pytest.param("GRU", 17, 9, "float64", marks=pytest.mark.slow),
    ],
)
def test_every_tile_height(level, kind, inputs, hidden, dtype):
    torch.manual_seed(0)
    module = getattr(torch.nn, kind)(inputs, hidden, bidirectional=True).double()
    cell = getattr(recurra.cells, kind)()
    spec = recurra.Spec(cell, inputs, hidden, direction="bidirectional", dtype=dtype)
    weights = {name: p.detach().numpy().astype(dtype) for name, p in module.named_parameters()}
    for lengths in (np.arange(19, 0, -1), np.array([2, 1])):  # the second reads weights in place
        x = torch.randn(lengths[0], len(lengths), inputs, dtype=torch.float64, requires_grad=True)
        y = pad_packed_sequence(module(pack_padded_sequence(x, lengths.tolist()))[0])[0]
        dy = torch.randn_like(y)
        expected = [y.detach(), *torch.autograd.grad(y, [x, *module.parameters()], dy)]
        arrays = x.detach().numpy().astype(dtype), dy.numpy().astype(dtype)
        actual = train_step(
            lambda s: CpuProgram(s, LEVELS[level]), spec, weights, *arrays, lengths, threads=3
        )
        assert_close(actual, [e.numpy() for e in expected], 3e-6 if dtype == "float32" else 1e-14)


@pytest.mark.parametrize(
    ("cell", "merge"),
    [
        (recurra.cells.LayerNormLSTM(), "concat"),
        (recurra.cells.GRU(reset="before"), "sum"),
        pytest.param(
            recurra.cells.LSTM(peepholes=True, proj_size=90), "concat", marks=pytest.mark.slow
        ),
    ],
)
def test_every_split_and_long_calls_in_pieces(cell, merge, monkeypatch):
    spec = recurra.Spec(
        cell, 70, 141, direction="bidirectional", merge=merge, dtype="float64", zoneout=0.1
    )
    rng = np.random.default_rng(1)
    weights = {name: rng.normal(0, 0.1, p.shape) for name, p in spec.parameters.items()}
    for steps, batch in [(40, 1), (30, 7), (4, 210)]:
        x, dy = (rng.normal(size=(steps, batch, n)) for n in (70, spec.output_size))
        lengths = rng.integers(0 if batch > 1 else steps, steps + 1, batch)
        problem = spec, weights, x, dy, lengths, rng.random((steps, batch, 1)) < 0.1
        expected = train_step(reference.ReferenceProgram, *problem)
        alone = train_step(CpuProgram, *problem)
        for threads, work in [(2, None), (3, None), (8, None), (1, 3e6), (3, 3e6)]:
            with monkeypatch.context() as patch:
                if work:
                    patch.setattr(plan, "_WORK_PER_RETURN", int(work))
                actual = train_step(CpuProgram, *problem, threads)
            assert_close(actual, expected, 1e-11)
            assert actual[0].tobytes() == alone[0].tobytes()


@recurra.cell(states=("h", recurra.State("m", width=1)))
def sums_around_the_loop(p, x, h, m):
    u = p.linear("ih", x)
    m = 0.9 * m + 0.1 * (u * u).mean()
    h = recurra.math.tanh(p.linear("hh", h * m) + u)
    return h * (h * m).sum(), h, m


def test_threads_wait_between_sums_over_a_chunk_and_over_a_step():
    spec = recurra.Spec(sums_around_the_loop, 256, 256, direction="reverse", dtype="float64")
    rng = np.random.default_rng(2)
    weights = {name: rng.normal(0, 0.05, p.shape) for name, p in spec.parameters.items()}
    problem = spec, weights, *rng.normal(size=(2, 20, 4, 256)), None, None
    expected = train_step(reference.ReferenceProgram, *problem)
    for threads in (2, 3, 2, 3):
        assert_close(train_step(CpuProgram, *problem, threads), expected, 1e-11)
