"""Where memory comes from: plain allocation, an arena over a caller's buffer, or a pool.

The system hands out a fresh block page by page, which can cost as much as the work done in it. So
memory that a loop needs at every call is borrowed from a pool. A borrowed block belongs to its call
alone, so a call from a signal handler or a finaliser never shares it with the one that it
interrupts. A block that is never given back, as after Ctrl-C, is simply freed.
"""

import math
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from recurra.base.limits import ALWAYS_FITS, require_memory
from recurra.base.system import system

Block = NDArray[np.uint8]
ALIGNMENT = system.cache_line
WORTH_HUGE_PAGES = 4 << 20  # bytes
_MOST_BLOCKS = 32  # idle in one pool
_SMALL = 1 << 20  # bytes; only their number limits such blocks
WORTH_LEASING = 128 << 10  # bytes; malloc reuses smaller blocks by itself
_SLACK = 8 << 20  # bytes; lets the batches of a data set with varying lengths share a block


def allocate(what: str, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """`np.empty`, or a MemoryError that names `what`."""
    if (count := math.prod(shape)) > ALWAYS_FITS // 8:
        require_memory(f"{what} of shape {shape}", count * np.dtype(dtype).itemsize)
    return np.empty(shape, dtype)


def aligned(what: str, size: int) -> Block:
    """`size` uninitialised bytes that start on a cache line."""
    require_memory(what, size)
    block = np.empty(size + ALIGNMENT, np.uint8)
    start = -block.ctypes.data % ALIGNMENT
    return block[start : start + size]


def carved(
    flat: NDArray[Any], shapes: Mapping[str, tuple[int, ...]]
) -> tuple[dict[str, NDArray[Any]], NDArray[Any]]:
    """Arrays that lie end to end at the start of `flat`, and the rest of it."""
    arrays = {}
    for name, shape in shapes.items():
        size = math.prod(shape)
        arrays[name], flat = flat[:size].reshape(shape), flat[size:]
    return arrays, flat


class Arena:
    """Hands out a buffer piece by piece. Each piece starts on the next cache line."""

    def __init__(self, buffer: Block) -> None:
        self.rest = buffer

    def take(self, size: int) -> Block:
        rest = self.rest[-self.rest.ctypes.data % ALIGNMENT :]
        if len(rest) < size:
            raise ValueError("the workspace is too small; its size depends on the thread count")
        self.rest = rest[size:]
        return rest[:size]

    def allocate(self, what: str, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        return np.ndarray(shape, dtype, self.take(math.prod(shape) * np.dtype(dtype).itemsize))


class Pool:
    """Idle blocks: up to `capacity` bytes of them, or a single one that is larger.

    It takes no lock, since the garbage collector may give a block back at any moment. Each change
    is one atomic operation on a dict.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.idle: dict[int, Block] = {}  # by id, oldest first

    def borrow(self, what: str, size: int, most: float = math.inf) -> Block:
        """An aligned block of between `size` and `most` bytes."""
        try:
            key, block = self.idle.popitem()
        except KeyError:
            return aligned(what, size)
        if size <= len(block) <= most and (len(block) <= _SMALL or not self.idle):
            return block  # no search could do much better
        self.idle[key] = block
        blocks = sorted(self.idle.copy().values(), key=len)
        for block in blocks:
            if size <= len(block) <= most and self._remove(block):
                return block
        for block in blocks:
            if len(block) < size:  # the new block will do its job too
                self._remove(block)
        return aligned(what, size)

    def give_back(self, block: Block) -> None:
        self.idle[id(block)] = block
        count = len(self.idle)
        if count > _MOST_BLOCKS or (count > 1 and len(block) > _SMALL):
            self._evict()

    def release(self) -> None:
        """Frees all idle blocks but the small ones."""
        for block in self.idle.copy().values():
            if len(block) > _SMALL:
                self._remove(block)

    def _remove(self, block: Block) -> bool:
        return self.idle.pop(id(block), None) is not None

    def _evict(self) -> None:
        """Frees the smallest blocks that are over the limits: they cost least to get again."""
        room = self.capacity
        for rank, block in enumerate(sorted(self.idle.copy().values(), key=len, reverse=True)):
            if rank >= _MOST_BLOCKS or (rank and len(block) > max(room, _SMALL)):
                self._remove(block)
            else:
                room -= len(block)


scratch = Pool(128 << 20)  # for one native call: records, packed weights and partial gradients
buffers = Pool(256 << 20)  # for arrays that outlive it: tapes, and copies of a caller's data


def borrow_buffer(what: str, size: int) -> Block:
    """A block of `buffers`. It may be held for long, so it is not much larger than `size`."""
    return buffers.borrow(what, size, 2 * size + _SLACK)


def lease(what: str, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """An aligned array whose memory returns to `buffers` once its last view or tensor has gone."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if not WORTH_LEASING <= size <= buffers.capacity:
        return aligned(what, size).view(dtype).reshape(shape)
    block = borrow_buffer(what, size)
    # NumPy's views refer to the array that owns the memory, unless a memoryview stands between.
    owner = np.frombuffer(block[:size].data, dtype)
    weakref.finalize(owner, buffers.give_back, block).atexit = False
    return owner.reshape(shape)


def release_idle() -> None:
    """For when a layer has gone, whose size the idle blocks probably have."""
    scratch.release()
    buffers.release()
