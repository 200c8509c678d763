"""Chooses the method for a layer's time loop, as a pure function of the problem and the GPU.

Times are estimates in cycles, from published rates and latencies and from the stalls in the
kernels' machine code. None has been measured.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from recurra.backends.cuda.geometry import (
    BlockTeam,
    ExchangeLayout,
    Precision,
    Round,
    ceiling,
    elementwise_team,
    rounds,
)
from recurra.backends.cuda.hardware import CLUSTER_SIZES, MAX_REGISTERS, Gpu
from recurra.backends.cuda.segments import Segment
from recurra.graph.operations import Cost, Op

PERSISTENT = ("block", "cluster", "grid")
METHODS = ("stepwise", *PERSISTENT)
_ROWS = (1, 2, 4, 8, 16, 32, 64)
_THREADS = (128, 256)
_BARRIER_CYCLES = {"block": 80, "cluster": 450, "grid": 2200}
# The stalls that the assembler writes into an exchange's code, fitted to benchmarks/gpu_stalls.py
_EXCHANGE_STALLS = {"block": 130, "cluster": 200, "grid": 330}
_LAUNCH_CYCLES = 10_000
_FIXED_REGISTERS = 56  # positions, addresses and what is in flight


class LoopProblem(NamedTuple):
    loop: Segment  # as a persistent kernel would run it
    precision: Precision
    batch: int
    directions: int
    refused: tuple[
        tuple[str, str], ...
    ] = ()  # each method that the driver would not launch, and why


class LoopPlan(NamedTuple):
    method: str
    team: BlockTeam | None  # of a persistent kernel
    cycles: float  # for one step of the whole batch
    refusals: Mapping[str, str]  # for each other method, why not

    def __str__(self) -> str:
        text = self.method
        if team := self.team:
            text += f" ({team.blocks} x {team.threads} threads for each {team.rows} of the rows)"
        return "; ".join([text, *(f"not {name}: {why}" for name, why in self.refusals.items())])


class _Trial(NamedTuple):
    team: BlockTeam
    registers: int
    shared_bytes: int
    cycles: float


def plan(problem: LoopProblem, hardware: Gpu, methods: tuple[str, ...] = METHODS) -> LoopPlan | str:
    """The quickest of `methods` that fits, or else why none does."""
    found = {m: dict(problem.refused).get(m) or _best(problem, hardware, m) for m in METHODS}
    plans = [one for method in methods if isinstance(one := found[method], LoopPlan)]
    if not plans:
        return "; ".join(f"{method}: {found[method]}" for method in methods)
    best = min(plans, key=lambda one: one.cycles)
    refusals = {}
    for method, other in found.items():
        if isinstance(other, str):
            refusals[method] = other
        elif method not in methods:
            refusals[method] = "it fits, but was not asked for"
        elif other is not best:
            refusals[method] = f"estimated to take {other.cycles / best.cycles:.1f} times as long"
    return best._replace(refusals=refusals)


def passes_at_once(team: BlockTeam, hardware: Gpu, directions: int) -> int:
    """A grid's blocks wait for each other, so each needs a multiprocessor of its own."""
    fit = team.method != "grid" or team.blocks * directions <= hardware.multiprocessors
    return directions if fit else 1


def team_limit(team: BlockTeam, hardware: Gpu, passes: int) -> int:
    """The most teams to launch for each direction. They take the batch's tiles in turn."""
    room = hardware.multiprocessors * (1 if team.method == "grid" else 32)
    return max(1, room // (team.blocks * passes))


def _best(problem: LoopProblem, hardware: Gpu, method: str) -> LoopPlan | str:
    if method == "stepwise":
        return LoopPlan(method, None, _stepwise_cycles(problem, hardware), {})
    work = rounds(problem.loop)
    if method == "cluster" and hardware.cluster_blocks < 2:
        if hardware.capability >= 90:
            return "the driver has no room for a cluster"
        return f"clusters need sm_90, and this is sm_{hardware.capability}"
    if method == "grid" and (not hardware.cooperative or hardware.multiprocessors < 2):
        return "the device cannot launch cooperative grids"
    if method != "block" and len(work) == 1:
        return "the units do not depend on each other, so blocks have nothing to exchange"
    trials = [_try(problem, hardware, team, work) for team in teams(problem, hardware, method)]
    light = [trial for trial in trials if trial.registers <= MAX_REGISTERS]
    if not light:
        least = min(trials, key=lambda trial: trial.registers)
        return (
            f"even over {least.team.blocks} x {least.team.threads} threads, the weights and values "
            f"need {least.registers} registers in each, of {MAX_REGISTERS}"
        )
    fitting = [trial for trial in light if trial.shared_bytes <= hardware.shared_bytes]
    if not fitting:
        size = min(trial.shared_bytes for trial in light)
        return f"it needs {size} bytes of shared memory, of {hardware.shared_bytes}"
    best = min(fitting, key=lambda trial: trial.cycles)
    return LoopPlan(method, best.team, best.cycles, {})


def teams(problem: LoopProblem, hardware: Gpu, method: str) -> Iterator[BlockTeam]:
    """The shapes that are worth a try, whether or not they fit."""
    loop = problem.loop
    if method == "block" and len(rounds(loop)) == 1:
        yield elementwise_team(problem.precision, [loop], held=1)
        return
    most = {"block": 1, "cluster": hardware.cluster_blocks, "grid": hardware.multiprocessors}[
        method
    ]
    counts = {1 << k for k in range(method != "block", most.bit_length())}
    if method == "grid":  # counts that leave no tile of the widest value partly empty
        width = max(node.width for node in loop.nodes)
        counts |= {n for run in (8, 16, 32) if 2 <= (n := ceiling(width, run)) <= most}
    heights = [rows for rows in _ROWS if rows < 2 * max(problem.batch, 1)]
    for blocks, threads, rows in itertools.product(sorted(counts), _THREADS, heights):
        yield BlockTeam(problem.precision, method, blocks, threads, rows)


def _try(problem: LoopProblem, hardware: Gpu, team: BlockTeam, work: list[Round]) -> _Trial:
    layout, loop = ExchangeLayout(team, work), problem.loop
    cycles = sum(tiling.cycles(team) for tiling in layout.tilings.values())
    exchange = _EXCHANGE_STALLS[team.method] + _BARRIER_CYCLES[team.method] + 4 * team.blocks
    cycles += (len(work) - 1) * exchange
    if team.method == "cluster":
        shares = sum(region.share for region in layout.regions.values())
        cycles += shares * team.rows * (team.blocks - 1) / 24
    instructions = sum(
        team.held(n.width) * (1 if n.op.cost is Cost.CHEAP else 8) for n in loop.nodes
    )
    instructions += sum(6 * team.held(n.width) for n in (*loop.loads, *loop.stores.values()))
    cycles += instructions * max(team.threads / 128, 2)
    at_once = max(1, hardware.multiprocessors // team.blocks)
    if team.method == "cluster":
        at_once = hardware.clusters[CLUSTER_SIZES.index(team.blocks)]
    waves = max(1, ceiling(ceiling(problem.batch, team.rows) * problem.directions, at_once))
    return _Trial(team, _registers(layout, loop), layout.shared_bytes, cycles * waves)


def _registers(layout: ExchangeLayout, loop: Segment) -> int:
    """An upper estimate: the tests hold it against the compiler's count."""
    team, tilings = layout.team, layout.tilings.values()
    lasting = [
        node for node in loop.nodes if node.op in (Op.STATE, Op.VECTOR, Op.PRODUCT, Op.NOISE)
    ]
    biased = [n for n in (*loop.loads, *loop.nodes) if n.op is Op.PRODUCT and n.attr.bias]
    values = [*lasting, *biased, *loop.loads, *loop.loads, *set(loop.stores.values())]
    in_flight = 2 if team.method == "grid" else 0  # reads from L2 are started early
    columns = {(place.source, node.width) for node, place in loop.loads.items()}
    columns |= {(place.source, node.width) for place, node in loop.stores.items()}
    return (
        _FIXED_REGISTERS
        + 3 * len(columns)
        + sum(team.held(node.width) for node in values)
        + sum(tiling.registers for tiling in tilings)
        + max((4 * t.tiles + t.slabs * in_flight for t in tilings), default=0)
    )


def _stepwise_cycles(problem: LoopProblem, hardware: Gpu) -> float:
    products, precision = problem.loop.products, problem.precision
    weights = sum(n.width * a.width for stage in products for n in stage.nodes for a in n.args)
    rate = 2048 / precision.bytes if precision.tensor_cores else 96  # multiply-adds, each cycle
    busy = weights * (problem.batch / rate + precision.bytes / 16) / hardware.multiprocessors
    launches = max(len(products), 1) + len(products) * problem.directions
    return launches * _LAUNCH_CYCLES + busy * problem.directions
