"""Kernels as text: constants, the hand-written parts, a generated cell, and a skeleton."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from importlib import resources
from typing import NamedTuple

from recurra.cuda.cell import CellWriter, Lines
from recurra.cuda.device import Kernel
from recurra.cuda.geometry import Layout, Precision, Round, Team, map_team, rounds
from recurra.cuda.places import Place, Source
from recurra.cuda.segments import Segment
from recurra.graph.stage import Section
from recurra.graph.trace import Carry

_POSITIONS = "(const Position& at, const Position& turn)"


class Routine(NamedTuple):
    """A kernel, and what its launches must give it."""

    kernel: Kernel
    layout: Layout
    arrays: tuple[Source, ...]


@functools.cache
def handwritten(name: str) -> str:
    return (resources.files("recurra.cuda") / "kernels" / f"{name}.cu").read_text("utf-8")


def records(segment: Segment, precision: Precision) -> Routine:
    """A segment that is hoisted out of the loop, or that lies between two products of a step."""
    one_step, work = segment.section == Section.LOOP, rounds(segment)
    layout = Layout(map_team(precision, [segment], held=1 if one_step else 4), work)
    cell = CellWriter(layout)
    cell.method("run" + _POSITIONS, _straight(cell, segment, work))
    return _routine("records", cell, layout, one_step=one_step)


def stepwise(
    head: Segment, tail: Segment, carries: Sequence[Carry], precision: Precision
) -> Routine:
    head_work, tail_work = rounds(head), rounds(tail)
    layout = Layout(map_team(precision, [head, tail], held=1), head_work + tail_work)
    cell = CellWriter(layout)
    cell.state_methods(carries)
    cell.method("head" + _POSITIONS, _straight(cell, head, head_work))
    cell.method("tail" + _POSITIONS, _straight(cell, tail, tail_work))
    return _routine("stepwise", cell, layout)


def persistent(loop: Segment, carries: Sequence[Carry], team: Team, batch: int = 0) -> Routine:
    """With a `batch`, the kernel serves that one only."""
    *exchanging, last = work = rounds(loop)
    layout = Layout(team, work)
    cell = CellWriter(layout)
    cell.state_methods(carries)
    cell.method("fetch(const Position& at)", cell.fetches(loop.loads, lambda _: "at"))
    # Each value is stored at the first meeting after it is made: the last round's, in the next step.
    lines, meanwhile, stores = cell.arrivals(loop.loads), ["fetch(next);"], dict(loop.stores)
    made = set(loop.loads)
    for one in exchanging:
        made.update(one.nodes)
        due = {place: stores.pop(place) for place in list(stores) if stores[place] in made}
        meanwhile += ["store_late(previous);"] * (one is work[0])
        meanwhile += cell.stores("store", due, lambda _: "at")
        lines += cell.compute(one.nodes) + cell.exchange(one, meanwhile)
        made.update(one.sums, *(stage.nodes for stage in one.products))
        meanwhile = []
    lines += meanwhile + cell.compute(last.nodes)
    late = cell.stores("store", stores, lambda _: "at")
    if not exchanging:
        lines, late = lines + late, []
    cell.method("store_late(const Position& at)", late)
    cell.method("step(const Position& previous, const Position& at, const Position& next)", lines)
    padded = {
        p: v for p, v in loop.stores.items() if p.source.kind == "port" or p.source.zero_padded
    }
    cell.method("clear(const Position& at)", cell.stores("pad", padded, lambda _: "at"))
    return _routine("persistent", cell, layout, batch=batch)


def _straight(cell: CellWriter, segment: Segment, work: list[Round]) -> Lines:
    def position(place: Place) -> str:
        return "turn" if place.source.kind == "turns" else "at"

    def windowed(place: Place) -> str:
        is_port = place.source.kind == "port"
        return f"kept(call, {cell.array(place)}, at)" if is_port else position(place)

    lines = cell.fetches(segment.loads, windowed) + cell.arrivals(segment.loads)
    for one in work:
        lines += cell.compute(one.nodes) + (cell.exchange(one, []) if one.sums else [])
    return lines + cell.stores("deliver", segment.stores, position)


def _routine(
    skeleton: str, cell: CellWriter, layout: Layout, batch: int = 0, one_step: bool = False
) -> Routine:
    team, precision = layout.team, layout.team.precision
    is_cluster, is_grid = team.method == "cluster", team.method == "grid"
    constants = {
        "BLOCKS": team.blocks,
        "THREADS": team.threads,
        "ROWS": team.rows,
        "BATCH": batch,
        "ARRAYS": len(cell.arrays),
        "BOARD_BYTES": layout.board_bytes,
        "SHARED_BYTES": layout.shared_bytes,
        "CLUSTER": is_cluster,
        "GRID": is_grid,
        "ONE_STEP": one_step,
        "TF32": precision.tensor_cores and precision.bytes == 4,
    }
    parts = [
        "".join(f"constexpr int {name} = {int(value)};\n" for name, value in constants.items()),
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
