"""Every level compiles for its own target and imports nothing.

LLVM ends the process on an instruction that a target lacks, so this file also runs as a script.
"""

import subprocess
import sys

import pytest

import recurra
from recurra import math
from recurra.backends.cpu import hardware
from recurra.backends.cpu.kernel import time_loop
from recurra.backends.cpu.kernel.layout import KernelLayout, Variant
from recurra.backends.cpu.runtime import python_entry
from recurra.jit import compiler, elf
from recurra.stack import schedule


@recurra.cell()
def everything(p, x, h):
    a, b = math.normalize(p.linear("ih", x, 2) + p.linear("hh", h, 2)).split(2)
    a = math.minimum(math.softplus(a), math.elu(b)) + math.log(abs(b)) * p.vector("v")
    return math.maximum(math.tanh(a), math.sigmoid(b) * math.cos(b))


def kernels(machine, dtype):
    if dtype in ("float32", "float64"):
        spec = recurra.Spec(everything, 5, 19, dtype=dtype, zoneout=0.1)
        forward, backward, _ = schedule.training(schedule.inference(spec, training=True))
        variants = [(forward, False), (forward, True), (backward, False)]
    else:
        variants = [
            (schedule.inference(recurra.Spec(everything, 5, 19, weight_dtype=dtype)), False)
        ]
    for one, in_place in variants:
        variant = Variant.of(one, one.passes[0])._replace(in_place=in_place)
        yield time_loop.generate(KernelLayout(one.passes[0].step, one.dtype, machine, variant))


def imports(name, *dtypes):
    isa = hardware.ISAS[name]
    machine = hardware.Hardware(isa, isa.target("linux"))
    runtime = python_entry.generate(machine.target)
    assert compiler.compile_object(str(runtime), isa.target("darwin"))[:4] == b"\xcf\xfa\xed\xfe"
    modules = [runtime, *(module for dtype in dtypes for module in kernels(machine, dtype))]
    objects = [compiler.compile_object(str(module), machine.target) for module in modules]
    return [s.name for data in objects for s in elf.symbols(data) if s.name and not s.section]


def cases():
    """A level with a dot product differs from the one below it only in that."""
    for name, isa in hardware.ISAS.items():
        if isa.byte_dot in ("vnni", "sdot"):
            yield name, "int8"
        else:
            yield name, "float32 float16 int8"
            yield pytest.param(name, "float64 bfloat16", marks=pytest.mark.slow)


@pytest.mark.parametrize(("name", "dtypes"), list(cases()))
def test_objects_import_nothing(name, dtypes):
    command = [sys.executable, __file__, name, *dtypes.split()]
    assert subprocess.check_output(command, text=True) == "[]\n"


if __name__ == "__main__":
    print(imports(*sys.argv[1:]))
