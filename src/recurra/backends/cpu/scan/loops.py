"""A planned loop nest, and a rough count of the cycles that it takes."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from recurra.backends.cpu.scan.buffers import Access, Buffer
from recurra.backends.cpu.scan.fusion import Nest, Term
from recurra.graph.operations import Cost, Op

_LATENCY = 4  # cycles, of a multiply-add
# Rough cycles for one vector.
_CHEAP, _SLOW, _LOAD, _STORE, _ACROSS_LANES, _LOOP = 0.4, 5.0, 0.4, 0.8, 4.0, 1.0


class Dynamic(NamedTuple):
    """`factor` times a number that only a call knows."""

    name: str
    factor: int = 1


Amount = int | Dynamic


class Address(NamedTuple):
    """Where an access lies, in elements."""

    buffer: Buffer
    offset: int
    strides: tuple[Amount, ...]  # along each of the loops' axes
    own_strides: tuple[int, ...]  # along each of the buffer's axes


@dataclass(frozen=True)
class Loops:
    """A nest, ready to be written. Its axes are numbered in the loops' order, outermost first."""

    nest: Nest
    extents: tuple[Amount, ...]
    addresses: Mapping[Access, Address]
    reduced: tuple[frozenset[int], ...]  # for each statement; they are the innermost axes
    vector: int  # the axis along which lanes lie
    lanes: int
    unrolled: int | None  # a second axis of the register tile
    tiles: tuple[tuple[int, int], ...]  # (height, vectors); each takes what the earlier ones leave
    cycles: float  # a rough count, for one step of one row
    # A faster form, for calls in which the named numbers have these values.
    special: tuple[Mapping[str, int], Loops] | None = None


def term_cycles(term: Term) -> float:
    if term.op in (Op.SAVED, Op.CONSTANT, Op.COPY):
        return 0
    return _CHEAP if term.op.cost is Cost.CHEAP else _SLOW / 2 if term.op is Op.DIV else _SLOW


def nest_cycles(loops: Loops) -> float:
    sizes = [n if isinstance(n, int) else 1 for n in loops.extents]
    length, (height, width) = sizes[loops.vector], loops.tiles[0]
    sizes[loops.vector] = vectors = -(-length // loops.lanes)
    width = min(width, vectors)

    def moving(access: Access, cycles: float) -> float:
        strides = loops.addresses[access].strides
        if (stride := strides[loops.vector]) != 1:
            return cycles * (1.5 * min(loops.lanes, length) if stride else 1 / width)
        # A strip of a wider value defeats the prefetcher. Invariants are packed strip by strip.
        inner = any(strides[loops.vector + 1 :]) and not access.buffer.is_invariant
        strips = 3 if inner and vectors > width + 1 and not access.buffer.panels else 1
        return cycles * strips * (1 + (length % loops.lanes > 0) / vectors)

    each = sum(map(term_cycles, loops.nest.terms)) + _LOOP / (height * width)
    each += sum(moving(access, _LOAD) for access in loops.nest.reads) / (1 + (height > 1))
    results = 0.0
    for statement, reduced in zip(loops.nest.statements, loops.reduced, strict=True):
        stride = loops.addresses[statement.to].strides[loops.vector]
        store = moving(statement.to, _STORE) if stride or length == 1 else _ACROSS_LANES
        results += store * math.prod(n for axis, n in enumerate(sizes) if axis not in reduced)
        if reduced and loops.vector not in reduced:
            each = max(each, _LATENCY / (height * width))
    return math.prod(sizes) * each + results
