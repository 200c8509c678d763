"""Planning: pure functions from a problem and a description of the hardware to decisions."""

import math
from typing import NamedTuple

from recurra.cpu.abi import GROUP_ROWS, Split
from recurra.cpu.hardware import Hardware, Isa

# Work is counted in multiply-adds at the full rate: some 40 to the nanosecond.
_WORK_PER_THREAD = 100_000  # below this, a thread costs more to call on than it saves
_WORK_PER_BARRIER = 100_000  # the least that a thread should do in a step that ends in a barrier
_WORK_WITH_GIL = 1_000_000
_WORK_PER_RETURN = 4_000_000_000  # Python gets to see Ctrl-C this often
_ROWS_AT_FULL_RATE = 3  # a product with fewer rows waits for its weights
_SPLIT_WEIGHTS = 60_000  # a step with fewer weights is never split by units
_L3_PER_L2 = 32  # roughly; a virtual machine does not tell how much of the L3 is ours
IN_PLACE_STEPS = 8  # up to so many steps of rows, packing live weights costs more than it saves


class Problem(NamedTuple):
    """What planning needs to know of a schedule. Figures are those of its largest pass."""

    passes: int
    siblings: int  # passes to a layer
    independent: bool  # they write to different memory
    work: int  # for one step of one row
    recurrent_work: int  # the part of it inside the time loop
    weight_bytes: int
    splittable: bool


class Plan(NamedTuple):
    threads: int
    split: Split
    slices: int
    releases_gil: bool
    steps_per_return: int  # 0: the call is short enough to run in one piece
    turns: int


def splittable(weights: int) -> bool:
    return weights >= _SPLIT_WEIGHTS


def panel_width(vectors: int, isa: Isa) -> int:
    """The best width among those that pad the product by at most a twelfth."""
    return next(w for w in isa.panel_widths if 12 * (-vectors % w) <= vectors)


def tile_height(width: int, isa: Isa) -> int:
    return min(isa.accumulators // width, 8)


def plan(
    problem: Problem, hardware: Hardware, steps: int, batch: int, threads: int, slices: int = 0
) -> Plan:
    """A backward run gives the `slices` that its forward run chose."""
    rows = max(batch, _ROWS_AT_FULL_RATE)
    layer_work = steps * rows * problem.work * problem.siblings
    threads = max(1, min(threads, layer_work // _WORK_PER_THREAD))
    siblings = problem.siblings if problem.independent else 1
    wanted = threads // math.gcd(threads, siblings)

    # Threads that split units each keep a part of the weights in their cache, and use whole tiles.
    step_work = problem.recurrent_work if steps > 1 else problem.work
    team = min(threads, min(rows, GROUP_ROWS) * step_work // _WORK_PER_BARRIER)
    cached = problem.weight_bytes <= hardware.l2_bytes
    in_l3 = problem.weight_bytes <= _L3_PER_L2 * hardware.l2_bytes
    rows_suffice = wanted == 1 or batch >= wanted * (
        4 if cached else 8 if in_l3 else GROUP_ROWS // 2
    )
    if problem.splittable and team > 1 and not (slices > 1 or (rows_suffice and not slices)):
        split, threads, slices = Split.UNITS, team, 1
    else:
        slices = slices or max(1, min(wanted, batch if cached else batch // 2))
        split = Split.PASSES if siblings > 1 else Split.ROWS
        threads = min(threads, slices * siblings)

    work = steps * rows * problem.work * problem.passes
    steps_per_return, turns = 0, 1
    if work > _WORK_PER_RETURN:
        steps_per_return = max(1, _WORK_PER_RETURN // (rows * problem.work * problem.siblings))
        turns = -(-rows * problem.work * problem.siblings // _WORK_PER_RETURN)
    return Plan(threads, split, slices, work > _WORK_WITH_GIL, steps_per_return, turns)
