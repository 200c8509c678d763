"""Windows on x86-64. Its code is ELF with Windows' calling convention, for our own loader."""

import contextlib
import ctypes
import os
import re
import struct
import sys
import sysconfig
import winreg
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from recurra.base.system import pe_stub
from recurra.base.system.portable import Processor, System, address_of, no_executable_memory

assert sys.platform == "win32"

_kernel = ctypes.WinDLL("kernel32", use_last_error=True)
_SELF = ctypes.c_void_p(-1)  # this process
_EXECUTE_READ = 0x20
_CORE, _CACHE = 0, 2  # what processors can share
_ROUTINES = {  # the library, and its name there
    "malloc": ("ucrtbase", "malloc"),
    "free": ("ucrtbase", "free"),
    "sched_yield": ("kernel32", "SwitchToThread"),
    "__chkstk": ("ntdll", "__chkstk"),
}
# push rbx; mov eax, 7; mov ecx, 1; cpuid; pop rbx; ret. Windows has no call for these features.
_CPUID_7_1 = bytes.fromhex("53 b807000000 b901000000 0fa2 5b c3")
_CPUID_BITS = {"avx_vnni": 4, "avx512_bf16": 5}
# mov r8, rcx; mov r9, rdx; mov ecx, 1; mov edx, 1; and a jump to the address that follows. So
# GOMP_parallel(task, data, ...) becomes _vcomp_fork(true, 1, task, data), on the whole team.
_GOMP_TO_VCOMP = bytes.fromhex("4989c8 4989d1 b901000000 ba01000000 ff2500000000")


class _Shared(NamedTuple):
    """SYSTEM_LOGICAL_PROCESSOR_INFORMATION: something that some processors share."""

    mask: int
    kind: int
    level: int  # of a cache, as is the size
    size: int


class Windows(System):
    triples: ClassVar[Mapping[str, str]] = {"x86_64": "x86_64-pc-windows-msvc-elf"}
    export_name = "windows"
    loads_stubs = locks_mapped_files = True

    def architecture(self) -> str:
        """Not the machine's: on Arm, Windows also runs a Python for x86-64."""
        return {"win-amd64": "x86_64", "win-arm64": "aarch64"}.get(sysconfig.get_platform(), "")

    def processor(self) -> Processor:
        path = r"HARDWARE\DESCRIPTION\System\CentralProcessor\0"
        names = "ProcessorNameString", "VendorIdentifier", "Identifier"
        found = super().processor()
        with contextlib.suppress(OSError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, path) as key:
            name, vendor, identifier = (winreg.QueryValueEx(key, name)[0] for name in names)
            family = re.search(r"Family (\d+)", identifier)
            found = Processor(name.strip(), vendor=vendor, family=int(family[1]) if family else 0)
        if self.architecture() == "x86_64":
            with contextlib.suppress(OSError):
                _owner, address = self.executable(_CPUID_7_1)
                bits = ctypes.CFUNCTYPE(ctypes.c_uint32)(address)()
                features = (name for name, bit in _CPUID_BITS.items() if bits >> bit & 1)
                found = found._replace(features=frozenset(features))
        return found

    def usable_cores(self) -> float:
        return _affinity().bit_count() or super().usable_cores()

    def physical_cores(self) -> int:
        return sum(shared.kind == _CORE for shared in _topology())

    def l2_caches(self) -> list[int]:
        allowed = _affinity() or -1
        return [
            s.size for s in _topology() if (s.kind, s.level) == (_CACHE, 2) and s.mask & allowed
        ]

    def memory_limit(self) -> float:
        status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX, which starts with its own size
        return status[1] if _kernel.GlobalMemoryStatusEx(status) else super().memory_limit()

    def confine(self, cores: int) -> None:
        allowed = [1 << bit for bit in range(64) if _affinity() >> bit & 1]
        _kernel.SetProcessAffinityMask(_SELF, ctypes.c_size_t(sum(allowed[:cores])))

    def cuda_library_name(self, stem: str, major: int) -> str:
        return f"{stem}64_{major}.dll"

    def executable(self, image: bytes) -> tuple[object, int]:
        # A mapping can be made executable only if it was created so; allocated pages always can.
        pages = _Pages(len(image))
        ctypes.memmove(pages.start, image, len(image))
        size, former = ctypes.c_size_t(len(image)), ctypes.c_uint32()
        if not _kernel.VirtualProtect(pages.start, size, _EXECUTE_READ, ctypes.byref(former)):
            raise no_executable_memory(ctypes.FormatError(ctypes.get_last_error()))
        _kernel.FlushInstructionCache(_SELF, pages.start, size)
        return pages, address_of(pages.start)

    def routine(self, name: str) -> int:
        library, own_name = _ROUTINES[name]
        return address_of(ctypes.CDLL(library)[own_name])

    def openmp(self, library: str) -> tuple[int, int] | None:
        """Intel's runtime, which PyTorch brings, has only Microsoft's entry points here."""
        if not (handle := _pointer_from("GetModuleHandleW", "libiomp5md.dll")):
            return None
        runtime = ctypes.CDLL("libiomp5md.dll", handle=handle)
        if not hasattr(runtime, "_vcomp_fork"):
            return None
        fork = struct.pack("<Q", address_of(runtime._vcomp_fork))
        owner, parallel = self.executable(_GOMP_TO_VCOMP + fork)
        _kept.append(owner)
        return parallel, address_of(runtime.omp_get_thread_num)

    def stub_library(self, name: str, address: int, folder: Path) -> str:
        """A loaded file cannot be deleted. So all processes share one, and fill in its jump."""
        image, path = pe_stub.image(name), folder.absolute() / f"{name}.dll"
        if not path.exists() or path.read_bytes() != image:
            folder.mkdir(parents=True, exist_ok=True)
            (own := path.with_suffix(f".{os.getpid()}")).write_bytes(image)
            with contextlib.suppress(PermissionError):  # another process was first, and runs it
                own.replace(path)
            own.unlink(missing_ok=True)
        if path.read_bytes() != image:
            raise OSError(f"{path} is not Recurra's, and cannot be replaced")
        start = ctypes.CDLL(str(path))._handle
        ctypes.c_size_t.from_address(start + pe_stub.TARGET).value = address
        return str(path)


_kept: list[object] = []


class _Pages:
    """Writable memory, which is freed with this object."""

    def __init__(self, size: int) -> None:
        commit, read_write = 0x3000, 4
        self._free = _kernel.VirtualFree
        start = _pointer_from("VirtualAlloc", None, ctypes.c_size_t(size), commit, read_write)
        self.start = ctypes.c_void_p(start)
        if not start:
            raise ctypes.WinError(ctypes.get_last_error())

    def __del__(self) -> None:
        self._free(self.start, None, 0x8000)  # MEM_RELEASE


def _pointer_from(name: str, *arguments: Any) -> Any:
    function = _kernel[name]
    function.restype = ctypes.c_void_p
    return function(*arguments)


def _affinity() -> int:
    """A bit for each processor that the process may use; 0 if it spans groups of 64."""
    own, whole = ctypes.c_size_t(), ctypes.c_size_t()
    _kernel.GetProcessAffinityMask(_SELF, ctypes.byref(own), ctypes.byref(whole))
    return own.value


def _topology() -> list[_Shared]:
    size = ctypes.c_uint32()
    _kernel.GetLogicalProcessorInformation(None, ctypes.byref(size))
    entries = ctypes.create_string_buffer(size.value)
    if not _kernel.GetLogicalProcessorInformation(entries, ctypes.byref(size)):
        return []
    return [_Shared(*fields) for fields in struct.iter_unpack("<QI4xB3xI8x", entries.raw)]
