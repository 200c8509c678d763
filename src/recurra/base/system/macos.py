"""macOS, which tells of the machine through `sysctl`."""

import ctypes
from collections.abc import Callable, Mapping
from typing import ClassVar

from recurra.base.system.portable import Processor
from recurra.base.system.posix import Posix, libc

_FEATURES = {"hw.optional.arm.FEAT_DotProd": "ASIMDDP", "hw.optional.arm.FEAT_BF16": "bf16"}


def sysctl(name: str) -> bytes:
    """Empty if this version of macOS, or this processor, lacks the name."""
    value, size = ctypes.create_string_buffer(256), ctypes.c_size_t(256)
    failed = libc.sysctlbyname(name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0))
    return b"" if failed else value.raw[: size.value]


class MacOS(Posix):
    triples: ClassVar[Mapping[str, str]] = {
        "x86_64": "x86_64-apple-darwin",
        "aarch64": "aarch64-apple-darwin",
    }
    export_name = "macos"

    def __init__(self, read: Callable[[str], bytes] = sysctl) -> None:
        self._read = read
        self.cache_line = 128 if self.architecture() == "aarch64" else 64

    def processor(self) -> Processor:
        features = frozenset(feature for name, feature in _FEATURES.items() if self._number(name))
        return Processor(self._text("machdep.cpu.brand_string"), features)

    def usable_cores(self) -> float:
        return self._count("logicalcpu") or super().usable_cores()

    def physical_cores(self) -> int:
        return self._count("physicalcpu")

    def l2_caches(self) -> list[int]:
        """A cluster of Apple's cores shares one. Each of Intel's has its own."""
        sizes = []
        for kind in self._fast_cores():
            cores, sharing = self._number(f"{kind}.physicalcpu"), self._number(f"{kind}.cpusperl2")
            if size := self._number(f"{kind}.l2cachesize"):
                clusters = -(-self._number(f"{kind}.logicalcpu") // sharing) if sharing else cores
                sizes += [size] * clusters
        return sizes

    def _fast_cores(self) -> list[str]:
        """The prefixes of all kinds but efficiency cores, for which the others would wait."""
        kinds = [f"hw.perflevel{level}" for level in range(self._number("hw.nperflevels"))]
        return [kind for kind in kinds if self._text(f"{kind}.name") != "Efficiency"] or ["hw"]

    def _count(self, name: str) -> int:
        return sum(self._number(f"{kind}.{name}") for kind in self._fast_cores())

    def _number(self, name: str) -> int:
        return int.from_bytes(self._read(name), "little")

    def _text(self, name: str) -> str:
        return self._read(name).rstrip(b"\0").decode()
