"""The content of a tensor's storage, as graph values: read and written through any strides."""

import math
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from recurra.graph.axes import views
from recurra.graph.axes.shaped import Shaped, aligned, scattered
from recurra.graph.nodes import Shape


class Layout(NamedTuple):
    shape: Shape
    strides: tuple[int, ...]
    offset: int = 0

    @property
    def squeezed(self) -> "Layout":
        kept = [k for k, n in enumerate(self.shape) if n != 1]
        shape, strides = (tuple(part[k] for k in kept) for part in (self.shape, self.strides))
        return Layout(shape, strides, self.offset)

    @property
    def end(self) -> int:
        pairs = zip(self.shape, self.strides, strict=True)
        return self.offset + 1 + sum((n - 1) * stride for n, stride in pairs)

    @property
    def order(self) -> list[int]:
        """The axes from the outermost in memory to the innermost."""
        return sorted(range(len(self.shape)), key=lambda k: -self.strides[k])

    def meets(self, other: "Layout") -> bool:
        memory = np.empty(max(self.end, other.end), np.uint8)
        a, b = (as_strided(memory[v.offset :], v.shape, v.strides) for v in (self, other))
        return bool(np.shares_memory(a, b))


class Storage:
    """Parts that are written stay apart, until a read needs more than one of them."""

    def __init__(self, layout: Layout, value: Shaped) -> None:
        """`value` has the layout's shape."""
        self._parts: dict[Layout, Shaped] = {}  # no two meet
        self._whole = Shaped.full((layout.end,), 0)
        self.write(layout, value)

    def read(self, layout: Layout) -> Shaped:
        own = layout.squeezed
        if own in self._parts:
            return self._parts[own].reshape(layout.shape)
        if any(own.meets(part) for part in self._parts):
            self._merge()
        return self._whole.strided(*layout)

    def write(self, layout: Layout, value: Shaped) -> None:
        own = layout.squeezed
        value = value.reshape(own.shape)
        if not own.offset and math.prod(own.shape) == own.end == self._whole.node.width:
            self._whole, self._parts = value.permute(own.order), {}
            return
        if own not in self._parts and any(own.meets(part) for part in self._parts):
            self._merge()
        self._parts[own] = value

    def detach(self) -> None:
        self._whole = self._whole.detach()
        self._parts = {layout: value.detach() for layout, value in self._parts.items()}

    def _merge(self) -> None:
        whole, parts = self._whole, self._parts
        written = self._placed(parts)
        is_zero = whole == Shaped.full(whole.shape, 0)
        if not is_zero and sum(value.node.width for value in parts.values()) < whole.node.width:
            mask = self._placed({layout: Shaped.full(layout.shape, 1) for layout in parts})
            written = mask.apply("where", written, whole)
        self._whole, self._parts = written, {}

    def _placed(self, parts: dict[Layout, Shaped]) -> Shaped:
        shape = self._whole.shape
        terms = aligned(*(scattered(v, shape, at.strides, at.offset) for at, v in parts.items()))
        return Shaped(views.total([term.node for term in terms], terms[0].node.shape), shape)
