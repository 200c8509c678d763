"""What Recurra asks of a system, with the answers for one of which it knows nothing.

On such a system no generated code runs, so the methods that only serve it are left undefined.
"""

import contextlib
import ctypes
import math
import os
import platform
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar, NamedTuple


class Processor(NamedTuple):
    name: str
    features: frozenset[str] = frozenset()  # beyond those that NumPy finds, by Linux's names
    vendor: str = ""  # of an x86 processor, as is the family
    family: int = 0


def address_of(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


class System:
    triples: ClassVar[Mapping[str, str]] = {}  # LLVM's, for each architecture that runs our code
    export_name = "linux"  # ends the name of the export target for this system
    cache_line = 64  # bytes
    loads_stubs = False  # `stub_library` works
    locks_mapped_files = False  # nothing can write or replace a file while it is mapped

    def architecture(self) -> str:
        """The process's, by LLVM's name; empty if its addresses have only 32 bits."""
        machine = platform.machine()
        return {"arm64": "aarch64"}.get(machine, machine) if sys.maxsize > 2**32 else ""

    def processor(self) -> Processor:
        return Processor(platform.machine())

    def usable_cores(self) -> float:
        """The logical cores that this process may use, and that are worth waiting for."""
        return os.cpu_count() or 1

    def physical_cores(self) -> int:
        """Of the whole machine; 0 if that is not known."""
        return 0

    def l2_caches(self) -> list[int]:
        """The bytes of each L2 cache that serves the usable cores; none if it is not known."""
        return []

    def memory_limit(self) -> float:
        """Bytes of physical memory, or the process's own limit if that is lower."""
        return math.inf

    def confine(self, cores: int) -> None:
        """Gives up all but so many cores, where a process can."""

    def advise_huge_pages(self, address: int, size: int) -> None:
        """Does for another allocator's fresh block what NumPy does for its own.

        The first writes to it then take a fraction of the time.
        """

    def at_fork(self, **handlers: Callable[[], object]) -> None:
        """As `os.register_at_fork`, where there is a `fork`."""

    def lead_process_group(self) -> None:
        """Puts this process, and all that it will start, in a group of their own, where it can."""

    def kill_process_group(self, leader: int) -> None:
        """Ends what is left of the group of a process that has called `lead_process_group`."""

    def cuda_library_name(self, stem: str, major: int) -> str:
        """The file name of a major version of one of NVIDIA's libraries, such as "cublas"."""
        return f"lib{stem}.so.{major}"

    def loaded_library(self, name: str) -> ctypes.CDLL:
        """Raises OSError unless the process has loaded it already, where the system can tell."""
        return ctypes.CDLL(name)

    def request_tiles(self) -> bool:
        """Asks for the use of AMX's registers, and says whether it is granted."""
        return False

    @contextlib.contextmanager
    def memory_file(self, parts: Iterable[bytes | memoryview]) -> Iterator[str | None]:
        """The path of a file in memory that holds `parts`; None if there are no such files."""
        yield None

    def executable(self, image: bytes) -> tuple[object, int]:
        """The owner of read-only, executable memory that holds `image`, and its address."""
        raise NotImplementedError

    def routine(self, name: str) -> int:
        """The address of `malloc`, `free`, `sched_yield`, or a routine that LLVM calls unasked."""
        raise NotImplementedError

    def openmp(self, library: str) -> tuple[int, int] | None:
        """`GOMP_parallel` and `omp_get_thread_num` of the runtime that a loaded library uses."""
        return None

    def stub_library(self, name: str, address: int, folder: Path) -> str:
        """The path of a shared library that exports `address` as `name`. It stays loaded for good.

        If it has to be on a disk, it lies in `folder`.
        """
        raise NotImplementedError


def no_executable_memory(cause: str | None) -> OSError:
    return OSError(f"the system lets this process make no memory executable ({cause})")
