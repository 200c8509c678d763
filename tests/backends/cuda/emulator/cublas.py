"""Stands in for cuBLAS: column-major matrices at bare addresses, with its checks of arguments."""

import ctypes
from typing import NamedTuple

import ml_dtypes
import numpy as np

_TYPES = {0: np.float32, 2: np.float16, 14: ml_dtypes.bfloat16}
_COMPUTE = {68: "float32", 77: "tf32"}
_HANDLE, _INVALID_VALUE = 0x7F00B1A50000, 7


class Product(NamedTuple):
    compute: str
    reduces_in_float32: bool  # or else partial sums may be rounded to the result's type


def _matrix(address, kind, rows, columns, leading):
    size = np.dtype(_TYPES[kind]).itemsize
    memory = (ctypes.c_char * (size * (leading * (columns - 1) + rows))).from_address(address)
    return np.ndarray((rows, columns), _TYPES[kind], memory, strides=(size, size * leading))


def _operand(array, compute):
    bits = array.astype(np.float32).view(np.uint32)
    rounded = ((bits + 0x1000) & 0xFFFFE000).view(np.float32)
    return np.where(np.isnan(array), array, rounded) if compute == "tf32" else bits.view(np.float32)


class EmulatedCublas:
    """`products` lists how each so far was computed."""

    def __init__(self):
        self.products, self._mode = [], 0

    def handle(self):
        """As PyTorch lends it, with the math mode set anew."""
        self._mode = 0
        return _HANDLE

    def cublasSetMathMode(self, handle, mode):
        assert handle == _HANDLE
        self._mode = mode
        return 0

    def cublasGemmEx(self, handle, a_transposed, b_transposed, m, n, k, alpha, *rest):
        a, a_type, lda, b, b_type, ldb, beta, c, c_type, ldc, compute, algorithm = rest
        assert (handle, algorithm) == (_HANDLE, -1) and a_type == b_type == c_type
        a_shape, b_shape = (k, m) if a_transposed else (m, k), (n, k) if b_transposed else (k, n)
        compute = _COMPUTE[compute]
        if lda < a_shape[0] or ldb < b_shape[0] or ldc < m or (compute == "tf32" and c_type):
            return _INVALID_VALUE
        self.products.append(Product(compute, bool(self._mode & 16)))
        alpha, beta = (ctypes.c_float.from_address(each).value for each in (alpha, beta))
        with np.errstate(all="ignore"):
            left = _operand(_matrix(a, a_type, *a_shape, lda), compute)
            right = _operand(_matrix(b, b_type, *b_shape, ldb), compute)
            product = (left.T if a_transposed else left) @ (right.T if b_transposed else right)
            out = _matrix(c, c_type, m, n, ldc)
            out[...] = alpha * product + (beta * out.astype(np.float32) if beta else 0)
        return 0
