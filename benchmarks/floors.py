"""How far each workload of `recurra bench` is from its floor, on one thread.

    python benchmarks/floors.py [SUITE ...]

The floor is the largest of three times, each measured back to back with the workload:

    arithmetic   the products' operations at the peak rate: twice that for integers, and four
                 times for bytes where one instruction multiplies and adds them
    bandwidth    reading the recurrent weights at each step, and all others once
    latency      the same call with one row, one input and one hidden unit

Training is timed without PyTorch, and its floor has three times the operations.
"""

import ctypes
import functools
import sys
import timeit
from dataclasses import replace

import numpy as np
from rich.console import Console
from rich.table import Table

import recurra
from recurra.backends.cpu import hardware
from recurra.backends.cpu.peak import measure_peak
from recurra.base import memory
from recurra.cli.benchmark.contenders import ours, plain
from recurra.cli.benchmark.job import BenchmarkJob
from recurra.cli.benchmark.workloads import SUITES, Task
from recurra.jit.flow import Module, Variable, loop
from recurra.jit.ir import I32, I64, PTR, Pointer
from recurra.jit.library import JitLibrary
from recurra.stack import weight_dtypes

DEFAULT = ["stream", "sequence", "batch", "ragged", "train", "train-ragged", "drop-in"]
DEFAULT += ["float16", "int8"]
BLOCK = 1024  # bytes


@functools.cache
def reader():
    """Reads blocks to and fro, as kernels do, so that the last ones are still in cache."""
    machine = hardware.host()
    lanes = machine.isa.vector_bytes // 4

    def emit(address, blocks, stride):
        start = Pointer(address, I32)
        sums = [Variable(start.load(lanes)) for _ in range(4)]
        with loop(0, blocks) as block:
            for k in range(BLOCK // 4 // lanes):
                sums[k % 4].add((start.bytes_on(block * stride) + k * lanes).load(lanes))
        start.store(sum(variable.value for variable in sums))

    def generate():
        (module := Module()).define([PTR, I64, I64], emit, export="read")
        return module

    library = JitLibrary(
        "a reader", ("read", machine.isa, BLOCK), machine.target, generate, ["read"]
    )
    return library, ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(library.addresses["read"])


def seconds(run):
    number = max(1, int(2e-4 / timeit.timeit(run, number=1)))
    return min(timeit.repeat(run, number=number, repeat=5)) / number


def bandwidth(size):
    blocks = max(size // BLOCK, 1)
    data, read = memory.aligned("a buffer", blocks * BLOCK), reader()[1]
    data.fill(1)
    first = data.ctypes.data

    def both_ways(count):
        read(first, count, BLOCK)
        read(first + (count - 1) * BLOCK, count, -BLOCK)

    taken = seconds(lambda: both_ways(blocks)) - seconds(lambda: both_ways(1))
    return 2 * blocks * BLOCK / taken if blocks > 32 else np.inf


def floors(job, smallest):
    workload = job.workload
    shapes = weight_dtypes.stored_shapes(replace(job.spec, weight_dtype=workload.weight_dtype))
    matrices = {name: (w.size, shapes[name][1]) for name, w in job.weights.items() if w.ndim == 2}
    sizes = {name: size * dtype.itemsize for name, (size, dtype) in matrices.items()}
    gains = {"int16": 2, "int8": 4 if hardware.host().isa.byte_dot in ("vnni", "sdot") else 2}
    costs = [(1 / gains.get(dtype.name, 1), size) for size, dtype in matrices.values()]
    cost = sum(each * size for each, size in costs) / sum(size for _, size in costs)
    looped = sum(size for name, size in sizes.items() if "_hh" in name)
    resident = sum(sizes.values()) if workload.steps == 1 else sizes["weight_hh_l0"]
    read = looped * (workload.steps - 1) + sum(sizes.values())
    return {
        "arithmetic": job.operations * cost / measure_peak(tries=3),
        "bandwidth": read * (2 if workload.task is Task.TRAIN else 1) / bandwidth(resident),
        "latency": seconds(smallest),
    }


def main():
    recurra.set_num_threads(1)
    table = Table("suite", "shape", "µs", "bound", "times the floor")
    for suite in sys.argv[1:] or DEFAULT:
        for workload in SUITES[suite]:
            job = BenchmarkJob(workload, 1)
            least = replace(workload, input_size=1, hidden_size=1, batch=1, weight_dtype=None)
            prepare = ours(workload).prepare if workload.task is Task.DROP_IN else plain.native
            run, smallest = prepare(job), prepare(BenchmarkJob(replace(least, ragged=False), 1))
            run(), smallest()
            rounds = []
            for _ in range(5):
                taken, (bound, floor) = (
                    seconds(run),
                    max(floors(job, smallest).items(), key=lambda item: item[1]),
                )
                rounds.append((taken / floor, taken, bound))
            ratio, taken, bound = sorted(rounds)[2]
            table.add_row(suite, workload.shape, f"{taken * 1e6:,.1f}", bound, f"{ratio:.2f}")
    Console().print(table)


if __name__ == "__main__":
    main()
