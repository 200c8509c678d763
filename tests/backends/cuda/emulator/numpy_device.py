"""Stands in for the host framework."""

import math

import ml_dtypes  # noqa: F401  (it teaches NumPy the name "bfloat16")
import numpy as np

from emulator.cublas import EmulatedCublas

_GUARD = 256  # bytes on each side of an array
_POISON = 0xFF


class NumpyDevice:
    """Fresh memory is full of NaN, and `check_guards` finds writes just outside it."""

    def __init__(self, launcher):
        self.launcher, self.library, self._blocks = launcher, EmulatedCublas(), []

    def stream(self):
        return 0

    def cublas(self):
        return self.library, self.library.handle()

    def empty(self, shape, dtype):
        size = math.prod(shape) * np.dtype(dtype).itemsize
        self._blocks.append(block := np.full(size + 2 * _GUARD, _POISON, np.uint8))
        return block[_GUARD:-_GUARD].view(dtype).reshape(shape)

    def zeros(self, shape, dtype):
        return self.upload(np.zeros(shape, dtype))

    def upload(self, array, dtype=None):
        result = self.empty(array.shape, dtype or array.dtype)
        result[...] = array
        return result

    def address(self, array):
        assert array.flags.c_contiguous
        return array.ctypes.data

    def add_column_sums(self, targets, matrix):
        for out in targets:
            assert out.dtype == matrix.dtype
            assert out.shape == matrix.shape[1:]
            with np.errstate(all="ignore"):
                out[...] = out.astype(np.float32) + matrix.astype(np.float32).sum(0)

    def check_guards(self):
        for block in self._blocks:
            assert (block[:_GUARD] == _POISON).all(), "a write before an array"
            assert (block[-_GUARD:] == _POISON).all(), "a write past an array"
