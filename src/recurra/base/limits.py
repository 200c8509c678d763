"""The stated limits, and the checks that refuse a request past them before any work is done."""

import math
import operator
from typing import Any

import numpy as np

from recurra.base.system import system

MAX_SIZE = 1 << 20  # any width
MAX_LAYERS = 1024
MAX_NODES = 2048  # operations in one step, counting each gate's apart
MAX_OPERANDS = 64  # distinct ones of products in one step: each has code of its own to compile
MAX_AXES = 8  # of one value in a cell
MAX_ELEMENTS = 1 << 26  # of one value with axes, or of the terms of one product, for one row
MAX_PIECES = 256  # that one value with axes is joined from
MAX_OUTPUTS = 64
MAX_THREADS = 256
ALWAYS_FITS = 1 << 26  # bytes; smaller requests are not worth a look at the system


def checked_size(name: str, value: Any, limit: int = MAX_SIZE, least: int = 1) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if not least <= value <= limit:
        raise ValueError(f"{name} must be between {least} and {limit}, got {value}")
    return operator.index(value)


def checked_shape(name: str, shape: Any) -> tuple[int, ...]:
    """An integer stands for the shape of a vector."""
    if not isinstance(shape, tuple | list):
        return (checked_size(name, shape),)
    if not 1 <= len(shape) <= MAX_AXES:
        raise ValueError(f"{name} must have 1 to {MAX_AXES} axes, got {len(shape)}")
    lengths = tuple(checked_size(f"each axis of {name}", length) for length in shape)
    if math.prod(lengths) > MAX_ELEMENTS:
        raise ValueError(f"{name} is {lengths}, and the limit is {MAX_ELEMENTS} elements")
    return lengths


def checked_choice(name: str, value: Any, choices: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")


def dtype_named(name: str) -> np.dtype[Any]:
    """`np.dtype`, also for bfloat16, whose package is slow to import and so is imported here."""
    if name == "bfloat16":
        import ml_dtypes  # noqa: F401
    return np.dtype(name)


def require_memory(what: str, size: int) -> None:
    """Raises MemoryError if `size` bytes cannot fit. The system would overcommit, and kill us."""
    if size > ALWAYS_FITS and size > (limit := system.memory_limit()):
        raise MemoryError(
            f"{what} needs {size / 2**30:,.1f} GiB, but this machine has {limit / 2**30:,.1f} GiB"
        )
