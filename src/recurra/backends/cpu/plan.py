"""Planning: pure functions from a problem and a description of the hardware to decisions."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from recurra.backends.cpu.abi import GROUP_ROWS, Split
from recurra.backends.cpu.hardware import Hardware, Isa
from recurra.backends.interface import CannotRun, Choice
from recurra.stack.schedule import Array

# Work is counted in multiply-adds at the full rate: some 40 to the nanosecond.
_WORK_PER_THREAD = 100_000  # below this, a thread costs more to call on than it saves
_WORK_PER_BARRIER = 100_000  # the least that a thread should do in a step that ends in a barrier
_WORK_WITH_GIL = 1_000_000
_WORK_PER_RETURN = 4_000_000_000  # Python gets to see Ctrl-C this often
_ROWS_AT_FULL_RATE = 3  # a product with fewer rows waits for its weights
_STEPS_TO_ROUND = 32  # over which smaller weights make up for their slower packing
_SPLIT_WEIGHTS = 60_000  # a step with fewer weights is never split by units
# For weights of up to so many L2 caches, the rows for which a thread does well to read them all.
# The last stands for the L3: a virtual machine does not tell how much of it is ours.
_ROWS_BY_WEIGHTS = (4, 2), (32, 8)
_THREADS_PER_L3 = 32  # more than so many, each reading all the weights, use up its bandwidth
_IN_PLACE_RECORDS = 8, 64  # the least and the most that `in_place_records` gives


class Problem(NamedTuple):
    """What planning needs to know of a schedule. Figures are those of its largest pass."""

    passes: int
    siblings: int  # passes to a layer
    independent: bool  # they write to different memory
    work: int  # for one step of one row
    recurrent_work: int  # the part of it inside the time loop
    weight_bytes: int
    splittable: bool
    recurrent_bytes: int  # of the weights that the time loop reads


class Plan(NamedTuple):
    threads: int
    split: Split
    slices: int
    releases_gil: bool
    in_pieces: bool  # it is so long that it returns to Python on the way; see `pieces`


class Piece(NamedTuple):
    """Steps that one native call runs, in as many `turns` as it takes to keep each short."""

    start: int
    stop: int
    turns: int


def splittable(weights: int) -> bool:
    return weights >= _SPLIT_WEIGHTS


def waits_for_weights(steps: int, batch: int) -> bool:
    """Whether reading the weights again at each step outweighs both arithmetic and packing."""
    return batch == 1 and steps >= _STEPS_TO_ROUND


def fitted(isa: Isa, row_bytes: list[int], joins: bool) -> Isa:
    """The instruction set with shorter vectors, where those save much padding.

    Maps and products join short vectors into whole registers (`joins`). Weight gradients and
    weights read in place cannot, so for them the saving has to be a third.
    """

    def padded(size: int) -> int:
        return sum(row + -row % size for row in row_bytes)

    most = 7 / 8 if joins else 2 / 3
    while (half := isa.vector_bytes // 2) >= 16 and 0 < padded(half) <= most * padded(2 * half):
        isa = isa._replace(vector_bytes=half, interleave=2 * isa.interleave)
    return isa


def in_place_records(depth: int, lanes: int) -> int:
    """Up to how many steps of rows live weights are better read where they lie than packed.

    Reading in place ends each dot product with a sum across `lanes`, which counts for less the
    greater the products' `depth`.
    """
    return min(max(depth // lanes, _IN_PLACE_RECORDS[0]), _IN_PLACE_RECORDS[1])


def panel_width(vectors: int, isa: Isa) -> int:
    """The best width among those that pad the product by at most a twelfth."""
    return next(w for w in isa.panel_widths if 12 * (-vectors % w) <= vectors)


def tile_height(width: int, accumulators: int) -> int:
    return min(accumulators // width, 8)


def plan(
    problem: Problem,
    hardware: Hardware,
    steps: int,
    batch: int,
    threads: int,
    slices: int = 0,
    algorithm: str = "auto",
) -> Plan:
    """How a call is divided in threads and time. A backward run gives its tape's `slices`."""
    if algorithm.startswith("persistent"):
        if reason := persistence_obstacle(problem, hardware, threads, slices):
            raise CannotRun(f"algorithm={algorithm!r} cannot run on the cpu back end: {reason}")
        division = threads, Split.UNITS, 1
    else:
        problem = problem._replace(splittable=problem.splittable and algorithm == "auto")
        division = _division(problem, hardware, steps, batch, threads, slices)
    work = steps * _step_work(problem, *division[:2], batch) * problem.passes
    return Plan(*division, work > _WORK_WITH_GIL, work > _WORK_PER_RETURN)


def pieces(
    problem: Problem, chosen: Plan, steps: int, batch: int, lengths: Array | None
) -> Iterator[Piece]:
    """Cuts a long call's steps into runs of bounded work. Rows that have ended count for nothing.

    A descending pass takes each run's mirror image, so the bound holds for that too.
    """
    ends = np.sort(lengths) if lengths is not None else None
    start = 0
    while start < steps:
        stop, rows = steps, batch
        # No step has more rows than the one before it, so a run is priced by its earliest.
        while True:
            if ends is not None:
                rows = batch - int(ends.searchsorted(min(start, steps - stop), "right"))
            work = _step_work(problem, chosen.threads, chosen.split, rows) * problem.siblings
            if (stop - start) * work <= _WORK_PER_RETURN or stop - start == 1:
                break
            stop = start + max((stop - start) // 2, _WORK_PER_RETURN // work)
        yield Piece(start, stop, -(-work // _WORK_PER_RETURN))
        start = stop


def _step_work(problem: Problem, threads: int, split: Split, rows: int) -> int:
    work = max(rows, _ROWS_AT_FULL_RATE) * problem.work
    # A forced team may spend nearly all its time at barriers.
    return max(work, (threads - 1) * _WORK_PER_BARRIER) if split == Split.UNITS else work


def persistence_obstacle(
    problem: Problem, hardware: Hardware, threads: int, slices: int = 0
) -> str | None:
    """Why the cores cannot each keep their own units' weights in cache, if they cannot."""
    if slices > 1:
        return "the forward run divided the rows among its threads"
    if problem.recurrent_bytes > (room := threads * hardware.l2_bytes):
        return (
            f"the recurrent weights take {problem.recurrent_bytes >> 10:,} KiB, and the L2 caches "
            f"of {threads} thread(s) hold {room >> 10:,} KiB"
        )
    return None


def _division(
    problem: Problem, hardware: Hardware, steps: int, batch: int, threads: int, slices: int
) -> tuple[int, Split, int]:
    """The threads, what they divide, and the slices of the batch."""
    rows = max(batch, _ROWS_AT_FULL_RATE)
    layer_work = steps * rows * problem.work * problem.siblings
    threads = max(1, min(threads, layer_work // _WORK_PER_THREAD))
    siblings = problem.siblings if problem.independent else 1
    wanted = threads // math.gcd(threads, siblings)

    # Threads that split units each keep a part of the weights in their cache, and use whole tiles.
    step_work = problem.recurrent_work if steps > 1 else problem.work
    team = min(threads, min(rows, GROUP_ROWS) * step_work // _WORK_PER_BARRIER)
    resident = problem.recurrent_bytes if steps > 1 else problem.weight_bytes
    l2_bytes = hardware.l2_share(threads)
    cached = 2 * resident <= l2_bytes
    least_rows = next(
        (rows for size, rows in _ROWS_BY_WEIGHTS if problem.weight_bytes <= size * l2_bytes),
        GROUP_ROWS // 2,
    )
    if cached:  # a team that is too small to use the cores loses even to fewer rows than cores
        rows_suffice = batch >= wanted or batch * siblings >= 2 * team
    else:
        rows_suffice = wanted == 1 or batch >= wanted * least_rows * -(-threads // _THREADS_PER_L3)
    if problem.splittable and team > 1 and not (slices > 1 or (rows_suffice and not slices)):
        return team, Split.UNITS, 1
    slices = slices or max(1, min(wanted, batch if cached else batch // 2))
    return min(threads, slices * siblings), Split.PASSES if siblings > 1 else Split.ROWS, slices


def explained(chosen: Plan, problem: Problem, hardware: Hardware, algorithm: str) -> Choice:
    if chosen.split == Split.UNITS:
        too_large = persistence_obstacle(problem, hardware, chosen.threads)
        reason = f"each of {chosen.threads} thread(s) keeps the same hidden units at every step"
        if too_large:
            return Choice("standard", f"{reason}, but {too_large}")
        return Choice("persistent_static" if algorithm == "auto" else algorithm, reason)
    if chosen.threads == 1:
        return Choice("standard", "one thread does it all: it is small, or only one is allowed")
    shared = "directions and rows" if chosen.split == Split.PASSES else "rows"
    return Choice(
        "standard", f"{chosen.threads} threads divide the {shared}, which needs no barrier"
    )
