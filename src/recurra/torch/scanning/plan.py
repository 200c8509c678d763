"""From a recording to what a back end runs: finds the rows, and takes them out of the graph."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from recurra.base.limits import MAX_NODES
from recurra.graph.axes import views
from recurra.graph.axes.free_axes import FreeAxis, free_axes
from recurra.graph.axes.index_maps import row_major
from recurra.graph.axes.recurrence import Recurrence, leaf
from recurra.graph.nodes import OpNode, Shape, squeezed
from recurra.graph.operations import Op
from recurra.torch.scanning.loop import RowAxes, first_axes
from recurra.torch.scanning.recording import Operand, Recording, Unsupported
from recurra.torch.scanning.translation import CARRY, Translation, X, Y


class Port(NamedTuple):
    """How a tensor, apart from its time axis, becomes a leaf's array or comes from an output's."""

    op: Op
    shape: Shape  # its own axes, cut as the graph has them
    rows: int | None  # which of those is the rows


@dataclass(frozen=True, eq=False)
class Plan:
    recurrence: Recurrence
    dtype: str
    rows: int
    ports: dict[str, Port]
    operands: dict[int, Operand]
    inert: frozenset[str]  # the leaves that never have a gradient
    row_axes: RowAxes | None  # those of the user's tensors, in a call that names its rows


def planned(recording: Recording, batch: int | None, has_lengths: bool, has_reset: bool) -> Plan:
    """`batch` is the number of rows, if `lengths` or `reset` give it."""
    for old, new in zip(recording.carry, recording.new_carry, strict=True):
        if old.dtype is not new.dtype:
            raise Unsupported(f"changes a carry's dtype from {old.dtype} to {new.dtype}")
    translation = Translation(recording, {})
    if shapes := _finer_shapes(translation):
        translation = Translation(recording, shapes)
    if len(translation.recurrence.nodes) > 8 * MAX_NODES:
        raise Unsupported(f"has more than {8 * MAX_NODES} elementary operations")
    rows, axes = _rows(recording, translation.recurrence, batch), None
    if batch is not None:
        axes = _row_axes(recording, rows, batch)
        if has_reset:
            translation = Translation(recording, shapes, [axis or 0 for axis in axes.carry])
            rows = _rows(recording, translation.recurrence, batch)
        if has_lengths and rows is None and batch > 1:
            raise Unsupported("mixes the rows of the batch, which have lengths of their own")
    recurrence = translation.recurrence
    ports = _ports(recurrence, rows)
    if rows:
        recurrence = rows.resized(1)[0]
        own = [n for name, n in recurrence.leaves.items() if ports[name].op is Op.FIXED]
        fixed = {node: leaf(Op.FIXED, node.attr.name, node.shape) for node in own}
        recurrence = recurrence.mapped(views.rewritten(recurrence.roots, fixed))
    dtype = "float64" if translation.is_double else "float32"
    count, inert = rows.length if rows else 1, frozenset(translation.inert)
    return Plan(recurrence, dtype, count, ports, translation.operands, inert, axes)


def _finer_shapes(translation: Translation) -> dict[str, Shape]:
    """New shapes for the leaves whose axes the step splits, so that heads stay an axis."""
    recurrence = translation.recurrence
    cuts: dict[OpNode, set[int]] = {node: set() for node in recurrence.leaves.values()}
    for update, shape in zip(recurrence.updates, translation.carry_cuts, strict=True):
        cuts[update.leaf] |= set(row_major(shape))
    for node in recurrence.nodes:
        if node.op is Op.VIEW and (base := node.args[0]) in cuts:
            moving = [(node.shape[k], node.attr.steps[k]) for k in node.attr.moving]
            if math.prod(n for n, _ in moving) == base.width:
                strides = row_major(base.shape)
                cuts[base] |= {abs(sum(map(int.__mul__, step, strides))) for _, step in moving}
    shapes = {}
    for node, found in cuts.items():
        edges = list(itertools.pairwise(sorted({1, node.width, *row_major(node.shape), *found})))
        if len(edges) > len(node.shape) and not any(b % a for a, b in edges):
            shapes[node.attr.name] = tuple(b // a for a, b in reversed(edges))
    return shapes


class _Place(NamedTuple):
    """Where a free axis lies in one of the user's tensors."""

    kind: str
    axis: int | None  # None: the tensor lacks it
    is_whole: bool = False  # it is all of that axis, and not one factor


def _places(recording: Recording, free: FreeAxis) -> Iterator[_Place]:
    """One for each leaf of the carry, of x and of y. An x that is not read lacks every axis."""
    recurrence = free.recurrence
    for kind, tensors in (CARRY, recording.carry), (X, recording.x), (Y, recording.y):
        for k, tensor in enumerate(tensors):
            if kind == Y:
                number = [name for name, _ in recurrence.outputs].index(f"{Y}{k}")
                node: OpNode | None = recurrence.outputs[number].value
                at = free.axis_of_root(len(recurrence.updates) + number)
            else:
                node = recurrence.leaves.get(f"{kind}{k}")
                at = free.axis_of(node) if node else None
            if node is None or at is None:
                yield _Place(kind, None)
                continue
            before, shape = math.prod(node.shape[:at]), tensor.shape
            axis = next(a for a in range(len(shape)) if math.prod(shape[: a + 1]) > before)
            yield _Place(kind, axis, shape[axis] == free.length)


def _rows(recording: Recording, recurrence: Recurrence, batch: int | None) -> FreeAxis | None:
    """The free axis that is the batch. Heads and channels are free too, but stay in the graph."""
    best, most = None, (False, 0, 0)
    for free in free_axes(recurrence):
        places = list(_places(recording, free))
        leading = [place.kind for place in places if place.axis == 0 and place.kind != Y]
        if batch is None:
            inputs = [place for place in places if place.kind == X]
            in_every_x = all(
                p.axis is not None or not x.shape for p, x in zip(inputs, recording.x, strict=True)
            )
            fits = CARRY in leading or (X in leading and in_every_x)
        else:
            needed = [p for p in places if p.kind != X or p.axis is not None]  # an x may be shared
            fits = free.length == batch and all(place.is_whole for place in needed)
        score = (
            batch is not None and CARRY in leading,
            len(leading),
            sum(place.axis is not None for place in places),
        )
        if fits and score > most:
            best, most = free, score
    return best


def _row_axes(recording: Recording, rows: FreeAxis | None, batch: int) -> RowAxes:
    parts: Sequence[Sequence[Operand]] = recording.carry, recording.x, recording.y  # type: ignore[assignment]
    if rows is None:
        return RowAxes(*(first_axes([tensor.shape for tensor in part], batch) for part in parts))
    places = list(_places(recording, rows))
    return RowAxes(*([p.axis for p in places if p.kind == kind] for kind in (CARRY, X, Y)))


def _ports(recurrence: Recurrence, rows: FreeAxis | None) -> dict[str, Port]:
    ports = {}
    for name, node in recurrence.leaves.items():
        axis = rows.axis_of(node) if rows else None
        op = Op.FIXED if node.op is Op.VECTOR and axis is not None else node.op
        ports[name] = Port(op, node.shape, axis)
    for k, (name, node) in enumerate(recurrence.outputs, len(recurrence.updates)):
        ports[name] = Port(Op.INPUT, squeezed(node.shape), rows.axis_of_root(k) if rows else None)
    return ports
