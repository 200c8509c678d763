"""The memory that a tile's values lie in."""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from recurra.backends.cpu.scan.halves import Halves
from recurra.graph.axes.index_maps import IndexMap
from recurra.graph.nodes import Shape

# The lengths that only a call knows. A record is one step of one row.
STEPS, ROWS, RECORDS = "steps", "rows", "records"


class Space(enum.Enum):
    PORT = enum.auto()  # an array of the call
    PACKED = enum.auto()  # made of the parameters ahead of the run, for each tile
    SCRATCH = enum.auto()  # a thread's own


class Panels(NamedTuple):
    """An axis that is stored in strips, so that a product reads its matrix from end to end."""

    axis: int
    width: int
    stride: int  # from one strip to the next


@dataclass(eq=False)
class Buffer:
    """A value's elements: one set, or one for each row, or one for each step of each row.

    A port has all steps and rows. Scratch has those of the group and the chunk that are running.
    """

    space: Space
    shape: Shape
    has_rows: bool
    has_steps: bool = False
    strides: tuple[int, ...] | None = None  # None: the first nest to write it will choose
    port: str = ""
    tile_strides: tuple[int, ...] = ()  # of a port: from tile to tile, along each tiled axis
    is_invariant: bool = False  # it never changes in a run, so it may be copied in another order
    panels: Panels | None = None
    home: Buffer | None = None  # whose memory it is
    shift: int = 0  # its step 0 is this step of that memory
    halves: Halves | None = None  # how a packed copy is stored, if in 16 bits
    start: int = 0  # of a port that holds several values: the elements ahead of this one

    @property
    def owner(self) -> Buffer:
        return self.home or self

    @property
    def size(self) -> int:
        """The elements for one step of one row."""
        if self.panels is None:
            return math.prod(self.shape)
        return -(-self.shape[self.panels.axis] // self.panels.width) * self.panels.stride

    @property
    def whole(self) -> Access:
        return Access(self, IndexMap.identity(len(self.shape)))


class Access(NamedTuple):
    buffer: Buffer
    map: IndexMap  # to the buffer's indices


def strides_in_order(shape: Shape, order: Sequence[int]) -> tuple[int, ...]:
    """The strides of a dense array whose axes lie in `order`, outermost first."""
    inner = {axis: math.prod(shape[k] for k in order[n + 1 :]) for n, axis in enumerate(order)}
    return tuple(inner[axis] for axis in range(len(shape)))
