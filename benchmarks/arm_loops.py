"""Estimates the Arm product loops with llvm-mca: `python benchmarks/arm_loops.py`.

It needs no Arm processor. The figures are multiply-adds a cycle with every load in the L1 cache,
for the innermost loops of an LSTM's two products.
"""

import argparse
import re
import subprocess
from typing import NamedTuple

import recurra
from recurra.backends.cpu.hardware import ISAS, Hardware
from recurra.backends.cpu.kernel import time_loop
from recurra.backends.cpu.kernel.layout import KernelLayout, Variant
from recurra.jit import compiler
from recurra.stack import schedule

CORES = ("neoverse-n1", "neoverse-v2")
ITERATIONS = 200
# The multiply-adds in one instruction, by the kind of loop that it marks.
MULTIPLIES = {
    "float": (r"fmla", 4),
    "sdot": (r"sdot", 16),
    "bytes": (r"(smull|smlal)2?\tv\d+\.8h", 8),
    "shorts": (r"(smull|smlal)2?\tv\d+\.4s", 4),
}
CASES = {  # the level, the weights' type, the size of the L2 cache, and the loops to show
    "float32": ("neon", None, 1 << 20, "float"),
    "float16, within L2": ("neon", "float16", 1 << 20, "float"),
    "float16, beyond L2": ("neon", "float16", 0, "float"),
    "bfloat16, beyond L2": ("neon", "bfloat16", 0, "float"),
    "int8 with sdot": ("neon-dot", "int8", 0, "sdot"),
    "int8 without": ("neon", "int8", 0, "bytes"),
    "int8's input product, within L2": ("neon", "int8", 1 << 20, "float"),
    "int8's input product, beyond L2": ("neon", "int8", 0, "shorts"),
}


class Loop(NamedTuple):
    text: str
    multiply_adds: int
    weight_vectors: int

    @property
    def stack_references(self):
        return self.text.count("[sp")

    def rate(self, core, mca):
        command = [mca, "-mtriple=aarch64", f"-mcpu={core}", f"-iterations={ITERATIONS}"]
        report = subprocess.check_output(command, input=self.text, text=True)
        return ITERATIONS * self.multiply_adds / int(re.search(r"Total Cycles: +(\d+)", report)[1])


def product_loops(level, weight_dtype, l2_bytes, kind, size=80):
    """The innermost loops that multiply with instructions of this kind, and store nothing."""
    isa = ISAS[level]
    run = schedule.inference(
        recurra.Spec(recurra.cells.LSTM(), size, size, weight_dtype=weight_dtype)
    )
    machine, one = Hardware(isa, isa.target("linux"), l2_bytes), run.passes[0]
    module = time_loop.generate(KernelLayout(one.step, run.dtype, machine, Variant.of(run, one)))
    assembly, (pattern, count) = (
        compiler.compile_assembly(str(module), machine.target),
        MULTIPLIES[kind],
    )
    for found in re.finditer(r"^(\.LBB\w+):.*\n(\t.*\n)*?\t(b\.\w+|cbn?z).*\1\n", assembly, re.M):
        text = found[0]
        if (multiplies := len(re.findall(pattern, text))) and not re.search(r"\tst.*\[x", text):
            vectors = len(re.findall(r"ldu?r\t[qd]", text)) + 2 * len(
                re.findall(r"ldp\t[qd]", text)
            )
            yield Loop(text, multiplies * count, vectors)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mca", default="llvm-mca-19")
    mca = parser.parse_args().mca
    print(f"{'':32} tallest tile: N1    V2   one row: N1    V2   stack references")
    for name, case in CASES.items():
        loops = list(product_loops(*case))
        tile = max(loops, key=lambda loop: loop.multiply_adds)
        row = min(
            loops, key=lambda loop: (loop.multiply_adds // loop.weight_vectors, -len(loop.text))
        )
        rates = [loop.rate(core, mca) for loop in (tile, row) for core in CORES]
        spills = sum(loop.stack_references for loop in loops)
        print("{:32} {:16.1f} {:5.1f} {:13.1f} {:5.1f} {:18}".format(name, *rates, spills))


if __name__ == "__main__":
    main()
