"""The flat buffer behind a tape, which may be the caller's."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from recurra.base.checks import checked_flat
from recurra.base.limits import allocate
from recurra.stack.schedule import WORKSPACE, Array

Shapes = Mapping[str, tuple[int, ...]]
_LINE = 16  # elements; arrays start a whole number of cache lines apart


def size(shapes: Shapes) -> int:
    return _LINE + sum(map(_rounded, shapes.values()))


def transient_bytes(shapes: Shapes, dtype: str) -> int:
    """What `with_transient` takes from a workspace."""
    return size(shapes) * np.dtype(dtype).itemsize


def with_transient(buffers: Mapping[str, Array], shapes: Shapes, dtype: str) -> dict[str, Array]:
    """`buffers` and arrays for one call, from the front of the workspace if there is one."""
    if (workspace := buffers.get(WORKSPACE)) is None:
        return {**buffers, **{name: allocate(name, s, dtype) for name, s in shapes.items()}}
    itemsize = np.dtype(dtype).itemsize
    start, taken = -workspace.ctypes.data % (_LINE * itemsize), transient_bytes(shapes, dtype)
    flat = workspace[start : start + taken - _LINE * itemsize].view(dtype)
    return {**buffers, **_carved(flat, shapes), WORKSPACE: workspace[taken:]}


class Memory:
    """Named arrays in one buffer, behind a random stamp that shows whether it was reused."""

    def __init__(self, shapes: Shapes, dtype: str, buffer: Any = None) -> None:
        needed = size(shapes)
        if buffer is None:
            buffer = allocate("the tape (recompute= makes it smaller)", (needed,), dtype)
        buffer = checked_flat("buffer", buffer, dtype, needed, "tape_size")
        self._buffer, self._seal = buffer[:needed], b""
        self.arrays = _carved(buffer[_LINE:], shapes)

    def check_apart(self, arrays: Mapping[str, Array]) -> None:
        for name, array in arrays.items():
            if np.may_share_memory(array, self._buffer):
                raise ValueError(f"{name} shares memory with the tape's buffer")

    def stamp(self) -> None:
        head = self._buffer[:_LINE].view(np.uint8)
        head[:] = np.frombuffer(os.urandom(len(head)), np.uint8)

    def seal(self, header_size: int) -> None:
        """Remembers the stamp, and the start of the first array, which native code trusts."""
        self._seal = self._buffer[: _LINE + header_size].tobytes()

    def check_seal(self) -> None:
        if self._buffer.view(np.uint8)[: len(self._seal)].tobytes() != self._seal:
            raise RuntimeError("the tape's buffer has been overwritten since its forward call")


def _carved(flat: Array, shapes: Shapes) -> dict[str, Array]:
    arrays, start = {}, 0
    for name, shape in shapes.items():
        arrays[name] = flat[start : start + math.prod(shape)].reshape(shape)
        start += _rounded(shape)
    return arrays


def _rounded(shape: tuple[int, ...]) -> int:
    return -(-math.prod(shape) // _LINE) * _LINE
