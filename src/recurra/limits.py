"""The stated limits, and the checks that refuse a request past them before any work is done."""

import contextlib
import math
import operator
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

MAX_SIZE = 1 << 20  # any width
MAX_LAYERS = 1024
MAX_NODES = 2048  # operations in one step, counting each gate's apart
MAX_OPERANDS = 64  # distinct ones of products in one step: each has code of its own to compile
MAX_THREADS = 256
CGROUPS, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_ALWAYS_FITS = 1 << 26  # bytes; smaller requests are not worth a look at the system


def checked_size(name: str, value: Any, limit: int = MAX_SIZE, least: int = 1) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if not least <= value <= limit:
        raise ValueError(f"{name} must be between {least} and {limit}, got {value}")
    return operator.index(value)


def checked_choice(name: str, value: Any, choices: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")


def dtype_named(name: str) -> np.dtype[Any]:
    """NumPy knows bfloat16 only once ml_dtypes is imported, which is too slow to do ahead."""
    if name == "bfloat16":
        import ml_dtypes  # noqa: F401
    return np.dtype(name)


def group_settings(cgroups: Path, membership: Path, *names: str) -> Iterator[str]:
    """The texts of these files in each control group that holds this process, joined by spaces.

    The limits of a group's ancestors bind too. A name is "file", or "controller/file" in version 1.
    """
    controller, groups = str(Path(names[0]).parent), {Path()}
    with contextlib.suppress(OSError):
        for line in membership.read_text(errors="surrogateescape").splitlines():
            _, controllers, path = line.split(":", 2)
            if controller in (controllers or ".").split(","):
                own = Path(path.lstrip("/"))
                groups |= {own, *own.parents}
    for group in groups:
        files = [cgroups / controller / group / Path(name).name for name in names]
        with contextlib.suppress(OSError):
            yield " ".join(file.read_text().strip() for file in files)


def memory_limit(cgroups: Path = CGROUPS, membership: Path = MEMBERSHIP) -> float:
    """Bytes of physical memory, or the limit of the container, service or job if that is lower."""
    limits = [math.inf]
    if hasattr(os, "sysconf"):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        limits += map(int, filter(str.isdigit, group_settings(cgroups, membership, name)))
    return min(limits)


def require_memory(what: str, size: int) -> None:
    """The system grants memory that it lacks and kills the process later, so ask first."""
    if size > _ALWAYS_FITS and size > (limit := memory_limit()):
        raise MemoryError(
            f"{what} needs {size / 2**30:,.1f} GiB, but this machine has {limit / 2**30:,.1f} GiB"
        )


def allocate(what: str, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    if (count := math.prod(shape)) > _ALWAYS_FITS // 8:
        require_memory(f"{what} of shape {shape}", count * np.dtype(dtype).itemsize)
    return np.empty(shape, dtype)
