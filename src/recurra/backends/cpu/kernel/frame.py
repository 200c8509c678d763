"""The addressing context of emitted code: base pointers, row count, and this thread's share."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace

from recurra.backends.cpu.kernel.layout import KernelLayout, Place
from recurra.jit.flow import loop, when
from recurra.jit.ir import IrValue, Pointer, at_most, const

Index = IrValue | int
WHOLE = 1 << 32  # shares are fractions of this


@dataclass(frozen=True)
class Frame:
    layout: KernelLayout
    bases: dict[str, Pointer]  # the first record of each space
    rows: IrValue  # records to work on
    share: tuple[IrValue, IrValue] | None  # None: this kernel never splits units
    # Places whose address is an argument, so that one function can serve several.
    passed: dict[Place, Pointer] = field(default_factory=dict)

    def at(self, place: Place, row: Index = 0, vector: Index = 0) -> Pointer:
        base = self.passed.get(place, self.bases[place.space])
        record = base + row * self.layout.strides[place.space]
        offset = 0 if place in self.passed else place.offset
        return record + vector * (place.pitch * self.layout.lanes) + offset

    def at_row(self, row: Index) -> Frame:
        """The frame whose first record is `row`, for a loop along that record."""
        strides = self.layout.strides
        bases = {s: (base + row * strides.get(s, 0)).opaque() for s, base in self.bases.items()}
        return replace(self, bases=bases)

    def own_rows(self) -> tuple[Index, Index]:
        if self.share is None:
            return 0, self.rows
        return (self.rows * self.share[0]) >> 32, (self.rows * self.share[1]) >> 32

    def own_vectors(self, width: int) -> tuple[Index, Index]:
        """This thread's vectors of a value. Every operation of one width gets the same ones."""
        vectors, granule = self.layout.vectors(width), self.layout.granule
        if self.share is None:
            return 0, vectors
        start, stop = (((edge * -(-vectors // granule)) >> 32) * granule for edge in self.share)
        return start, at_most(stop, vectors)

    def clear_padding(
        self, places: Iterable[Place], rows: Sequence[Index], own: tuple[Index, Index]
    ) -> None:
        """Zeroes the padding of those `places` that are in the tape, while they are in the cache.

        The thread whose `own` vectors include the last one does it.
        """
        padding = {p: columns for p in places if (columns := self.layout.tape_padding.get(p))}
        if not padding:
            return
        (start, stop), vectors = own, self.layout.vectors(next(iter(padding.values())).start)
        with nullcontext() if isinstance(stop, int) else when((stop >= vectors) & (stop > start)):
            for place, columns in padding.items():
                size = 1 << len(columns).bit_length() - 1  # two such stores, overlapping, cover it
                zeros = const(self.layout.element.times(size), 0)
                for row, column in itertools.product(rows, {columns.start, columns.stop - size}):
                    (self.at(place, row) + column).store(zeros)


def vector_loop(width: int, lanes: int, start: Index, stop: Index) -> Iterator[tuple[Index, int]]:
    """Writes the loop's body for whole vectors and for a last, partial one: (vector, lanes)."""
    full, rest = divmod(width, lanes)
    if full:
        with loop(start, min(stop, full) if isinstance(stop, int) else at_most(stop, full)) as k:
            yield k, lanes
    if rest and isinstance(stop, int):
        yield full, rest
    elif rest and isinstance(stop, IrValue):
        with when((stop > full) & (stop > start)):
            yield full, rest
