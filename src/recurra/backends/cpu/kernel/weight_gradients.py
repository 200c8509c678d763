"""Code that adds a chunk's share to a weight's gradient, in the caller's row-major array.

A chunk is summed on its own and then added, which keeps rounding errors small on long sequences.
"""

import functools
import operator
from contextlib import nullcontext
from typing import NamedTuple

from recurra.backends.cpu.kernel import amx, bfloat16
from recurra.backends.cpu.kernel.frame import Frame, Index, vector_loop
from recurra.backends.cpu.kernel.microkernel import Tile
from recurra.backends.cpu.kernel.packing import row_pair, transpose
from recurra.backends.cpu.kernel.weight_formats import TILE
from recurra.graph.nodes import OpNode
from recurra.graph.step import Gradient
from recurra.jit.flow import Variable, loop, table, when
from recurra.jit.ir import I32, I64, IrValue, Pointer, at_most, coerce, const

_SUMS = 4  # independent accumulators of a vector's gradient


def emit_gradient(gradient: Gradient, frame: Frame, target: Pointer) -> None:
    """`target` is the first element of the block that the gradient is for."""
    if gradient.right is None:
        _column_sums(gradient.left, frame, target)
    else:
        stride = frame.layout.parameters[gradient.target.name][1][1]
        on_tiles = frame.layout.gradient_format(gradient).on_tiles
        with amx.configured(frame.layout.level) if on_tiles else nullcontext():
            _outer_products(gradient, frame, target, stride)


def _add(target: Pointer, value: IrValue, valid: int) -> None:
    target.store(target.load(valid) + value.part(0, valid))


def _column_sums(value: OpNode, frame: Frame, target: Pointer) -> None:
    layout, lanes, home = frame.layout, frame.layout.lanes, frame.layout.home[value]
    whole = frame.rows - frame.rows % _SUMS
    for vector, valid in vector_loop(value.width, lanes, *frame.own_vectors(value.width)):
        sums = [Variable(const(layout.element.times(lanes), 0)) for _ in range(_SUMS)]
        with loop(0, whole, _SUMS) as row:
            for k, variable in enumerate(sums):
                variable.add(frame.at(home, row + k, vector).load(lanes))
        with loop(whole, frame.rows) as row:
            sums[0].add(frame.at(home, row, vector).load(lanes))
        _add(
            target + vector * lanes, functools.reduce(operator.add, (s.value for s in sums)), valid
        )


class _Factor(NamedTuple):
    """A factor as bfloat16 words, each of which holds two records. Strides count words."""

    start: Pointer
    term_stride: int
    unit_stride: int
    part_stride: int


def _rounded_factors(gradient: Gradient, frame: Frame) -> tuple[IrValue, _Factor, _Factor]:
    """The number of terms, and this thread's copy of the two factors."""
    layout, lanes, form = frame.layout, frame.layout.lanes, frame.layout.gradient_format(gradient)
    granule = TILE if form.on_tiles else 1
    terms = (frame.rows + (2 * granule - 1)) // (2 * granule) * granule
    own, free, factors = frame.own_vectors(gradient.left.width), frame.bases["operands"], []
    for node, is_left in zip(gradient.factors, (True, False), strict=True):
        copy, home = layout.factor_copy(gradient, node), layout.home[node]
        vectors = own if is_left else (0, layout.vectors(node.width))
        with loop(0, terms) as term, loop(*vectors) as vector:
            column = frame.at(home, 0, vector), layout.strides[home.space]
            low, high = row_pair(*column, term, frame.rows, lanes)
            for k, words in enumerate(bfloat16.words_across(layout.level, low, high, form.parts)):
                (free + (term * copy.stride + vector * lanes + k * copy.span)).store(words)
        factors.append(_Factor(Pointer(free, I32), copy.stride, 1, copy.span))
        free += copy.words
    left, right = factors
    if form.on_tiles:  # which want a unit's terms side by side
        turned = _Factor(Pointer(free, I32), 1, copy.rows, left.part_stride * copy.rows)
        with loop(0, form.parts) as part, loop(*own) as vector, loop(0, terms, TILE) as term:
            unit = part * left.part_stride + vector * TILE
            rows = [left.start + ((term + k) * left.term_stride + unit) for k in range(TILE)]
            transpose(rows, TILE, turned.start + (unit * copy.rows + term), copy.rows)
        left = turned
    return terms, left, right


def _outer_products(gradient: Gradient, frame: Frame, target: Pointer, stride: int) -> None:
    layout, lanes, (left, right) = frame.layout, frame.layout.lanes, gradient.factors
    form = layout.gradient_format(gradient)
    rounded = _rounded_factors(gradient, frame) if form.parts else None
    scalars, vectors = layout.home[left], layout.home[right]
    start, stop = (coerce(I64, edge * lanes) for edge in frame.own_vectors(left.width))
    stop = at_most(stop, left.width)

    def summed(unit: IrValue, height: int, first: Index, columns: range) -> Tile | amx.TileBlock:
        zeros = [const(layout.element.times(lanes), 0)] * len(columns)
        multiply_add = functools.partial(form.multiply_add, layout.level)
        tile: Tile | amx.TileBlock
        if form.on_tiles:
            tile = amx.TileBlock(
                layout.level, height, at_most(stop - unit, height), zeros, multiply_add
            )
        else:
            tile = Tile(height, zeros, multiply_add=multiply_add)
        if not rounded:
            tile.accumulate(
                frame.rows,
                (frame.at(scalars) + unit, layout.strides[scalars.space], 1),
                (frame.at(vectors, 0, first), layout.strides[vectors.space], columns),
            )
            return tile
        terms, a, b = rounded
        lefts, rights = zip(*bfloat16.partial_products(form.parts), strict=True)
        with loop(0, len(lefts)) as k:
            own = a.start + (table(lefts)[k] * a.part_stride + unit * a.unit_stride)
            other = b.start + (table(rights)[k] * b.part_stride + first * lanes)
            tile.accumulate(
                terms, (own, a.term_stride, a.unit_stride), (other, b.term_stride, columns)
            )
        return tile

    def strip(first: Index, width: int) -> None:
        """All own rows of the gradient, for `width` columns from vector `first` on."""
        columns = range(0, width, lanes)
        height = min(lanes, 8 if 8 * len(columns) <= layout.isa.accumulators else 4)
        height = 2 * TILE if form.on_tiles else height
        with loop(start, stop, height) as unit:
            corner = target + unit * stride + first * lanes
            for r in range(height):
                for column in columns[::2]:
                    (corner + (r * stride + column)).prefetch()
            for row, values in summed(unit, height, first, columns).rows():
                may_end = isinstance(row, int) and row >= (left.width % height or height)
                with when(unit + row < stop) if may_end else nullcontext():
                    for column, value in zip(columns, values, strict=True):
                        _add(corner + (row * stride + column), value, min(lanes, width - column))

    # Strips of nearly equal width; only the last can end in a partial vector.
    count = layout.vectors(right.width)
    strips = -(-count // (2 if form.on_tiles else layout.isa.accumulators // 4))
    size, longer = divmod(count, strips)
    edge, last = longer * (size + 1), count - (size if right.width % lanes else 0)
    for begin, end, step in ((0, edge, size + 1), (edge, last, size)):
        if end > begin:
            with loop(begin, end, step) as first:
                strip(first, step * lanes)
    if last < count:
        strip(last, right.width - last * lanes)
