"""Layers narrower than a register: what they tape, and that rows stay apart."""

import numpy as np
import pytest

from levels import LEVELS
from recurra import Spec, cells
from recurra.backends import reference
from recurra.backends.cpu import abi
from recurra.backends.cpu.program import CpuProgram
from recurra.stack import schedule
from recurra.stack.schedule import Extent
from recurra.train import initial_weights
from training_runs import assert_close, train_step


def training(spec):
    return schedule.training(schedule.inference(spec, True))


@pytest.mark.parametrize(
    ("level", "inputs", "hidden"), [("avx512", 8, 8), ("avx512", 8, 4), ("avx2", 8, 4)]
)
def test_a_narrow_tape_is_not_padded_to_whole_registers(level, inputs, hidden):
    program = CpuProgram(training(Spec(cells.GRU(), inputs, hidden)).forward, LEVELS[level])
    assert program.tape_size(Extent(1, 1)) == abi.TAPE_HEADER + inputs + 5 * hidden


@pytest.mark.parametrize(
    ("level", "cell", "hidden"),
    [
        ("avx512", cells.LayerNormGRU(), 20),
        ("avx512", cells.GRU(), 3),
        pytest.param("avx2", cells.LayerNormLSTM(), 11, marks=pytest.mark.slow),
        pytest.param("neon", cells.LayerNormLSTM(), 13, marks=pytest.mark.slow),
    ],
)
def test_a_row_gives_the_same_bits_in_any_company(level, cell, hidden):
    spec, random = Spec(cell, 5, hidden), np.random.default_rng(0)
    weights = initial_weights(spec, random)
    x, dy = (random.standard_normal((3, 23, n), np.float32) for n in (5, hidden))

    def run(program, rows):
        return train_step(program, spec, weights, x[:, rows], dy[:, rows], None)

    def native(one):
        return CpuProgram(one, LEVELS[level])

    together = run(native, slice(None))
    assert_close(together, run(reference.ReferenceProgram, slice(None)), 1e-5)
    reversed_rows = run(native, slice(None, None, -1))
    assert reversed_rows[0][:, ::-1].tobytes() == together[0].tobytes()
