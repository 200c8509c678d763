"""Cuts a recurrence along its free axes, so that a tile's state stays in the L1 cache."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from recurra.graph.axes.free_axes import FreeAxis, free_axes
from recurra.graph.axes.index_maps import row_major
from recurra.graph.axes.recurrence import Recurrence
from recurra.graph.nodes import OpNode

_STATE_BYTES = 16 << 10  # half of the smallest L1 cache in use
_LEAST_VECTORS = 4  # along the vector axis, to hide the latency of a sum


class Window(NamedTuple):
    """Where a tile's elements lie among those of a whole leaf or output."""

    width: int  # of the whole
    strides: tuple[int, ...]  # along the tile's axes
    tile_strides: tuple[int, ...] = ()  # from tile to tile, along each tiled axis; 0 if it lacks it


@dataclass(frozen=True)
class Tiling:
    tile: Recurrence
    windows: Mapping[str, Window]  # by the names of the leaves and the outputs
    innermost: Mapping[str, int]  # the stride of the axis that a state should have innermost
    counts: tuple[int, ...] = ()  # of tiles along each tiled axis, outermost first

    @property
    def count(self) -> int:
        return math.prod(self.counts)

    def cut(self, axis: FreeAxis, length: int) -> Tiling:
        step = self.tile
        places = {name: axis.axis_of(node) for name, node in step.leaves.items()}
        for number, (name, _) in enumerate(step.outputs, len(step.updates)):
            places[name] = axis.axis_of_root(number)
        windows = {}
        for name, at in places.items():
            width, strides, apart = self.windows[name]
            own = tuple(s for k, s in enumerate(strides) if k != at or length > 1)
            windows[name] = Window(width, own, (*apart, 0 if at is None else strides[at] * length))
        counts = *self.counts, axis.length // length
        return replace(self, tile=axis.resized(length)[0], windows=windows, counts=counts)


def tilings(recurrence: Recurrence, itemsize: int, lanes: int) -> Iterator[Tiling]:
    """One for each axis of the largest state that may be worth having innermost."""
    named = [*recurrence.leaves.items(), *recurrence.outputs]
    windows = {name: Window(node.width, row_major(node.shape)) for name, node in named}
    whole = Tiling(recurrence, windows, {})
    states = [update.leaf for update in recurrence.updates]
    if not states or not (largest := max(states, key=lambda state: state.width)).shape:
        yield whole
        return
    name = largest.attr.name
    if len(largest.shape) == 1 and largest.width * itemsize <= _STATE_BYTES:
        yield whole
        return
    free = _free(whole, largest)
    equals = sum(node.width >= largest.width for node in recurrence.leaves.values())
    for stride, length in zip(windows[name].strides[::-1], largest.shape[::-1], strict=True):
        if stride == 1 or length >= lanes:
            axis = free.get(stride)
            places = {s.attr.name: axis.axis_of(s) if axis else None for s in states}
            inner = {n: windows[n].strides[at] for n, at in places.items() if at is not None}
            inner[name] = stride
            budget = _STATE_BYTES // itemsize // min(equals, 4)
            yield _cut(replace(whole, innermost=inner), name, stride, budget, lanes)


def _free(tiling: Tiling, state: OpNode) -> dict[int, FreeAxis]:
    """A state's free axes, by their strides in the whole state."""
    strides = tiling.windows[state.attr.name].strides
    places = ((axis, axis.axis_of(state)) for axis in free_axes(tiling.tile))
    return {strides[at]: axis for axis, at in places if at is not None}


def _cut(tiling: Tiling, name: str, inner: int, budget: int, lanes: int) -> Tiling:
    for stride in sorted(tiling.windows[name].strides, key=lambda s: (s == inner, -s)):
        state = tiling.tile.leaves[name]
        if state.width <= budget or not (axis := _free(tiling, state).get(stride)):
            continue
        lengths = [n for n in range(1, axis.length + 1) if axis.length % n == 0]
        if stride == inner:
            lengths = [n for n in lengths if n >= _LEAST_VECTORS * lanes] or [axis.length]
            lengths = [n for n in lengths if n % lanes == 0] or lengths
        fitting = [n for n in lengths if state.width // axis.length * n <= budget]
        if (length := max(fitting, default=lengths[0])) < axis.length:
            tiling = tiling.cut(axis, length)
    return tiling
