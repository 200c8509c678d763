"""Thread settings (how many, and from which pool), and locks that are safe across `fork`."""

from __future__ import annotations

import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from recurra.base.limits import MAX_THREADS, checked_size
from recurra.base.system import system


class OpenMP(NamedTuple):
    """A host's OpenMP runtime: the addresses of two of its functions, and its team's size."""

    parallel: int  # GOMP_parallel
    thread_number: int  # omp_get_thread_num
    size: int = 0  # if it is more than `Threads.count`


class Threads(NamedTuple):
    count: int  # type: ignore[assignment]
    host: OpenMP | None = None  # None: Recurra's own pool


current: Threads | None = None  # as set by the user


def set_num_threads(count: int) -> None:
    """The most threads that one call may use. Forward results do not depend on it."""
    global current
    current = Threads(checked_size("the number of threads", count, MAX_THREADS))


def get_num_threads() -> int:
    """As set, or else the cores that this process may use."""
    return in_effect().count


def in_effect() -> Threads:
    return current or default()


@functools.cache
def default() -> Threads:
    return Threads(max(1, int(min(system.usable_cores(), MAX_THREADS))))


def fork_safe_lock() -> threading.RLock:
    """A lock that `fork` waits for, so that no child starts with it held by a vanished thread."""
    lock = threading.RLock()
    system.at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock


_sizing = fork_safe_lock()


@contextmanager
def stack_size(size: int) -> Iterator[None]:
    """Sets the stack size of threads started inside, and then restores the application's."""
    with _sizing:
        chosen = threading.stack_size(size)
        try:
            yield
        finally:
            threading.stack_size(chosen)


system.at_fork(after_in_child=default.cache_clear)  # a worker often pins itself before a call
