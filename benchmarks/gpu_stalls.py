"""What one step of a persistent CUDA kernel costs at the least, read from its machine code.

The assembler writes into each instruction how many cycles the warp must wait before the next. Their
sum over the time loop leaves out every wait for memory or for other warps, so it is a lower bound,
to hold the planner's estimate against. It needs no GPU, but the package nvidia-cuda-nvdisasm.
"Length" counts the loop's instructions, and "Reads" those that read an array's descriptor.
"""

import itertools
import re
import subprocess
import tempfile
from importlib.metadata import distribution
from typing import NamedTuple

import recurra
from recurra.backends.cuda import compiler
from recurra.backends.cuda.hardware import A100, H100
from recurra.backends.cuda.program import CudaProgram
from recurra.stack import schedule

CELLS = {"LSTM": recurra.cells.LSTM(), "GRU": recurra.cells.GRU()}
CELLS["LayerNorm LSTM"] = recurra.cells.LayerNormLSTM()
CASES = [  # the GPU, the cell, the precision, the hidden size and the batch
    *((H100, "LSTM", "float16", hidden, 16) for hidden in (64, 128, 256, 512, 1024)),
    (H100, "LSTM", "float16", 256, 64),
    (H100, "LSTM", "tf32", 256, 16),
    (H100, "LSTM", "float32", 256, 16),
    (H100, "GRU", "float16", 256, 16),
    (H100, "LayerNorm LSTM", "float16", 256, 16),
    (A100, "LSTM", "float16", 256, 16),
]
DESCRIPTOR = re.compile(r"c\[0x0\]\[U?R")  # an argument that is indexed by the pass
_INSTRUCTION = re.compile(
    r"^(\.L_x_\d+):|/\*[0-9a-f]{4,}\*/\s+(.*?) ?;\s+/\* \w+ \*/\s+/\* (\w+) \*/", re.MULTILINE
)


class Instruction(NamedTuple):
    text: str
    stall: int
    target: int | None  # of a branch


def disassembled(cubin):
    tool = distribution("nvidia-cuda-nvdisasm").locate_file("nvidia/cu13/bin/nvdisasm")
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        text = subprocess.check_output([tool, "-c", "-hex", file.name], text=True)
    labels, found = {}, []
    for label, instruction, high_word in _INSTRUCTION.findall(text):
        if label:
            labels[label] = len(found)
        else:
            found.append((instruction, int(high_word, 16) >> 41 & 15))
    branches = (re.search(r"BRA.*(\.L_x_\d+)", text) for text, _ in found)
    pairs = zip(found, branches, strict=True)
    return [Instruction(*each, branch and labels[branch[1]]) for each, branch in pairs]


def time_loop(code):
    """The smallest loop around a whole step. An inner loop counts once, and a spin not at all."""
    end = next(k for k, each in enumerate(code) if each.text == "EXIT")
    loops = [range(i.target, k + 1) for k, i in enumerate(code[:end]) if (i.target or end) <= k]

    def is_step(loop):
        return all(any(name in code[k].text for k in loop) for name in ("BAR.", "STG", "LDS"))

    loop = min(filter(is_step, loops), key=len)
    skips = [range(k + 1, code[k].target) for k in loop if code[k].target]
    spins = {
        k
        for clock in loop
        if "SR_CLOCK" in code[clock].text
        for k in min((skip for skip in skips if clock in skip), key=len)
    }
    return [code[k] for k in loop if k not in spins]


def main():
    print("| GPU | Cell | Hidden | Batch | Pass | Plan | Length | Reads | Stalls | Estimate |")
    print("|---" * 10 + "|")
    for (gpu, cell, precision, hidden, batch), backward in itertools.product(CASES, (False, True)):
        inference = schedule.inference(recurra.Spec(CELLS[cell], hidden, hidden))
        which = schedule.training(inference).backward if backward else inference
        program = CudaProgram(which, precision, gpu, "persistent_static")
        (plan,) = program.plans(batch)
        (kernel,) = (each for each in program.kernels(batch) if "persistent" in each.label)
        loop = time_loop(disassembled(compiler.cubin(kernel, gpu.capability)))
        team = plan.team
        row = [
            *(
                gpu.name,
                f"{cell} {precision}",
                hidden,
                batch,
                "backward" if backward else "forward",
            ),
            f"{plan.method} {team.blocks} x {team.threads}, {team.rows} rows",
            len(loop),
            sum(bool(DESCRIPTOR.search(each.text)) for each in loop),
            sum(each.stall for each in loop),
            round(plan.cycles),
        ]
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


if __name__ == "__main__":
    main()
