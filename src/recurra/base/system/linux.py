"""Linux, which tells of the machine in /proc and /sys."""

import contextlib
import ctypes
import functools
import itertools
import mmap
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import ClassVar

from recurra.base.system import cgroups, elf_stub
from recurra.base.system.portable import Processor, address_of
from recurra.base.system.posix import Posix, libc

CPUS = Path("/sys/devices/system/cpu")
_REQUEST_TILES = 158, 0x1023, 18  # arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA)
_CLOSE_ON_EXEC = 1  # MFD_CLOEXEC


class Linux(Posix):
    triples: ClassVar[Mapping[str, str]] = {
        "x86_64": "x86_64-unknown-linux-gnu",
        "aarch64": "aarch64-unknown-linux-gnu",
    }
    loads_stubs = True

    def processor(self) -> Processor:
        info = _first_core()
        features = frozenset((info.get("flags") or info.get("Features", "")).split())
        name = info.get("model name", super().processor().name)
        return Processor(name, features, info.get("vendor_id", ""), int(info.get("cpu family", 0)))

    def usable_cores(self) -> float:
        return min(len(os.sched_getaffinity(0)), cgroups.cpu_quota())

    def physical_cores(self) -> int:
        lists = CPUS.glob("cpu[0-9]*/topology/thread_siblings_list")
        return len({path.read_text() for path in lists})

    def l2_caches(self) -> list[int]:
        return l2_caches(CPUS, os.sched_getaffinity(0))

    def memory_limit(self) -> float:
        return min(super().memory_limit(), cgroups.memory_limit())

    def confine(self, cores: int) -> None:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])

    def advise_huge_pages(self, address: int, size: int) -> None:
        skipped, advice = -address % mmap.PAGESIZE, 14  # MADV_HUGEPAGE, which conda's Python lacks
        libc.madvise(ctypes.c_void_p(address + skipped), ctypes.c_size_t(size - skipped), advice)

    def request_tiles(self) -> bool:
        return not libc.syscall(*map(ctypes.c_long, _REQUEST_TILES))

    @contextlib.contextmanager
    def memory_file(self, parts: Iterable[bytes | memoryview]) -> Iterator[str]:
        with open(_memory_descriptor(), "wb") as file:
            file.writelines(parts)
            file.flush()
            yield f"/proc/self/fd/{file.fileno()}"

    def executable(self, image: bytes) -> tuple[object, int]:
        owner, start = super().executable(image)
        if self.architecture() == "aarch64":  # its instruction caches do not see writes
            clear = ctypes.CDLL("libgcc_s.so.1")["__clear_cache"]  # NumPy needs this library too
            clear(ctypes.c_void_p(start), ctypes.c_void_p(start + len(image)))
        return owner, start

    def stub_library(self, name: str, address: int, folder: Path) -> str:
        os.write(handle := _memory_descriptor(), elf_stub.image(name, address, self.architecture()))
        path = f"/proc/self/fd/{handle}"
        if address_of(getattr(ctypes.CDLL(path), name, None)) != address:
            raise OSError("the system's loader does not take absolute symbols; glibc 2.28 does")
        return path


def l2_caches(cpus: Path, allowed: Iterable[int]) -> list[int]:
    sizes = {}
    with contextlib.suppress(OSError):
        for cpu in allowed:
            cache = cpus / f"cpu{cpu}" / "cache" / "index2"
            size = (cache / "size").read_text().strip().removesuffix("K")
            sizes[(cache / "shared_cpu_list").read_text()] = int(size) << 10
    return list(sizes.values())


@functools.cache
def _first_core() -> dict[str, str]:
    if not (path := Path("/proc/cpuinfo")).exists():
        return {}
    with path.open() as lines:
        pairs = (line.partition(":") for line in itertools.takewhile(str.strip, lines))
        return {name.strip(): value.strip() for name, _, value in pairs}


def _memory_descriptor() -> int:
    """From the C library, as conda's Python is built without `os.memfd_create`."""
    if (handle := libc.memfd_create(b"recurra", _CLOSE_ON_EXEC)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(handle)
