"""Instruction sets as data, and what this machine has."""

from __future__ import annotations

import functools
import os
import platform
import sys
from pathlib import Path
from typing import NamedTuple

from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found]

from recurra.jit.target import Target


class Isa(NamedTuple):
    name: str
    architecture: str
    cpu: str  # LLVM's name for the level
    features: str
    needs: tuple[str, ...]  # NumPy's names for the features
    vector_bytes: int
    accumulators: int  # the registers that a product's tile may fill
    panel_widths: tuple[int, ...]  # vectors in a packed panel, best first
    map_vectors: int  # vectors that a map interleaves, to hide the latency of gate maths

    def target(self, system: str = sys.platform) -> Target:
        vendor = "apple-darwin" if system == "darwin" else "unknown-linux-gnu"
        return Target(f"{self.architecture}-{vendor}", self.cpu, self.features)


_AVX512 = ("AVX512F", "AVX512CD", "AVX512VL", "AVX512BW", "AVX512DQ")
ISAS = {  # best first
    isa.name: isa
    for isa in (
        Isa("avx512", "x86_64", "x86-64-v4", "-prefer-256-bit", _AVX512, 64, 24, (4, 3, 2, 1), 4),
        Isa("avx2", "x86_64", "x86-64-v3", "", ("AVX2", "FMA3"), 32, 12, (2, 3, 1), 2),
        Isa("sse2", "x86_64", "x86-64", "", (), 16, 10, (2, 1), 2),
        Isa("neon", "aarch64", "generic", "+neon,-outline-atomics", (), 16, 20, (4, 3, 2, 1), 4),
    )
}


class Hardware(NamedTuple):
    isa: Isa  # decides vector widths and tiles
    target: Target  # decides instructions; another level's plans can run on this one's
    l2_bytes: int = 1 << 20
    name: str = ""


def runnable() -> list[Isa]:
    """The levels that this machine can run, best first."""
    machine = {"arm64": "aarch64"}.get(platform.machine(), platform.machine())
    return [
        isa
        for isa in ISAS.values()
        if isa.architecture == machine and all(__cpu_features__[name] for name in isa.needs)
    ]


def obstacle() -> str | None:
    if sys.platform not in ("linux", "darwin") or sys.maxsize < 2**32 or not runnable():
        return f"it needs 64-bit Linux or macOS on x86-64 or Arm, not {platform.platform()}"
    return None


@functools.cache
def host() -> Hardware:
    """This machine at its best level, or at the one that `RECURRA_ISA` names."""
    levels = {isa.name: isa for isa in runnable()}
    name = os.environ.get("RECURRA_ISA") or next(iter(levels))
    if name not in levels:
        raise ValueError(f"RECURRA_ISA is {name!r}; this machine runs {', '.join(levels)}")
    found = Hardware(levels[name], levels[name].target(), name=platform.machine())
    if (size := Path("/sys/devices/system/cpu/cpu0/cache/index2/size")).exists():
        found = found._replace(l2_bytes=int(size.read_text().strip().removesuffix("K")) << 10)
    if (info := Path("/proc/cpuinfo")).exists():
        with info.open() as lines:
            models = (line.split(":")[1].strip() for line in lines if line.startswith("model name"))
            found = found._replace(name=next(models, found.name))
    return found
