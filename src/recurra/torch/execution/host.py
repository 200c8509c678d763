"""PyTorch's threads, which our kernels borrow.

After each PyTorch operation its OpenMP workers spin for some milliseconds. Threads of our own
would have to fight them for the cores.
"""

import functools
import logging
import os

import torch

from recurra.base.limits import MAX_THREADS
from recurra.base.system import system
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
    if not (functions := system.openmp(torch._C.__file__)):
        logger.info("threads: Recurra's own, as this PyTorch has no GOMP_parallel")
        return None
    logger.info("threads: PyTorch's OpenMP runtime")
    return OpenMP(*functions, size)


system.at_fork(after_in_child=_threads.cache_clear)
