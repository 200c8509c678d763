"""The micro-kernel of every matrix product: a tile of accumulators that stays in registers.

Each accumulator adds its terms in the order of their index, whatever the tile's shape. So a
result has the same bits in any tile, and with any number of threads. `amx.TileBlock` has the same
methods, and another order: so a product of floats uses one or the other for any number of rows.
"""

from collections.abc import Callable, Iterator, Sequence

from recurra.backends.cpu.abi import LINE
from recurra.backends.cpu.kernel.frame import Index
from recurra.jit.flow import Variable, loop
from recurra.jit.ir import IrValue, Pointer, fma

UNROLL = 4
_TERMS_AHEAD = 8


class Tile:
    """`[row][column]` vectors, which start from the same `initial` in every row."""

    def __init__(
        self,
        height: int,
        initial: Sequence[IrValue],
        widen: Callable[[IrValue], list[IrValue]] = lambda vector: [vector],
        multiply_add: Callable[[IrValue, IrValue, IrValue], IrValue] = fma,
    ) -> None:
        self._widen, self._multiply_add = widen, multiply_add
        self._sums = [[Variable(value) for value in initial] for _ in range(height)]
        self._lanes = initial[0].type.lanes

    @property
    def values(self) -> list[list[IrValue]]:
        return [[variable.value for variable in row] for row in self._sums]

    def rows(self) -> Iterator[tuple[Index, list[IrValue]]]:
        """Writes the caller's loop body for each row: (its number, its sums)."""
        return enumerate(self.values)

    def accumulate(
        self,
        count: Index,
        scalars: tuple[Pointer, int, int],
        vectors: tuple[Pointer, int, Sequence[int]],
        ahead: Sequence[tuple[Pointer, int]] = (),
    ) -> None:
        """Adds, for each `k` below `count`, every row's scalar times every column's vector.

        `scalars` is (address, stride of k, stride of rows), and `vectors` is (address, stride
        of k, offset of each column). Each of `ahead` is (address, elements): so many are
        prefetched into the L2 cache for every `UNROLL` terms.
        """
        scalar_base, scalar_stride, row_stride = scalars
        vector_base, vector_stride, columns = vectors
        scalar_base, vector_base = scalar_base.opaque(), vector_base.opaque()
        ahead = [(address.opaque(), pace) for address, pace in ahead]
        lanes = self._lanes * len(self._sums[0]) // len(columns)  # one load may serve several

        def add_terms(first: Index, terms: int) -> None:
            sums = self.values
            left, right = scalar_base + first * scalar_stride, vector_base + first * vector_stride
            for address, pace in ahead if terms == UNROLL else ():
                for offset in range(0, pace, LINE * 8 // address.element.bits):
                    (address + first * (pace // UNROLL) + offset).prefetch(2)
            for k in range(terms):
                if scalar_stride > 1:  # each term's scalars lie on another cache line
                    (left + (k + _TERMS_AHEAD) * scalar_stride).prefetch()
                loaded = [(right + (k * vector_stride + c)).load(lanes) for c in columns]
                loaded = [vector for load in loaded for vector in self._widen(load)]
                for r, row in enumerate(sums):
                    scalar = left[k * scalar_stride + r * row_stride].splat(self._lanes)
                    row[:] = map(self._multiply_add, [scalar] * len(row), loaded, list(row))
            for variables, row in zip(self._sums, sums, strict=True):
                for variable, value in zip(variables, row, strict=True):
                    variable.set(value)

        # A tile of one row waits for its loads, so unrolling it would only cost compile time.
        unroll = UNROLL if len(self._sums) > 1 else 1
        whole = count - count % unroll
        if not isinstance(whole, int) or whole:
            with loop(0, whole, unroll) as k:
                add_terms(k, unroll)
        if isinstance(count, IrValue):
            with loop(whole, count) as k:
                add_terms(k, 1)
        elif count % unroll:
            add_terms(whole, count % unroll)
