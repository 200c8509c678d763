"""Memory for tapes, used again from one training step to the next.

The system hands out a large fresh block page by page, which can cost as much as the forward pass.
A block comes back here only when the last tensor on it has gone, so `retain_graph`, checkpointing
and hooks on saved tensors need no care.
"""

import bisect
import collections
import contextlib
import weakref

import torch
from torch import Tensor

from recurra.backends.cpu.runtime.memory import aligned
from recurra.stack.schedule import Array
from recurra.torch.execution.stack import Stack

_SMALLEST = 128 << 10  # bytes; malloc keeps smaller blocks by itself
_SLACK = 8 << 20  # bytes; lets the batches of a data set with varying lengths share a block
_MOST_IDLE = 256 << 20  # bytes
# No lock: blocks come back from the garbage collector, at any moment. A deque's steps are atomic.
_idle: collections.deque[Array] = collections.deque(maxlen=16)


def tape_of_size(stack: Stack, elements: int) -> Tensor:
    size = elements * stack.array_dtype.itemsize
    if not _SMALLEST <= size <= _MOST_IDLE:
        return torch.from_numpy(aligned("the tape", size).view(stack.array_dtype))
    block = _take(size)
    array = block[:size].view(stack.array_dtype)
    weakref.finalize(array, _give_back, block).atexit = False
    return torch.from_numpy(array)


def _take(size: int) -> Array:
    """The idle block that fits best. If none fits well, they all make way for a new one."""
    blocks = []
    with contextlib.suppress(IndexError):
        while True:
            blocks.append(_idle.pop())
    blocks.sort(key=len)
    best = bisect.bisect_left(blocks, size, key=len)
    if best == len(blocks) or len(blocks[best]) > 2 * size + _SLACK:
        blocks.clear()
        return aligned("the tape", size)
    block = blocks.pop(best)
    _idle.extend(blocks)
    return block


def _give_back(block: Array) -> None:
    if sum(map(len, _idle.copy())) + len(block) <= _MOST_IDLE:
        _idle.append(block)
