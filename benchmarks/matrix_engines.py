"""Times this processor's bfloat16 and AMX products against float32 and against PyTorch's autocast.

    python benchmarks/matrix_engines.py [--threads 1] [--seconds 0.3]

It runs every such level that the processor has, proven or not. Floats are packed at each call, as
under PyTorch, and int8 ahead. A figure is the speed-up over the first column of its row.
"""

import argparse
import sys
from dataclasses import replace

import numpy as np
import torch

import recurra
from recurra.backends.cpu import hardware
from recurra.backends.cpu.program import CpuProgram
from recurra.base.threads import Threads
from recurra.base.timing import in_turns
from recurra.stack import schedule

SHAPES = (  # the cell, its input and hidden sizes, steps, rows
    ("LSTM", 256, 256, 160, 1),
    ("LSTM", 256, 256, 50, 4),
    ("LSTM", 32, 64, 96, 64),
    ("GRU", 40, 128, 100, 32),
    ("LSTM", 256, 256, 50, 32),
    ("LSTM", 512, 512, 25, 32),
    ("GRU", 512, 512, 25, 64),
)


def ours(isa, spec, x, threads, training=False):
    machine = hardware.host()._replace(isa=isa, target=isa.target())
    weights = recurra.train.initial_weights(replace(spec, weight_dtype=None), seed=0)
    extent, plain = schedule.Extent(*x.shape[:2]), schedule.inference(spec)
    y = np.empty((*x.shape[:2], spec.output_size), np.float32)
    if not training:
        program = CpuProgram(plain, machine)
        given = program.pack(weights) if spec.weight_dtype else weights
        return lambda: program.run(extent, {"x": x, "y": y}, given, None, Threads(threads))
    forward, backward = (CpuProgram(one, machine) for one in schedule.training(plain)[:2])
    tape, dx = np.empty(forward.tape_size(extent), np.float32), np.empty_like(x)
    gradients = {name: np.zeros_like(array) for name, array in weights.items()}

    def step():
        forward.run(extent, {"x": x, "y": y, "tape": tape}, weights, None, Threads(threads))
        backward.run(
            extent, {"d:y": y, "d:x": dx, "tape": tape}, weights, gradients, Threads(threads)
        )

    return step


def stock(module, x, training):
    x = torch.from_numpy(x).requires_grad_(training)

    def step():
        with torch.set_grad_enabled(training), torch.autocast("cpu", torch.bfloat16):
            y, _ = module(x)
        if training:
            torch.autograd.grad(y, [x, *module.parameters()], y.detach())

    return step


def tasks(engines, kind, inputs, hidden, steps, rows, threads):
    """For each task, the calls to compare."""
    base = next(isa for isa in hardware.runnable() if not isa.bfloat16_dot)
    spec = recurra.Spec(getattr(recurra.cells, kind)(), inputs, hidden)
    x = np.random.default_rng(0).standard_normal((steps, rows, inputs), np.float32)
    tiles = [isa for isa in engines if isa.has_tiles]
    floats = {"float32": (base, "highest")}
    floats |= {f"{isa.name} medium": (isa, "medium") for isa in engines}
    for isa in tiles:
        floats |= {
            "high": (isa, "high"),
            "six products": (isa._replace(splits_float32=True), "highest"),
        }
    for training in False, True:
        calls = {
            name: ours(isa, replace(spec, matmul_precision=precision), x, threads, training)
            for name, (isa, precision) in floats.items()
        }
        calls["PyTorch autocast"] = stock(getattr(torch.nn, kind)(inputs, hidden), x, training)
        yield "train" if training else "infer", calls
    calls = {
        f"{isa.name} {precision}": ours(
            isa, replace(spec, weight_dtype="int8", matmul_precision=precision), x, threads
        )
        for isa in (base, *tiles)
        for precision in ("highest", "medium")
    }
    yield "int8", calls


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=0.3, help="for each figure")
    arguments = parser.parse_args()
    engines = [isa for isa in hardware.supported() if isa.bfloat16_dot and hardware.permitted(isa)]
    if not engines:
        sys.exit("this process has no bfloat16 instruction, so only their twins can be tested here")
    print(
        f"{hardware.host().name} runs the instructions of", ", ".join(isa.name for isa in engines)
    )
    torch.set_num_threads(arguments.threads)
    for shape in SHAPES:
        for task, calls in tasks(engines, *shape, arguments.threads):
            (first, base), *rest = in_turns(calls, arguments.seconds).items()
            gains = ", ".join(f"{name} {base / seconds:.2f}x" for name, seconds in rest)
            label = "{} {}>{}, {}x{}".format(*shape)
            print(f"{label:22}{task:6}{first} {base * 1e3:.2f} ms, {gains}", flush=True)


if __name__ == "__main__":
    main()
