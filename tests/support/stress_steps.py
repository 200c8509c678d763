"""The stress run's random steps with axes, on the CPU back end, against PyTorch's float64 loop.

Rows are independent. So the loop runs once for each of a few sequences, and each case is a batch
of those: that makes a case cost little more than its native calls.
"""

import itertools
import math
import random
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch

from guards import REGION, Guard, strided
from levels import LEVELS
from random_steps import RandomStep
from recurra.backends.cpu.scan import launch, tiling
from recurra.backends.cpu.scan.program import CpuScan
from recurra.backends.scan_interface import Sweep
from recurra.base.threads import Threads
from recurra.graph.axes import functions
from recurra.graph.axes.free_axes import free_axes
from recurra.graph.operations import Op

SHORT, LONG = (0, 1, 2, 3, 5), (19, 35)  # the sequences' lengths
TILE_BYTES = 256  # in place of 16 KiB, so that small states are tiled


class SharedWeights(RandomStep):
    """Half of its products use a matrix that another has used, either way round."""

    def product(self, i, x, axis):
        matrices = [
            (j, shape[0] != x.shape[-1])
            for j, (name, _) in enumerate(self.rules)
            if name in self.leaves and self.leaves[name][0] is Op.VECTOR
            if len(shape := self.leaves[name][1]) == 2 and x.shape[-1] in shape
            if x.node.width // x.shape[-1] * max(shape) <= self.most
        ]
        if not matrices or self.random.random() < 0.3:
            return super().product(i, x, axis)
        j, flipped = self.random.choice(matrices)
        if flipped:
            j = self.add(self.values[j].permute([1, 0]), lambda a: a.mT, j)
        y = self.add(functions.matmul(x, self.values[j]), torch.matmul, i, j)
        return self.unary("atan", y)


def tiled_step(draw):
    """A step of some size whose state has a free axis."""
    while True:
        step = SharedWeights(draw.getrandbits(32), 1500)
        state = step.values[step.states[0]].node
        if state.width > TILE_BYTES // 2 and len(step.recurrence.nodes) > 20:
            moves = {Op.AXIS_SUM, Op.AXIS_MAX, Op.TAKE, Op.PLACE}
            is_free = any(axis.axis_of(state) is not None for axis in free_axes(step.recurrence))
            if is_free and len(moves & {node.op for node in step.recurrence.nodes}) > 1:
                return step


class Sequence(NamedTuple):
    """One row's arrays and results, each by its name."""

    steps: int
    arrays: dict
    gradients: dict
    results: dict
    derivatives: dict


def sequence(step, steps, parameters, normal):
    leading = {Op.INPUT: (steps, 1), Op.STATE: (1,), Op.FIXED: (1,)}
    arrays = {
        name: parameters[name] if op is Op.VECTOR else normal(*leading[op], math.prod(shape))
        for name, (op, shape) in step.leaves.items()
    }
    gradients = {name: normal(steps, 1, y.width) for name, y in step.recurrence.outputs}
    for update in step.recurrence.updates:
        gradients[update.leaf.attr.name] = normal(1, update.leaf.width)
    return Sequence(steps, arrays, gradients, *step.expected(Sweep(steps, 1), arrays, gradients))


class Pool:
    """Sequences side by side, padded to one length, in both directions."""

    def __init__(self, step, rng, dtype, lengths):
        def normal(*shape):
            return (0.7 * rng.standard_normal(shape)).astype(dtype)

        self.parameters = {n: normal(math.prod(shape)) for n, (_, shape) in step.leaves.items()}
        self.lengths = np.array(lengths)
        rows = [sequence(step, steps, self.parameters, normal) for steps in lengths]
        self.parts = {
            (part, reverse): {
                name: self.joined([getattr(row, part)[name] for row in rows], reverse, fill)
                for name in getattr(rows[0], part)
            }
            for part, fill in zip(Sequence._fields[1:], (np.nan, np.nan, 0, 0), strict=True)
            for reverse in (False, True)
        }

    def joined(self, arrays, reverse, fill):
        if arrays[0].ndim < 3:
            return np.stack(arrays)[None, None] if arrays[0].ndim == 1 else np.concatenate(arrays)
        shape = self.lengths.max() + 2, len(arrays), arrays[0].shape[-1]
        whole = np.full(shape, fill, arrays[0].dtype)
        for row, array in enumerate(arrays):
            whole[: len(array), row] = array[:: -1 if reverse else 1, 0]
        return whole

    def batch(self, part, sweep, rows):
        """A parameter has four axes in the pool. It is shared, and its gradient is a sum."""
        found = {}
        for name, array in self.parts[part, sweep.reverse].items():
            if array.ndim == 4:
                found[name] = array[0, 0, 0] if part == "arrays" else array[0, 0, rows].sum(0)
            else:
                found[name] = array[rows] if array.ndim == 2 else array[: sweep.steps, rows]
        return found

    def sweep(self, draw):
        """A sweep, and the sequence in each of its rows."""
        count = draw.randint(1, 9) if draw.random() < 0.9 else draw.randint(0, 70)
        longest = draw.choice(self.lengths if draw.random() < 0.15 else self.lengths[3:-4])
        ragged, reverse = draw.random() < 0.5, draw.random() < 0.3
        fitting = np.flatnonzero(self.lengths <= longest if ragged else self.lengths == longest)
        rows = np.array(draw.choices(fitting, k=count), np.int64)
        steps = int(longest) + ragged * draw.randrange(3)
        return Sweep(steps, count, self.lengths[rows] if ragged else None, reverse), rows


def assert_close(got, expected, tolerance):
    for name, value in got.items():
        right = expected[name]
        assert value.shape == right.shape, name
        error = np.abs(value - right).max(initial=0)
        assert error <= tolerance or error <= tolerance * np.abs(right).max(), (name, error)


def run_step(seed, cases, counts):
    draw = random.Random(seed)
    level, dtype = draw.choice(list(LEVELS)), draw.choice(["float32", "float64", "float64"])
    most, one_step = draw.choice([12, 200, 700, None, None]), draw.random() < 0.25
    step = SharedWeights(draw.getrandbits(32), most) if most else tiled_step(draw)
    wanted = frozenset(name for name in step.recurrence.leaves if draw.random() < 0.8)
    wanted = wanted if draw.random() < 0.65 else None
    print(
        seed,
        level,
        dtype,
        most or "tiled",
        "one step" * one_step,
        wanted and "training",
        flush=True,
    )
    lengths = [*itertools.chain(*zip(SHORT, SHORT, SHORT, strict=True)), *sorted(LONG * 2)]
    pool = Pool(step, np.random.default_rng(seed), dtype, lengths)
    tolerance, guard = 1e-8 if dtype == "float64" else 1e-3, Guard(draw)
    # Small calls are to be divided among threads, and into pieces, as large ones are.
    cycles = {"_THREAD_CYCLES": 1, "_PIECE_CYCLES": draw.choice([1 << 40, 1 << 40, 20_000])}
    with (
        mock.patch.object(tiling, "_STATE_BYTES", tiling._STATE_BYTES if most else TILE_BYTES),
        mock.patch.multiple(launch, **cycles),
        guard.active(),
    ):
        program = CpuScan(step.recurrence, dtype, wanted, one_step, LEVELS[level])
        vectors = [n for n, node in step.recurrence.leaves.items() if node.op is Op.VECTOR]
        prepared = program.prepare({name: pool.parameters[name] for name in vectors})
        for _ in range(cases):
            sweep, rows = pool.sweep(draw)
            while any(8 * math.prod(shape) > REGION for shape in program.tape_shapes(sweep)):
                sweep, rows = pool.sweep(draw)  # each tile copies the states that lack its axes

            def given(part, sweep=sweep, rows=rows):
                arrays = pool.batch(part, sweep, rows)
                return {
                    n: strided(draw, a) if draw.random() < 0.3 else a for n, a in arrays.items()
                }

            arrays, threads = given("arrays"), Threads(draw.choice([1, 1, 1, 2, 3]))
            got, tape = program.forward(sweep, arrays, threads, draw.choice([None, prepared]))
            assert_close(got, pool.batch("results", sweep, rows), tolerance)
            if trains := wanted is not None and draw.random() < 0.6:
                threads = Threads(draw.choice([1, 1, 1, 2, 3]))
                got = program.backward(sweep, arrays, tape, given("gradients"), threads)
                assert_close(got, pool.batch("derivatives", sweep, rows), tolerance)
            counts.update({"cases": 1, "with gradients": trains})
    tiled = program.plan.tiling.count > 1
    counts.update({"steps": 1, "tiled": tiled, "one-step": one_step, "native calls": guard.calls})
