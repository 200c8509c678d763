"""The micro-kernel on Intel's AMX, whose eight tile registers each hold 16 rows of 16 words.

Four tiles are sums, two hold the left factor and two the right. The right factor is packed as for
the vector instructions, so a tile's row is one term. No emulator runs AMX: where the target lacks
it, each instruction is emitted as its twin in plain IR.
"""

import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from recurra.backends.cpu.hardware import Isa
from recurra.backends.cpu.kernel.frame import Index
from recurra.backends.cpu.kernel.weight_formats import TILE
from recurra.jit.flow import Variable, loop, table
from recurra.jit.ir import I8, I32, I64, VOID, IrValue, Pointer, Type, const, intrinsic, stack

MultiplyAdd = Callable[[IrValue, IrValue, IrValue], IrValue]
_LEFT, _RIGHT = 4, 6  # the first tile of each factor
# Palette 1; then the bytes in a row, and the rows, of each of 16 tiles, of which 8 exist.
_CONFIGURATION = struct.pack("<B15x8H16x8B8x", 1, *[4 * TILE] * 8, *[TILE] * 8)


@contextmanager
def configured(level: Isa) -> Iterator[None]:
    """The host's oneDNN uses the tiles too, so no configuration is assumed or left behind."""
    if level.has_tiles:
        intrinsic(VOID, "x86.ldtilecfg", table(struct.unpack("<8q", _CONFIGURATION)))
    yield
    if level.has_tiles:
        intrinsic(VOID, "x86.tilerelease")


class _Instructions:
    """Strides count words. Integer sums are of unsigned bytes times signed ones."""

    def __init__(self, total: Type) -> None:
        self._dot = "x86.tdpbf16ps" if total.is_float else "x86.tdpbusd"

    def zero(self, tile: int) -> None:
        intrinsic(VOID, "x86.tilezero", const(I8, tile))

    def load(self, tile: int, source: Pointer, stride: int) -> None:
        intrinsic(VOID, "x86.tileloadd64", const(I8, tile), source, const(I64, 4 * stride))

    def store(self, tile: int, target: Pointer, stride: int) -> None:
        intrinsic(VOID, "x86.tilestored64", const(I8, tile), target, const(I64, 4 * stride))

    def dot(self, total: int, left: int, right: int) -> None:
        intrinsic(VOID, self._dot, *(const(I8, tile) for tile in (total, left, right)))


class _Twins:
    """The same instructions, on tiles that lie on the stack."""

    def __init__(self, total: Type, multiply_add: MultiplyAdd) -> None:
        self._total, self._multiply_add = total, multiply_add
        self._tiles = [stack(I32, TILE * TILE) for _ in range(8)]

    def zero(self, tile: int) -> None:
        with loop(0, TILE) as row:
            (self._tiles[tile] + row * TILE).store(const(I32.times(TILE), 0))

    def load(self, tile: int, source: Pointer, stride: int) -> None:
        with loop(0, TILE) as row:
            (self._tiles[tile] + row * TILE).store((source + row * stride).load(TILE))

    def store(self, tile: int, target: Pointer, stride: int) -> None:
        with loop(0, TILE) as row:
            (target + row * stride).store((self._tiles[tile] + row * TILE).load(TILE))

    def dot(self, total: int, left: int, right: int) -> None:
        with loop(0, TILE) as row:
            place = Pointer(self._tiles[total] + row * TILE, self._total)
            sums = Variable(place.load(TILE))
            with loop(0, TILE) as k:
                scalar = self._tiles[left][row * TILE + k].splat(TILE)
                vector = (self._tiles[right] + k * TILE).load(TILE)
                sums.set(self._multiply_add(scalar, vector, sums.value))
            place.store(sums.value)


class TileBlock:
    """A `microkernel.Tile` of 16 or 32 rows and one or two vectors of 16 lanes.

    It reads all `height` rows of the left factor, which may hold anything past the first `valid`.
    Terms come in multiples of 16. Use it only where the tiles are `configured`.
    """

    def __init__(
        self,
        level: Isa,
        height: int,
        valid: IrValue,
        initial: Sequence[IrValue],
        multiply_add: MultiplyAdd,
    ) -> None:
        self._height, self._valid, self._initial = height // TILE, valid, initial
        self._total = total = initial[0].type.times(0)
        self._tiles = _Instructions(total) if level.has_tiles else _Twins(total, multiply_add)
        self._sums = list(itertools.product(range(self._height), range(len(initial))))
        for number in range(len(self._sums)):
            self._tiles.zero(number)

    def accumulate(
        self,
        count: Index,
        scalars: tuple[Pointer, int, int],
        vectors: tuple[Pointer, int, Sequence[int]],
        ahead: Sequence[tuple[Pointer, int]] = (),
    ) -> None:
        """A row's scalars must be contiguous. Prefetching is left to the hardware."""
        (left, _, row_stride), (right, term_stride, columns) = scalars, vectors
        with loop(0, count, TILE) as k:
            for number, (r, c) in enumerate(self._sums):  # each load comes just before its use
                if not c:
                    self._tiles.load(_LEFT + r, left + (k + r * TILE * row_stride), row_stride)
                if not r:
                    self._tiles.load(
                        _RIGHT + c, right + (k * term_stride + columns[c]), term_stride
                    )
                self._tiles.dot(number, _LEFT + r, _RIGHT + c)

    def rows(self) -> Iterator[tuple[Index, list[IrValue]]]:
        width = TILE * len(self._initial)
        sums = stack(self._total, self._height * TILE * width, 4 * TILE)
        for number, (r, c) in enumerate(self._sums):
            self._tiles.store(number, sums + (r * width + c) * TILE, width)
        with loop(0, self._valid) as row:
            starts = (sums + (row * width + column) for column in range(0, width, TILE))
            yield row, [at.load(TILE) + v for at, v in zip(starts, self._initial, strict=True)]
