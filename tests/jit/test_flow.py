"""The text of generated modules."""

import pytest

from recurra import Spec, cells
from recurra.backends.cpu import hardware
from recurra.backends.cpu.kernel import time_loop
from recurra.backends.cpu.kernel.layout import KernelLayout, Variant
from recurra.jit.flow import Module
from recurra.jit.ir import I32, I64
from recurra.stack import schedule


def test_only_equal_internal_functions_become_one():
    module = Module()
    functions = [
        module.define([I64], lambda a: a + 1),
        module.define([I64], lambda a: a + 1),
        module.define([I64], lambda a: a + 2),
        module.define([I32], lambda a: a + 1),
        module.define([I64], lambda a: a + 1, export="first"),
        module.define([I64], lambda a: a + 1, export="second"),
    ]
    names = [function.name for function in functions]
    assert names[0] == names[1]
    assert len(set(names)) == str(module).count("define ") == 5


@pytest.mark.parametrize("cell", [cells.LSTM(), cells.GRU()])
def test_all_gates_share_the_code_for_their_gradients(cell):
    isa = hardware.ISAS["avx2"]
    (one,) = schedule.training(schedule.inference(Spec(cell, 24, 40))).backward.passes
    layout = KernelLayout(one.step, "float32", hardware.Hardware(isa, isa.target()), Variant())
    stages = sum(map(len, layout.sections.values()))
    gradients = 3  # of the biases, and of each matrix
    assert str(time_loop.generate(layout)).count("define internal") <= stages + gradients
