"""Forced algorithms give the bits of the automatic one, or say why they cannot run."""

import numpy as np
import pytest

import nets
import recurra
from recurra.backends.cpu import hardware
from recurra.backends.cpu.program import CpuProgram
from recurra.base.threads import Threads
from recurra.stack import schedule

SPEC = recurra.Spec(recurra.cells.GRU(reset="before"), 11, 43, direction="bidirectional")


@pytest.mark.parametrize("algorithm", ["standard", "persistent_static", "persistent_dynamic"])
@pytest.mark.parametrize("batch", [1, 5])
def test_a_forced_algorithm_runs_and_changes_no_bit(algorithm, batch):
    net = recurra.Net(SPEC, nets.random_weights(SPEC))
    x, lengths = nets.random_input(net, 30, batch), np.arange(30, 30 - batch, -1)
    expected, _ = nets.run_checked(net, x, lengths=lengths)
    program = CpuProgram(schedule.inference(SPEC), algorithm=algorithm)
    extent, y = schedule.Extent(30, batch, lengths), np.empty_like(expected)
    program.run(extent, {"x": x, "y": y}, program.pack(net.weights), None, Threads(3))
    nets.assert_same_bits(y, expected)
    assert program.explain(extent, Threads(3)).algorithm == algorithm


def test_weights_that_outgrow_the_caches_cannot_persist():
    small = hardware.host()._replace(l2_bytes=8 << 10)
    program = CpuProgram(schedule.inference(SPEC), small, "persistent_static")
    assert program.explain(schedule.Extent(9, 1), Threads(3)).algorithm == "persistent_static"
    with pytest.raises(recurra.CannotRun, match=r"take 21 KiB.*2 thread\(s\) hold 16 KiB"):
        program.explain(schedule.Extent(9, 1), Threads(2))
