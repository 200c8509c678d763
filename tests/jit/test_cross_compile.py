"""Every level compiles for its own target and imports nothing.

LLVM ends the process on an instruction that a target lacks, so this file also runs as a script.
"""

import subprocess
import sys

import pytest

import recurra
from recurra import math, schedule
from recurra.cpu import entry, hardware, sweep
from recurra.cpu.layout import Layout
from recurra.jit import compiler, elf


@recurra.cell()
def everything(p, x, h):
    a, b = math.normalize(p.linear("ih", x, 2) + p.linear("hh", h, 2)).split(2)
    a = math.minimum(math.softplus(a), math.elu(b)) + math.log(abs(b)) * p.vector("v")
    return math.maximum(math.tanh(a), math.sigmoid(b))


def imports(name, dtype):
    isa = hardware.ISAS[name]
    machine = hardware.Hardware(isa, isa.target("linux"))
    spec = recurra.Spec(everything, 5, 19, dtype=dtype, zoneout=0.1)
    forward, backward, _ = schedule.training(schedule.inference(spec, training=True))
    variants = [(forward, False), (forward, True), (backward, False)]
    modules = [sweep.generate(Layout(s.passes[0].step, dtype, machine, v)) for s, v in variants]
    modules.append(entry.generate(machine.target))
    assert (
        compiler.compile_object(str(modules[-1]), isa.target("darwin"))[:4] == b"\xcf\xfa\xed\xfe"
    )
    objects = [compiler.compile_object(str(module), machine.target) for module in modules]
    return [s.name for data in objects for s in elf.symbols(data) if s.name and not s.section]


@pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", hardware.ISAS)
def test_objects_import_nothing(name, dtype):
    assert subprocess.check_output([sys.executable, __file__, name, dtype], text=True) == "[]\n"


if __name__ == "__main__":
    print(imports(*sys.argv[1:]))
