"""The plans for 8 to 64 cores against a cost model, since none has been timed on so many.

The model's figures are round ones for a server with AVX-512. It shares nothing with the planner.
"""

import itertools
import math
import statistics

import pytest

from recurra.backends.cpu import hardware, plan
from recurra.backends.cpu.abi import Split

ISA = hardware.ISAS["avx512"]
MACHINE = hardware.Hardware(ISA, ISA.target(), l2_bytes=1 << 20)
RATE = 40  # multiply-adds a nanosecond, on one core
# Capacity in bytes, then bytes a nanosecond for one core and for all of them.
L2, L3, MEMORY = (1 << 20, 100, math.inf), (32 << 20, 20, 400), (math.inf, 10, 100)


def lstm(hidden, directions):
    weights, gates = 8 * hidden * hidden, 60 * hidden
    sizes = weights + gates, weights // 2 + gates, 4 * weights, plan.splittable(weights)
    return plan.Problem(directions, directions, True, *sizes, 2 * weights)


def nanoseconds(problem, steps, batch, threads, split, slices):
    team = threads if split == Split.UNITS else 1
    rows = -(-batch // slices)

    def product(records, work, weight_bytes):
        own = weight_bytes / team
        _, alone, together = L2 if own <= L2[0] else L3 if weight_bytes <= L3[0] else MEMORY
        reads = -(-records // 96) * own / min(alone, together / threads)
        return max(records * work / RATE / team, reads)

    step = product(rows, problem.recurrent_work, problem.recurrent_bytes)
    if team > 1:  # a barrier, and then every core fetches the new state
        step += -(-rows // 96) * (1000 + 30 * team) + rows * problem.recurrent_bytes**0.5 / L3[1]
    rest = problem.work - problem.recurrent_work, problem.weight_bytes - problem.recurrent_bytes
    passes = -(-slices * problem.siblings // threads) if split == Split.PASSES else problem.siblings
    start = (threads > 1) * (1500 + 100 * threads)
    return start + passes * (steps * step + product(steps * rows, *rest))


def divisions(problem, hidden, batch, cores):
    for count in range(1, cores + 1):
        if count <= batch:
            yield count, Split.ROWS, count
        if count <= batch and problem.siblings * count <= cores:
            yield problem.siblings * count, Split.PASSES, count
        if problem.splittable and count <= hidden // 16:
            yield count, Split.UNITS, 1


@pytest.mark.parametrize("cores", [8, 16, 32, 64])
def test_plans_are_near_the_models_best(cores):
    ratios = []
    sizes = [16, 64, 128, 256, 512, 1024, 4096], [1, 2], [1, 25, 500], [1, 4, 16, 64, 256, 2048]
    for hidden, directions, steps, batch in itertools.product(*sizes):
        call = (problem := lstm(hidden, directions)), steps, batch
        chosen = plan.plan(problem, MACHINE, steps, batch, cores)[:3]
        best = min(nanoseconds(*call, *each) for each in divisions(problem, hidden, batch, cores))
        ratios.append(nanoseconds(*call, *chosen) / best)
    assert statistics.geometric_mean(ratios) < 1.1 and max(ratios) < 2


def test_hyperthreads_plan_for_half_an_l2_each():
    splits = [
        plan.plan(lstm(160, 1), MACHINE._replace(l2_caches=caches), 100, 2, 2).split
        for caches in (2, 1)
    ]
    assert splits == [Split.ROWS, Split.UNITS]
