"""A quick share of `make stress`, and proof that its guards would catch a stray access."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest

from platforms import WINDOWS
from processes import run_python

SUPPORT = Path(__file__).parents[1] / "support"
STRESS = "import stress; stress.main()"


@pytest.mark.parametrize(
    "first", [0, 4, *(pytest.param(k, marks=pytest.mark.slow) for k in (8, 12, 16))]
)
def test_random_calls_stay_within_their_arrays(first):
    done = run_python(STRESS, "specs", "--cases=200", "--per-program=50", f"--first={first}")
    assert "200 cases" in done.stdout.splitlines()[-1]


@pytest.mark.parametrize(
    "kind",
    ["axes", *(pytest.param(k, marks=pytest.mark.slow) for k in ("bfloat16", "scan", "enable"))],
)
def test_so_do_the_other_kinds(kind):
    pytest.importorskip("torch")
    done = run_python(STRESS, kind, "--cases=80", "--per-program=20")
    assert "80 cases" in done.stdout.splitlines()[-1]


def test_a_step_too_many_meets_a_guard_page():
    code = """
import random, numpy as np, recurra, guards, nets
from recurra.stack import schedule
from recurra.backends.cpu.program import CpuProgram

spec, draw = recurra.Spec(recurra.cells.RNN(), 11, 11), random.Random(1)
draw.random = lambda: 0
with guards.Guard(draw).active():
    x, y = np.zeros((2, 3, 1, 11), np.float32)
    program = CpuProgram(schedule.inference(spec))
    for steps in (3, 4):
        program.run(schedule.Extent(steps, 1), {"x": x, "y": y}, nets.random_weights(spec))
        print(steps, flush=True)
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=SUPPORT, capture_output=True, text=True)
    assert done.stdout == "3\n"
    if WINDOWS:  # an error status; which one depends on how far the stack could be unwound
        assert done.returncode >> 30 == 3
    else:
        assert -done.returncode in (signal.SIGSEGV, signal.SIGBUS)
