"""The machines that a net can be exported for."""

import re

from recurra.backends.cpu.hardware import ISAS, Hardware, Isa, host
from recurra.base.limits import checked_choice
from recurra.jit.target import Target

_RV64 = "+m,+f,+d,+c,+unaligned-scalar-mem"  # without the last, each load goes byte by byte
_RV64_VECTORS = f"{_RV64},+v,+unaligned-vector-mem"
_EXPORT_ONLY_LEVELS = (  # levels that the JIT does not run on, best first
    Isa("neon-vfpv4", "armv7", "generic", "+neon,+vfp4", (), 16, 8, (2, 1), 2, True),
    Isa("neon", "armv7", "generic", "+neon", (), 16, 8, (2, 1), 2),
    Isa("rv64gcv", "riscv64", "generic-rv64", _RV64_VECTORS, (), 16, 16, (4, 3, 2, 1), 2),
    Isa("rv64gc", "riscv64", "generic-rv64", _RV64, (), 16, 4, (1,), 1),
)
_ENVIRONMENTS = {"x86_64": "gnu", "aarch64": "gnu", "armv7": "gnueabihf", "riscv64": "gnu"}
TRIPLES = [f"{name}-linux-{system}" for name, system in _ENVIRONMENTS.items()]
USUAL_LEVELS = {"x86_64": "avx2", "aarch64": "neon", "armv7": "neon", "riscv64": "rv64gc"}
_ALIASES = {
    "amd64": "x86_64",
    "arm64": "aarch64",
    "arm": "armv7",
    "armv7a": "armv7",
    "armv7l": "armv7",
    "riscv64gc": "riscv64",
}
_TRIPLE = re.compile(r"(\w+)(?:(?:-\w+)?-linux(?:-(\w+))?)?")


def levels(architecture: str) -> dict[str, Isa]:
    """An architecture's instruction sets, best first."""
    return {
        isa.name: isa
        for isa in (*ISAS.values(), *_EXPORT_ONLY_LEVELS)
        if isa.architecture == architecture and not isa.has_tiles  # those need Linux's leave
    }


def machine(target: str | None, isa: str | None) -> Hardware:
    """The hardware to compile for: the host, or `target` at `isa` or at its usual level."""
    architecture = host().isa.architecture if target is None else _architecture(target)
    offered = levels(architecture)
    if isa is None:
        level = host().isa if target is None else offered[USUAL_LEVELS[architecture]]
        level = offered["avx512-vnni"] if level.has_tiles else level
    else:
        checked_choice(f"isa, for {architecture},", isa, tuple(offered))
        level = offered[isa]
    triple = f"{architecture}-unknown-linux-{_ENVIRONMENTS[architecture]}"
    return Hardware(level, Target(triple, level.cpu, level.features))


def _architecture(triple: str) -> str:
    """A triple's architecture. The code calls no C library, so glibc and musl are alike."""
    if not isinstance(triple, str):
        raise TypeError(f"target must be a string such as 'aarch64-linux-gnu', got {triple!r}")
    if match := _TRIPLE.fullmatch(triple):
        architecture = _ALIASES.get(match[1], match[1])
        usual = _ENVIRONMENTS.get(architecture)
        if usual and match[2] in (None, usual, usual.replace("gnu", "musl")):
            return architecture
    raise ValueError(f"cannot export for {triple!r}; the targets are {', '.join(TRIPLES)}")
