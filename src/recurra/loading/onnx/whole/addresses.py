"""Turns an array of addresses into views and concatenations.

At fixed shapes, any chain of slices, transposes, gathers and scatters only says where each element
comes from. An address is the number of a source, and an offset among that source's elements.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator

import numpy as np

from recurra.base.checks import Array
from recurra.graph.axes.shaped import Shaped, concat
from recurra.graph.nodes import Shape

SOURCE_SHIFT = 32
OFFSET_MASK = (1 << SOURCE_SHIFT) - 1
_MOST_PIECES = 48  # each becomes a loop of its own


class Scattered(Exception):
    """The addresses have too little pattern: only a table can hold them."""


def of_source(number: int, shape: Shape) -> Array:
    return (np.arange(math.prod(shape), dtype=np.int64) + (number << SOURCE_SHIFT)).reshape(shape)


def assembled(addresses: Array, source: Callable[[int], Shaped]) -> Shaped:
    """The value that the addresses spell, from few evenly strided boxes. It may raise Scattered."""
    return _assembled(addresses, source, iter(range(_MOST_PIECES)))


def _assembled(addresses: Array, source: Callable[[int], Shaped], budget: Iterator[int]) -> Shaped:
    shape = addresses.shape
    runs = [_run_starts(addresses, axis) for axis in range(len(shape))]
    broken = sorted((len(starts), axis) for axis, starts in enumerate(runs) if len(starts) > 1)
    if not broken and (strides := _strides(addresses)) is not None:
        if next(budget, None) is None:
            raise Scattered
        first = int(addresses.flat[0])
        return source(first >> SOURCE_SHIFT).strided(shape, strides, first & OFFSET_MASK)
    for count, axis in broken:
        if (finer := _unfolded(addresses, axis, count)) is not None:
            return _assembled(finer, source, budget).reshape(shape)
    if broken:
        starts = runs[axis := broken[0][1]]
    else:  # the stride along one axis changes along another
        length, axis = min((n, k) for k, n in enumerate(shape) if n > 1)
        starts = list(range(length))
    parts = np.split(addresses, starts[1:], axis)
    return concat([_assembled(part, source, budget) for part in parts], axis)


def _run_starts(addresses: Array, axis: int) -> list[int]:
    """Cuts an axis into runs, within each of which every line has one source and one stride."""
    if (length := addresses.shape[axis]) == 1:
        return [0]
    lines = np.moveaxis(addresses, axis, 0).reshape(length, -1)
    steps = lines[1:] - lines[:-1]
    jumps = (np.abs(steps) > OFFSET_MASK // 2).any(1)
    bends = np.append(False, (steps[1:] != steps[:-1]).any(1))
    starts = [0]
    for k in np.flatnonzero(jumps | bends).tolist():
        if jumps[k] or k > starts[-1]:
            starts.append(k + 1)
    return starts


def _strides(addresses: Array) -> list[int] | None:
    strides = []
    for axis, length in enumerate(addresses.shape):
        steps = addresses.take(min(1, length - 1), axis) - addresses.take(0, axis)
        if steps.min() != steps.max():
            return None
        strides.append(int(steps.min()))
    return strides


def _unfolded(addresses: Array, axis: int, runs: int) -> Array | None:
    """The addresses with an axis cut in two, if a reshape had joined those and left more runs."""
    before, (length, *after) = addresses.shape[:axis], addresses.shape[axis:]
    small = [n for n in range(2, math.isqrt(length) + 1) if length % n == 0]
    best = None
    for inner in sorted({*itertools.chain(small, (length // n for n in small))}):
        finer = addresses.reshape(*before, length // inner, inner, *after)
        if (count := len(_run_starts(finer, axis)) * len(_run_starts(finer, axis + 1))) < runs:
            best, runs = finer, count
        if runs == 1:
            break
    return best
