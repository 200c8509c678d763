"""PyTorch's threads, which our kernels borrow.

After each PyTorch operation its OpenMP workers spin for some milliseconds. Threads of our own
would have to fight them for the cores.
"""

import ctypes
import functools
import logging
import os

import torch

from recurra.base.limits import MAX_THREADS
from recurra.base.threads import OpenMP, Threads

logger = logging.getLogger("recurra")
_IMPORTER = os.getpid()


def threads() -> Threads:
    return _threads(torch.get_num_threads())


@functools.cache
def _threads(count: int) -> Threads:
    return Threads(min(count, MAX_THREADS), _openmp(count))


def _openmp(size: int) -> OpenMP | None:
    if os.getpid() != _IMPORTER:
        logger.info("threads: Recurra's own, as OpenMP hangs in a forked child")
        return None
    # A look-up through PyTorch's extension searches the libraries that it was linked with.
    library = ctypes.CDLL(torch._C.__file__)
    names = "GOMP_parallel", "omp_get_thread_num"
    if not all(hasattr(library, name) for name in names):
        logger.info("threads: Recurra's own, as this PyTorch has no GOMP_parallel")
        return None
    logger.info("threads: PyTorch's OpenMP runtime")
    parallel, number = (ctypes.cast(library[name], ctypes.c_void_p).value or 0 for name in names)
    return OpenMP(parallel, number, size)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_threads.cache_clear)
