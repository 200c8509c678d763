"""Memory for kernels: aligned, and on huge pages when it is large."""

import contextlib
import mmap
import threading

import numpy as np

from recurra.cpu.abi import LINE
from recurra.limits import require_memory
from recurra.schedule import Array

_HUGE_PAGE = 2 << 20
_WORTH_HUGE_PAGES = 256 << 10  # from here on, small pages miss the TLB and crowd the L2's sets


def aligned(what: str, size: int) -> Array:
    """`size` bytes that may hold anything."""
    require_memory(what, size)
    if size >= _WORTH_HUGE_PAGES and hasattr(mmap, "MADV_HUGEPAGE"):
        boundary = _HUGE_PAGE
        pages = mmap.mmap(-1, size + -size % boundary + boundary, mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError):  # a kernel may be built without them
            pages.madvise(mmap.MADV_HUGEPAGE)
        array = np.frombuffer(pages, np.uint8)
    else:
        boundary, array = LINE, np.empty(size + LINE, np.uint8)
    start = -array.ctypes.data % boundary
    return array[start : start + size]


class Workspace(threading.local):
    """Memory that a thread keeps from call to call. It grows to the largest size asked of it."""

    array: Array = np.empty(0, np.uint8)

    def __init__(self, what: str) -> None:
        self._what = what

    def take(self, size: int) -> Array:
        if len(self.array) < size:
            self.array = aligned(self._what, size)
        return self.array
