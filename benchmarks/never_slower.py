"""Races `accelerate` against stock PyTorch on seeded random calls, and lists those that lose.

    python benchmarks/never_slower.py [--calls 150] [--first 0] [--threads 1 2]

Each result is checked against stock's. It exits with 1 if any call is under 0.85 times stock's
speed. A call that seems to lose is timed again, for longer, since one busy moment can do that.
"""

import argparse
import contextlib
import copy
import math
import random
import statistics
import sys
import warnings
from typing import NamedTuple

import torch
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils._pytree import tree_leaves

import recurra.torch
from recurra.base.timing import in_turns

LEAST = 0.85
HIDDEN = 8, 20, 32, 64, 100, 128, 256, 384, 512, 1024, 2048, 4096
GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
DTYPES = {"float32": 8, "float64": 1, "autocast": 1, "bfloat16": 1, "float16": 0.5}  # their odds
MOST_WORK = 2e9  # multiply-adds in a forward pass, which keeps the whole run to some minutes
MOST_WEIGHTS = 1e8


class Call(NamedTuple):
    cell: str
    module: str  # "layer", or "cell" for one step of nn.LSTMCell or its kin
    input_size: int
    hidden: int
    layers: int
    directions: int
    steps: int
    rows: int
    lengths: str
    dtype: str
    task: str
    threads: int

    @property
    def weights(self):
        upper = (self.layers - 1) * (self.directions + 1) * self.hidden
        depth = self.input_size + self.hidden + upper
        return GATES[self.cell] * self.hidden * depth * self.directions

    def __str__(self):
        name = self.cell + "Cell" * (self.module == "cell")
        return (
            f"{self.task} {'bi-' * (self.directions - 1)}{name} {self.input_size}>{self.hidden}"
            f"x{self.layers}, {self.steps} steps x {self.rows} rows, {self.lengths}, "
            f"{self.dtype}, {self.threads} thread(s)"
        )


def drawn(seed, threads, tasks):
    pick = random.Random(seed)

    def up_to(most):
        return int(most ** pick.random() + 0.5) if pick.random() < 0.75 else 1

    hidden, cell = pick.choice(HIDDEN), pick.choice([*GATES])
    dtype = pick.choices([*DTYPES], DTYPES.values())[0]
    task = pick.choice(tasks)
    # PyTorch's 16-bit products can be a hundred times slower on processors that lack them.
    most = (
        MOST_WORK / {"infer": 1, "train": 3, "penalty": 10}[task] / (1 + 20 * (dtype != "float32"))
    )
    while True:
        sizes = pick.choice([hidden, 16]), hidden
        if pick.random() < 0.15:
            shape = "cell", *sizes, 1, 1, 1, up_to(512), "equal"
        else:
            stack = pick.choice([(1, 1), (1, 1), (2, 1), (1, 2)])
            lengths = pick.choice(["equal", "equal", "uniform", "skewed"])
            shape = "layer", *sizes, *stack, up_to(1000), up_to(512), lengths
        call = Call(cell, *shape, dtype, task, pick.choice(threads))
        records = call.steps * call.rows
        if call.weights <= MOST_WEIGHTS and (records <= 4 or records * call.weights <= most):
            return call


def runners(call):
    """A function for stock, and one for Recurra, that gives the call's results."""
    torch.manual_seed(0)
    dtype = getattr(torch, call.dtype, torch.float32) if call.dtype != "autocast" else torch.float32
    x = torch.randn(call.steps, call.rows, call.input_size, dtype=dtype)
    if call.module == "cell":
        stock, x = getattr(torch.nn, f"{call.cell}Cell")(call.input_size, call.hidden), x[0]
    else:
        options = {"num_layers": call.layers, "bidirectional": call.directions == 2}
        stock = getattr(torch.nn, call.cell)(call.input_size, call.hidden, **options)
    given = x
    if call.lengths != "equal":
        shares = torch.rand(call.rows) ** (1 if call.lengths == "uniform" else 20)
        lengths = (shares / shares.max() * call.steps).ceil().clamp(min=1).long()
        given = pack_padded_sequence(x, lengths, enforce_sorted=False)
        x = given.data
    x.requires_grad_(call.task == "penalty")
    cast = torch.autocast("cpu") if call.dtype == "autocast" else contextlib.nullcontext()

    def runner(module):
        def run():
            with torch.set_grad_enabled(call.task != "infer"), cast:
                y = tree_leaves(module(given))[0]
            if call.task == "infer":
                return y
            loss = y.float().square().sum()
            if call.task == "penalty":
                loss = torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
            return torch.autograd.grad(loss, list(module.parameters()))[0]

        return run

    ours = recurra.torch.accelerate(copy.deepcopy(stock.to(dtype)))
    return {"stock": runner(stock), "recurra": runner(ours)}


def speed_up(call):
    """Stock's time over ours, or None if stock cannot run the call on this processor."""
    torch.set_num_threads(call.threads)
    runs = runners(call)
    try:
        expected = runs["stock"]().double()
    except RuntimeError:
        return None
    error = (runs["recurra"]().double() - expected).norm() / expected.norm()
    if not error <= (1e-3 if call.dtype in ("float32", "float64") else 0.3):
        sys.exit(f"{call}: the results differ by {error:.1e}")
    for seconds in 0.05, 0.5:
        times = in_turns(runs, seconds, rest=0)
        if (ratio := times["stock"] / times["recurra"]) >= LEAST:
            break
    return ratio


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--calls", type=int, default=150)
    parser.add_argument("--first", type=int, default=0, help="the first call's seed")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    tasks = "infer", "train", "penalty"  # the last trains with a gradient penalty
    parser.add_argument("--tasks", nargs="+", choices=tasks, default=tasks[:2])
    parser.add_argument("--all", action="store_true", help="list the calls that win too")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    ratios = []
    for seed in range(options.first, options.first + options.calls):
        if ratio := speed_up(call := drawn(seed, options.threads, options.tasks)):
            ratios.append(ratio)
            if ratio < LEAST or options.all:
                print(f"{ratio:6.2f}x  seed {seed}: {call}", flush=True)
    lost = sum(ratio < LEAST for ratio in ratios)
    mean, worst = statistics.geometric_mean(ratios), min(ratios, default=math.nan)
    print(f"{lost} of {len(ratios)} calls under {LEAST}x; mean {mean:.2f}x, worst {worst:.2f}x")
    sys.exit(lost > 0)


if __name__ == "__main__":
    main()
