"""Steps with axes as machine code, against PyTorch's loop in float64, and against guard pages."""

import functools
import random

import pytest

from guards import Guard
from levels import LEVELS
from random_steps import check
from recurra.backends.cpu.scan.program import CpuScan
from recurra.base.threads import Threads

SIZES = 200, 700, 12, 9000  # the most elements of a value: the third puts rows in a vector's lanes


@pytest.mark.parametrize(
    "seed", [*range(12), 95, 228, *(pytest.param(s, marks=pytest.mark.slow) for s in range(12, 80))]
)
def test_a_random_step_and_its_derivative(seed):
    level = ("avx2", "avx512", "sse2", "neon", "avx2")[seed % 5]
    program = functools.partial(CpuScan, hardware=LEVELS[level])
    dtype = "float64" if seed % 3 == 0 else "float32"
    with Guard(random.Random(seed)).active():
        check(program, seed, dtype, SIZES[seed % 4], threads=Threads(1 + seed % 3))
