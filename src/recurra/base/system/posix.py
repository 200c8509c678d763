"""What Linux, macOS and their kin have in common."""

import contextlib
import ctypes
import mmap
import os
import signal
from collections.abc import Callable

from recurra.base.system.portable import System, address_of, no_executable_memory

libc = ctypes.CDLL(None, use_errno=True)


class Posix(System):
    def memory_limit(self) -> float:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

    def at_fork(self, **handlers: Callable[[], object]) -> None:
        os.register_at_fork(**handlers)

    def lead_process_group(self) -> None:
        os.setpgid(0, 0)

    def kill_process_group(self, leader: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(leader, signal.SIGKILL)

    def loaded_library(self, name: str) -> ctypes.CDLL:
        return ctypes.CDLL(name, os.RTLD_NOLOAD)

    def executable(self, image: bytes) -> tuple[object, int]:
        memory = mmap.mmap(-1, len(image), mmap.MAP_PRIVATE)
        memory.write(image)
        start, size = ctypes.addressof(ctypes.c_char.from_buffer(memory)), len(image)
        access = mmap.PROT_READ | mmap.PROT_EXEC
        if libc.mprotect(ctypes.c_void_p(start), ctypes.c_size_t(size), access):
            raise no_executable_memory(os.strerror(ctypes.get_errno()))
        return memory, start

    def routine(self, name: str) -> int:
        return address_of(libc[name])

    def openmp(self, library: str) -> tuple[int, int] | None:
        linked = ctypes.CDLL(library)  # a look-up in it searches the libraries that it needs
        try:
            return address_of(linked.GOMP_parallel), address_of(linked.omp_get_thread_num)
        except AttributeError:
            return None
