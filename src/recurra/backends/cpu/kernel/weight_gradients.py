"""Code that adds a chunk's share to a weight's gradient, in the caller's row-major array.

A chunk is summed on its own and then added, which keeps rounding errors small on long sequences.
"""

import functools
import operator
from contextlib import nullcontext

from recurra.backends.cpu.kernel.frame import Frame, Index, vector_loop
from recurra.backends.cpu.kernel.microkernel import Tile
from recurra.graph.nodes import OpNode
from recurra.graph.step import Gradient
from recurra.jit.flow import Variable, loop, when
from recurra.jit.ir import I64, IrValue, Pointer, at_most, coerce, const

_SUMS = 4  # independent accumulators of a vector's gradient


def emit_gradient(gradient: Gradient, frame: Frame, target: Pointer) -> None:
    """`target` is the first element of the block that the gradient is for."""
    if gradient.right is None:
        _column_sums(gradient.left, frame, target)
    else:
        stride = frame.layout.parameters[gradient.target.name][1][1]
        _outer_products(gradient.left, gradient.right, frame, target, stride)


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


def _outer_products(
    left: OpNode, right: OpNode, frame: Frame, target: Pointer, stride: int
) -> None:
    layout, lanes = frame.layout, frame.layout.lanes
    scalars, vectors = layout.home[left], layout.home[right]
    start, stop = (coerce(I64, edge * lanes) for edge in frame.own_vectors(left.width))
    stop = at_most(stop, left.width)

    def strip(first: Index, width: int) -> None:
        """All own rows of the gradient, for `width` columns from vector `first` on."""
        columns = range(0, width, lanes)
        height = min(lanes, 8 if 8 * len(columns) <= layout.isa.accumulators else 4)
        with loop(start, stop, height) as unit:
            corner = target + unit * stride + first * lanes
            for r in range(height):
                for column in columns[::2]:
                    (corner + (r * stride + column)).prefetch()
            tile = Tile(height, [const(layout.element.times(lanes), 0)] * len(columns))
            tile.accumulate(
                frame.rows,
                (frame.at(scalars) + unit, layout.strides[scalars.space], 1),
                (frame.at(vectors, 0, first), layout.strides[vectors.space], columns),
            )
            for r, values in enumerate(tile.values):
                with (
                    when(unit + r < stop) if r >= (left.width % height or height) else nullcontext()
                ):
                    for column, value in zip(columns, values, strict=True):
                        _add(corner + (r * stride + column), value, min(lanes, width - column))

    # Strips of nearly equal width; only the last can end in a partial vector.
    count = layout.vectors(right.width)
    strips = -(-count // (layout.isa.accumulators // 4))
    size, longer = divmod(count, strips)
    edge, last = longer * (size + 1), count - (size if right.width % lanes else 0)
    for begin, end, step in ((0, edge, size + 1), (edge, last, size)):
        if end > begin:
            with loop(begin, end, step) as first:
                strip(first, step * lanes)
    if last < count:
        strip(last, right.width - last * lanes)
