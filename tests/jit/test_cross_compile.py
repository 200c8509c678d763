"""Every level compiles for its own target and imports nothing.

LLVM ends the process on an instruction that a target lacks, so this file also runs as a script.
"""

import subprocess
import sys

import pytest

import recurra
from recurra import math
from recurra.backends.cpu import hardware
from recurra.backends.cpu.kernel import amx, time_loop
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
    elif dtype in ("high", "medium"):
        spec = recurra.Spec(everything, 33, 47, matmul_precision=dtype)
        variants = [(one, False) for one in schedule.training(schedule.inference(spec))[:2]]
    elif dtype == "bytes":
        spec = recurra.Spec(everything, 33, 47, weight_dtype="int8", matmul_precision="medium")
        variants = [(schedule.inference(spec), False)]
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
        if isa.has_tiles:
            yield name, "high bytes"
        elif isa.bfloat16_dot:
            yield pytest.param(name, "medium", marks=pytest.mark.slow)
        elif isa.byte_dot in ("vnni", "sdot"):
            yield name, "int8"
        else:
            yield name, "float32 float16 int8"
            yield pytest.param(name, "float64 bfloat16", marks=pytest.mark.slow)


@pytest.mark.parametrize(("name", "dtypes"), list(cases()))
def test_objects_import_nothing(name, dtypes):
    command = [sys.executable, __file__, name, *dtypes.split()]
    assert subprocess.check_output(command, text=True) == "[]\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dtype", "instruction"),
    [
        ("amx", "medium", "tdpbf16ps"),
        ("amx", "bytes", "tdpbusd"),
        ("avx512-bf16", "medium", "vdpbf16ps"),
        ("neon-bf16", "medium", "bfdot"),
    ],
)
def test_a_matrix_engine_gets_its_instruction(name, dtype, instruction):
    isa = hardware.ISAS[name]
    for module in kernels(hardware.Hardware(isa, isa.target("linux")), dtype):
        text = compiler.compile_assembly(str(module), isa.target("linux"))
        assert f"\t{instruction}\t" in text
        for function in text.split(".Lfunc_end"):
            uses = "%tmm" in function
            assert ("\tldtilecfg" in function, "\ttilerelease" in function) == (uses, uses)


def test_the_tiles_are_configured_as_16_rows_of_64_bytes():
    sizes, rows = [64, 0] * 8 + [0] * 16, [16] * 8 + [0] * 8
    assert list(amx._CONFIGURATION) == [1, *[0] * 15, *sizes, *rows]


if __name__ == "__main__":
    print(imports(*sys.argv[1:]))
