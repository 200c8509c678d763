"""Affine maps between the indices of two arrays.

One map describes a slice, a transpose, a broadcast, a split axis, a diagonal or a convolution's
windows, and two maps in a row are one map.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from recurra.graph.nodes import Shape


class IndexMap(NamedTuple):
    """Takes the source index `i` to the target index `origin + sum(i[k] * steps[k])`."""

    origin: tuple[int, ...]
    steps: tuple[tuple[int, ...], ...]  # for each source axis, a step along each target axis

    @classmethod
    def of_axes(cls, axes: Iterable[int | None], rank: int) -> IndexMap:
        """Each source axis runs along the given one of `rank` target axes, or along none."""
        return cls((0,) * rank, tuple(tuple(int(k == a) for k in range(rank)) for a in axes))

    @classmethod
    def selecting(cls, axes: Sequence[int], rank: int) -> IndexMap:
        """From a source of `rank` axes, to a target that has just the listed ones of them."""
        return cls.of_axes((axes.index(k) if k in axes else None for k in range(rank)), len(axes))

    @classmethod
    @functools.cache
    def identity(cls, rank: int) -> IndexMap:
        return cls.of_axes(range(rank), rank)

    def then(self, other: IndexMap) -> IndexMap:
        """This map, followed by one whose source is this one's target."""
        if other is IndexMap.identity(len(self.origin)):
            return self

        def moved(index: Sequence[int]) -> tuple[int, ...]:
            pairs = [(i, step) for i, step in zip(index, other.steps, strict=True) if i]
            return tuple(sum(i * step[k] for i, step in pairs) for k in range(len(other.origin)))

        origin = tuple(map(sum, zip(other.origin, moved(self.origin), strict=True)))
        return IndexMap(origin, tuple(map(moved, self.steps)))

    def keeping(self, axes: Iterable[int]) -> IndexMap:
        """The map from some of the source's axes, with the others at index 0."""
        return IndexMap(self.origin, tuple(self.steps[k] for k in axes))

    @property
    def moving(self) -> list[int]:
        """The source axes that are not broadcast."""
        return [k for k, step in enumerate(self.steps) if any(step)]

    def bounds(self, shape: Shape) -> list[tuple[int, int]]:
        """The least and the greatest index along each target axis, for a source of `shape`."""
        reach = [[(n - 1) * s for s in step] for n, step in zip(shape, self.steps, strict=True)]
        return [
            (start + sum(min(r[k], 0) for r in reach), start + sum(max(r[k], 0) for r in reach))
            for k, start in enumerate(self.origin)
        ]

    def fits(self, source: Shape, target: Shape) -> bool:
        """Whether it takes every index of `source` to one of `target`."""
        if len(self.steps) != len(source) or {len(target)} != {
            *map(len, (self.origin, *self.steps))
        }:
            return False
        pairs = zip(self.bounds(source), target, strict=True)
        return all(low >= 0 and high < n for (low, high), n in pairs)

    def is_one_to_one(self, shape: Shape) -> bool:
        """True only if no two indices of `shape` meet. It may miss a cunning interleaving."""
        sizes = [high - low + 1 for low, high in self.bounds(shape)]
        flat = [abs(dot(step, row_major(sizes))) for step in self.steps]
        reached = 0
        for stride, n in sorted(zip(flat, shape, strict=True)):
            if stride <= reached:
                return False
            reached += stride * (n - 1)
        return True

    def axis_of(self, source_axis: int) -> int | None:
        """The target axis that runs in step with a source axis, and with no other."""
        step = self.steps[source_axis]
        if sum(map(abs, step)) != 1 or 1 not in step:
            return None
        axis = step.index(1)
        return axis if sum(bool(other[axis]) for other in self.steps) == 1 else None

    def inverse(self) -> IndexMap | None:
        """The way back from a box of the target, if the source is just such a box, reordered."""
        axes = [self.axis_of(k) for k in range(len(self.steps))]
        if None in axes:
            return None
        steps = tuple(tuple(int(a == k) for a in axes) for k in range(len(self.origin)))
        return IndexMap(tuple(-self.origin[a] for a in axes if a is not None), steps)


def dot(index: Sequence[int], strides: Sequence[int]) -> int:
    return sum(i * stride for i, stride in zip(index, strides, strict=True))


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    """The strides of a dense array whose last axis is innermost."""
    return tuple(math.prod(shape[k + 1 :]) for k in range(len(shape)))


def overlap(first: Sequence[tuple[int, int]], second: Sequence[tuple[int, int]]) -> bool:
    """Whether two results of `bounds` have an index in common."""
    return all(a <= d and c <= b for (a, b), (c, d) in zip(first, second, strict=True))
