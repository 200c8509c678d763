"""Kernels as text: constants, the hand-written parts, a generated cell, and a skeleton."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from importlib import resources
from typing import NamedTuple

from recurra.backends.cuda.cell import CellWriter, Lines
from recurra.backends.cuda.device import Kernel
from recurra.backends.cuda.geometry import (
    BlockTeam,
    ExchangeLayout,
    Precision,
    Round,
    elementwise_team,
    rounds,
)
from recurra.backends.cuda.places import Location, Source
from recurra.backends.cuda.segments import Segment
from recurra.graph.nodes import OpNode
from recurra.graph.stage import Section
from recurra.graph.trace import Carry

_POSITIONS = "(const Position& at, const Position& turn)"


class Routine(NamedTuple):
    """A kernel, with the memory layout and the arrays that a launch of it needs."""

    kernel: Kernel
    layout: ExchangeLayout
    arrays: tuple[Source, ...]


@functools.cache
def handwritten(name: str) -> str:
    return (resources.files("recurra.backends.cuda") / "kernels" / f"{name}.cu").read_text("utf-8")


def all_handwritten() -> list[str]:
    folder = resources.files("recurra.backends.cuda") / "kernels"
    names = sorted(file.name for file in folder.iterdir() if file.name.endswith(".cu"))
    return [handwritten(name.removesuffix(".cu")) for name in names]


def records(segment: Segment, precision: Precision) -> Routine:
    """A segment that is hoisted out of the loop, or that lies between two products of a step."""
    one_step, work = segment.section == Section.LOOP, rounds(segment)
    layout = ExchangeLayout(elementwise_team(precision, [segment], held=1 if one_step else 4), work)
    cell = CellWriter(layout)
    cell.method("run" + _POSITIONS, _straight(cell, segment, work))
    return _routine("records", cell, layout, one_step=one_step)


def stepwise(
    head: Segment, tail: Segment, carries: Sequence[Carry], precision: Precision
) -> Routine:
    head_work, tail_work = rounds(head), rounds(tail)
    layout = ExchangeLayout(
        elementwise_team(precision, [head, tail], held=1), head_work + tail_work
    )
    cell = CellWriter(layout)
    cell.state_methods(carries)
    cell.method("head" + _POSITIONS, _straight(cell, head, head_work))
    cell.method("tail" + _POSITIONS, _straight(cell, tail, tail_work))
    return _routine("stepwise", cell, layout)


def persistent(loop: Segment, carries: Sequence[Carry], team: BlockTeam, batch: int = 0) -> Routine:
    """The whole time loop as one kernel. With a `batch`, it is specialised for that size."""
    *exchanging, last = work = rounds(loop)
    layout = ExchangeLayout(team, work)
    cell = CellWriter(layout, persistent=True)
    cell.state_methods(carries)
    cell.method("fetch(const Position& at)", cell.fetches(loop.loads))
    # A value is stored at the first barrier after it is made, which may be in the next step.
    lines, made, stores = cell.arrivals(loop.loads), set(loop.loads), dict(loop.stores)
    meanwhile = ["fetch(clock.next);", "clock.look_ahead();", "store_late(clock.previous);"]
    for one in exchanging:
        made.update(one.nodes)
        meanwhile += cell.stores(_take(stores, made))
        lines += cell.compute(one.nodes) + cell.exchange(one, meanwhile)
        made.update(one.sums, *(stage.nodes for stage in one.products))
        meanwhile = []
    lines += meanwhile + cell.compute(last.nodes) + ([] if exchanging else cell.stores(stores))
    cell.method("store_late(const Position& at)", cell.stores(stores) if exchanging else [])
    cell.method("step(Clock& clock, const Position& at)", lines)
    cell.method("clear(const Position& at)", cell.pads(loop.stores))
    return _routine("persistent", cell, layout, batch=batch)


def _straight(cell: CellWriter, segment: Segment, work: list[Round]) -> Lines:
    """Loads come late and stores early, as a row with sums may be very wide for one block."""
    lines, loads, stores = [], dict(segment.loads), dict(segment.stores)
    made: set[OpNode] = set()
    for one in work:
        used = {a for node in (*one.nodes, *one.sums) for a in node.args}
        due = {node: loads.pop(node) for node in list(loads) if node in used or one is work[-1]}
        made.update(due, one.nodes)
        lines += cell.fetches(due) + cell.arrivals(due) + cell.compute(one.nodes)
        lines += cell.stores(_take(stores, made))
        lines += cell.exchange(one, []) if one.sums else []
        made.update(one.sums)
    return lines


def _take(stores: dict[Location, OpNode], made: set[OpNode]) -> dict[Location, OpNode]:
    """Removes and returns the stores whose values are there."""
    return {place: stores.pop(place) for place in list(stores) if stores[place] in made}


def _routine(
    skeleton: str, cell: CellWriter, layout: ExchangeLayout, batch: int = 0, one_step: bool = False
) -> Routine:
    team, precision = layout.team, layout.team.precision
    is_cluster, is_grid = team.method == "cluster", team.method == "grid"
    constants = {
        "BLOCKS": team.blocks,
        "THREADS": team.threads,
        "ROWS": team.rows,
        "BATCH": batch,
        "ARRAYS": len(cell.arrays),
        "BUFFER_BYTES": layout.buffer_bytes,
        "SHARED_BYTES": layout.shared_bytes,
        "CLUSTER": is_cluster,
        "GRID": is_grid,
        "ONE_STEP": one_step,
        "TF32": precision.is_tf32,
    }
    parts = [
        *(f"[[maybe_unused]] constexpr int {name} = {int(n)};" for name, n in constants.items()),
        handwritten("shim"),
        f"using Data = {precision.type};\n",
        *map(handwritten, ("arguments", "values", "team", "product")),
        cell.text(),
        handwritten(skeleton),
    ]
    label = f"{skeleton} kernel ({team.method}, {precision.dtype})"
    cluster = team.blocks if is_cluster else 1
    kernel = Kernel(label, "\n".join(parts), team.threads, layout.shared_bytes, cluster, is_grid)
    return Routine(kernel, layout, tuple(cell.arrays))
