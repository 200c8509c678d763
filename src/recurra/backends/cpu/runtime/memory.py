"""Memory for kernels."""

import threading

import numpy as np

from recurra.backends.cpu.abi import LINE
from recurra.base.limits import require_memory
from recurra.stack.schedule import Array


def aligned(what: str, size: int) -> Array:
    """`size` bytes that start on a cache line, and may hold anything."""
    require_memory(what, size)
    array = np.empty(size + LINE, np.uint8)
    start = -array.ctypes.data % LINE
    return array[start : start + size]


class Arena:
    """Hands out the caller's memory piece by piece, each at most a cache line after the last."""

    def __init__(self, memory: Array) -> None:
        self._rest = memory

    def take(self, size: int) -> Array:
        rest = self._rest[-self._rest.ctypes.data % LINE :]
        if len(rest) < size:
            raise ValueError("the workspace is too small; its size depends on the thread count")
        self._rest = rest[size:]
        return rest[:size]


class Workspace(threading.local):
    """Memory that a thread keeps from call to call. It grows to the largest size asked of it."""

    array: Array = np.empty(0, np.uint8)

    def __init__(self, what: str) -> None:
        self._what = what

    def take(self, size: int) -> Array:
        if len(self.array) < size:
            self.array = aligned(self._what, size)
        return self.array


scratch = Workspace("the scratch memory")
