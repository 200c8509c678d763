"""The flat buffer behind a tape, which may be the caller's."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from recurra.arguments import checked_out
from recurra.limits import allocate
from recurra.schedule import Array

Shapes = Mapping[str, tuple[int, ...]]
_LINE = 16  # elements; arrays start a whole number of cache lines apart


def size(shapes: Shapes) -> int:
    return _LINE + sum(map(_rounded, shapes.values()))


def checked_target(name: str, value: Any, dtype: str, shape: tuple[int, ...]) -> Array:
    """An array that native code fills as one run of memory."""
    array = checked_out(name, value, np.dtype(dtype), shape)
    if not (array.flags.c_contiguous and array.flags.aligned):
        raise ValueError(f"{name} must be C-contiguous and aligned")
    return array


class Memory:
    """Named arrays in one buffer, behind a random stamp that shows whether it was reused."""

    def __init__(self, shapes: Shapes, dtype: str, buffer: Any = None) -> None:
        needed = size(shapes)
        if buffer is None:
            buffer = allocate("the tape (recompute= makes it smaller)", (needed,), dtype)
        buffer = checked_target("buffer", buffer, dtype, np.shape(buffer))
        if buffer.ndim != 1 or len(buffer) < needed:
            raise ValueError(
                f"buffer has shape {buffer.shape}; expected ({needed},) or longer, from tape_size"
            )
        self._buffer, self._seal = buffer[:needed], b""
        self.arrays: dict[str, Array] = {}
        start = _LINE
        for name, shape in shapes.items():
            self.arrays[name] = buffer[start : start + math.prod(shape)].reshape(shape)
            start += _rounded(shape)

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


def _rounded(shape: tuple[int, ...]) -> int:
    return -(-math.prod(shape) // _LINE) * _LINE
