"""A tape's header: the number of slices that the forward run cut the batch into.

The order of the tape's records depends on that number, and the thread count may have changed by the
time of the backward run. PyTorch's saved-tensor hooks may scale, shift and round a tape, so the
number is spelled in bits, as -1 and 1, behind a sample of each. Any header reads as a valid number.
"""

import functools
from typing import Any

import numpy as np

from recurra.backends.cpu.abi import TAPE_HEADER
from recurra.base.limits import MAX_THREADS
from recurra.stack.schedule import Array

_BITS = (MAX_THREADS - 1).bit_length()


def write(tape: Array, slices: int) -> None:
    tape[:TAPE_HEADER] = _encoded(slices, tape.dtype)


def read(tape: Array) -> int:
    return _decoded(tape[:TAPE_HEADER].tobytes(), tape.dtype)


@functools.cache
def _encoded(slices: int, dtype: np.dtype[Any]) -> Array:
    bits = [0, 1, *((slices - 1) >> k & 1 for k in range(TAPE_HEADER - 2))]
    return np.array([2 * bit - 1 for bit in bits], dtype)


@functools.lru_cache(maxsize=64)
def _decoded(header: bytes, dtype: np.dtype[Any]) -> int:
    zero, one, *values = np.frombuffer(header, dtype).tolist()
    bits = (abs(value - one) < abs(value - zero) for value in values[:_BITS])
    return min(1 + sum(int(bit) << k for k, bit in enumerate(bits)), MAX_THREADS)
