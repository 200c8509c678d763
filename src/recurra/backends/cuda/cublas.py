"""The large matrix products, by cuBLAS, on a handle that the host framework lends.

The framework's own operators take their precision from settings that all of its threads share.
Here each product names its own: TF32 where cuDNN would use it, and sums in float32.
"""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

from recurra.backends.cuda.geometry import Precision
from recurra.backends.interface import CannotRun
from recurra.base.system import system

# From cublas_api.h and library_types.h
_DATA_TYPES = {"float32": 0, "float16": 2, "bfloat16": 14}
_COMPUTE_32F, _COMPUTE_32F_FAST_TF32 = 68, 77
_DISALLOW_REDUCED_PRECISION_REDUCTION = 16
_GEMM_DEFAULT = -1

_FACTORS = (ctypes.c_float * 2)(0, 1)
_ZERO, _ONE = (ctypes.addressof(_FACTORS) + 4 * k for k in range(2))
_INT, _POINTER = ctypes.c_int, ctypes.c_void_p
_MATRIX = _POINTER, _INT, _INT  # address, type and stride


@functools.cache
def loaded(major: int) -> ctypes.CDLL:
    """The cuBLAS that this process has loaded already: no other would know the host's handles."""
    name = system.cuda_library_name("cublas", major)
    try:
        return declared(system.loaded_library(name))
    except OSError as error:
        raise CannotRun(f"the CUDA kernels need {name}, and PyTorch has not loaded it") from error


def declared(library: ctypes.CDLL) -> ctypes.CDLL:
    """Gives the functions that are used here their argument types."""
    library.cublasSetMathMode.argtypes = _POINTER, _INT
    library.cublasGemmEx.argtypes = (
        *(_POINTER, _INT, _INT, _INT, _INT, _INT),
        *(_POINTER, *_MATRIX, *_MATRIX, _POINTER, *_MATRIX, _INT, _INT),
    )
    return library


class Cublas:
    """A handle, for the products of one call.

    PyTorch sets a handle's math mode whenever it takes the handle, so ours does not outlast us.
    """

    def __init__(self, library: Any, handle: int, precision: Precision) -> None:
        self._gemm, self._handle = library.cublasGemmEx, handle
        self._type = _DATA_TYPES[precision.dtype]
        self._compute = _COMPUTE_32F_FAST_TF32 if precision.is_tf32 else _COMPUTE_32F
        if status := library.cublasSetMathMode(handle, _DISALLOW_REDUCED_PRECISION_REDUCTION):
            raise RuntimeError(f"cublasSetMathMode failed with status {status}")

    def multiply(
        self,
        sizes: tuple[int, int, int],
        addresses: Sequence[int],
        strides: Sequence[int],
        transposed: tuple[bool, bool],
        add: bool,
    ) -> None:
        """`out = left @ right`, or `out +=` with `add`. Without `add`, `out` is not read.

        sizes        the rows and the columns of `out`, and the length of each sum
        addresses    of `out`, `left` and `right`, which are row-major
        strides      of their rows in memory, in elements
        transposed   whether memory holds the transpose of `left`, and of `right`
        """
        (rows, columns, depth), (out, left, right), kind = sizes, addresses, self._type
        # cuBLAS is column-major, so it is asked for out.T = right.T @ left.T.
        status = self._gemm(
            *(self._handle, transposed[1], transposed[0], columns, rows, depth),
            *(_ONE, right, kind, strides[2], left, kind, strides[1]),
            *(_ONE if add else _ZERO, out, kind, strides[0], self._compute, _GEMM_DEFAULT),
        )
        if status:
            raise RuntimeError(f"cublasGemmEx failed with status {status}, at the sizes {sizes}")
