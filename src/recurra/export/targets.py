"""The machines that a net can be exported for. A new target is a row of `PLATFORMS`."""

import re
from typing import NamedTuple

from recurra.backends.cpu.hardware import ISAS, Hardware, Isa, host
from recurra.base.limits import checked_choice
from recurra.base.system import system
from recurra.jit.target import Target

_RV64 = "+m,+f,+d,+c,+unaligned-scalar-mem"  # without the last, each load goes byte by byte
_RV64_VECTORS = f"{_RV64},+v,+unaligned-vector-mem"
_EXPORT_ONLY_LEVELS = (  # levels that the JIT does not run on, best first
    Isa("neon-vfpv4", "armv7", "generic", "+neon,+vfp4", (), 16, 8, (2, 1), 2, True),
    Isa("neon", "armv7", "generic", "+neon", (), 16, 8, (2, 1), 2),
    Isa("rv64gcv", "riscv64", "generic-rv64", _RV64_VECTORS, (), 16, 16, (4, 3, 2, 1), 2),
    Isa("rv64gc", "riscv64", "generic-rv64", _RV64, (), 16, 4, (1,), 1),
    Isa("simd128", "wasm32", "mvp", "+simd128", (), 16, 10, (2, 1), 2, zeroes_tiny_states=True),
    Isa("cortex-m7", "thumbv7em", "cortex-m7", "", (), 16, 3, (1,), 1, True),
    Isa("cortex-m4", "thumbv7em", "cortex-m4", "", (), 16, 3, (1,), 1, True),
    Isa("cortex-m55", "thumbv8.1m.main", "cortex-m55", "", (), 16, 5, (1,), 1, True),
)


class Platform(NamedTuple):
    name: str
    triple: str  # LLVM's
    usual_level: str
    spellings: str  # a pattern of what other toolchains call it
    routines: str = ""  # a pattern of what the code may import, as every link there supplies it
    suffix: str = ".o"

    @property
    def levels(self) -> dict[str, Isa]:
        """Its instruction sets, best first. AMX is left out, as it needs the system's leave."""
        architecture = self.triple.split("-")[0]
        return {
            isa.name: isa
            for isa in (*ISAS.values(), *_EXPORT_ONLY_LEVELS)
            if isa.architecture == architecture and not isa.has_tiles
        }


_X86, _ARM64, _ARM = "(x86_64|amd64)", "(aarch64|arm64)", "arm(v7[al]?)?"
_VENDOR = r"(-\w+)?"
# The code calls no C library, so glibc and musl are alike. A bare architecture means Linux.
_LINUX, _LINUX_HF = (f"({_VENDOR}-linux(-(gnu|musl){abi})?)?" for abi in ("", "eabihf"))
_ANDROID, _WINDOWS = _VENDOR + r"-linux-android(eabi)?\d*", _VENDOR + "-windows(-msvc)?"
_MACOS, _IOS = r"(-apple)?-(macosx?|darwin)[\d.]*", r"(-apple)?-ios[\d.]*"
_MINGW = _X86 + _VENDOR + "-(windows-gnu|mingw32)"
_V7EM, _V8M = r"thumbv7em-none-eabihf", r"thumbv8\.1m\.main-none-eabihf"
_MSVC = "__chkstk|_fltused"  # the stack probe, and a mark that the code uses floats
_DOUBLES = r"__aeabi_(d\w+|\w+2d)"  # the compiler's float64 arithmetic, for a float32 processor

_ROWS = (
    Platform("x86_64-linux-gnu", "x86_64-unknown-linux-gnu", "avx2", _X86 + _LINUX),
    Platform("aarch64-linux-gnu", "aarch64-unknown-linux-gnu", "neon", _ARM64 + _LINUX),
    Platform("armv7-linux-gnueabihf", "armv7-unknown-linux-gnueabihf", "neon", _ARM + _LINUX_HF),
    Platform("riscv64-linux-gnu", "riscv64-unknown-linux-gnu", "rv64gc", "riscv64(gc)?" + _LINUX),
    Platform("x86_64-windows", "x86_64-pc-windows-msvc", "avx2", _X86 + _WINDOWS, _MSVC, ".obj"),
    Platform("x86_64-mingw32", "x86_64-w64-windows-gnu", "avx2", _MINGW, "___chkstk_ms"),
    Platform("arm64-windows", "aarch64-pc-windows-msvc", "neon", _ARM64 + _WINDOWS, _MSVC, ".obj"),
    Platform("arm64-macos", "aarch64-apple-macosx11.0.0", "neon-dot", _ARM64 + _MACOS),
    Platform("x86_64-macos", "x86_64-apple-macosx10.13.0", "avx2", _X86 + _MACOS),
    Platform("arm64-ios", "aarch64-apple-ios12.0.0", "neon", _ARM64 + _IOS),
    Platform("aarch64-linux-android", "aarch64-unknown-linux-android", "neon", _ARM64 + _ANDROID),
    Platform("armv7-linux-androideabi", "armv7-unknown-linux-androideabi", "neon", _ARM + _ANDROID),
    Platform("x86_64-linux-android", "x86_64-unknown-linux-android", "sse2", _X86 + _ANDROID),
    Platform("wasm32", "wasm32-unknown-unknown", "simd128", r"wasm(32(-\w+){0,2})?", "", ".wasm"),
    Platform("cortex-m4", "thumbv7em-unknown-none-eabihf", "cortex-m4", _V7EM, _DOUBLES),
    Platform("cortex-m7", "thumbv7em-unknown-none-eabihf", "cortex-m7", "cortex-m7", _DOUBLES),
    Platform("cortex-m55", "thumbv8.1m.main-unknown-none-eabihf", "cortex-m55", _V8M),
)
PLATFORMS = {row.name: row for row in _ROWS}


def platform(target: str | None) -> Platform:
    """The row that `target` names, or this machine's."""
    if target is None:
        target = f"{host().isa.architecture}-{system.export_name}"
    if not isinstance(target, str):
        raise TypeError(f"target must be a string such as 'aarch64-linux-gnu', got {target!r}")
    for row in _ROWS:
        if target in (row.name, row.triple) or re.fullmatch(row.spellings, target):
            return row
    raise ValueError(f"cannot export for {target!r}; the targets are {', '.join(PLATFORMS)}")


def machine(target: str | None, isa: str | None) -> Hardware:
    """The hardware to compile for: the host, or `target` at `isa` or at its usual level."""
    row = platform(target)
    offered = row.levels
    if isa is None:
        level = host().isa if target is None else offered[row.usual_level]
        level = offered["avx512-vnni"] if level.has_tiles else level
    else:
        checked_choice(f"isa, for {row.name},", isa, tuple(offered))
        level = offered[isa]
    level = level._replace(unpacks_16_bits=False)  # in an export, they are chosen for their size
    return Hardware(level, Target(row.triple, level.cpu, level.features))
