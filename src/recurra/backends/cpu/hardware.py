"""Instruction sets as data, and what this machine has."""

from __future__ import annotations

import functools
import os
import platform
from typing import NamedTuple

from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found]

from recurra.backends.interface import CannotRun
from recurra.base.limits import MAX_THREADS
from recurra.base.system import system as host_system
from recurra.jit.target import Target

_SYSTEMS = {"linux": "unknown-linux-gnu", "darwin": "apple-darwin", "win32": "pc-windows-msvc-elf"}


class Isa(NamedTuple):
    name: str
    architecture: str
    cpu: str  # LLVM's name for the level
    features: str
    needs: tuple[str, ...]  # NumPy's names for the features, or else Linux's
    vector_bytes: int
    accumulators: int  # the registers that a product's tile may fill
    panel_widths: tuple[int, ...]  # vectors in a packed panel, best first
    interleave: int  # vectors that a fused loop takes at once, to hide the latency of gate maths
    converts_half: bool = False
    byte_dot: str = ""  # its instruction for products of bytes: "pairs", "vnni" or "sdot"
    two_halves: bool = False  # the cores run each instruction as two of half the width
    bfloat16_dot: str = ""  # its instruction for such products: "amx", "vdpbf16ps" or "bfdot"
    splits_float32: bool = False  # six products of bfloat16 parts beat one of float32
    proven: bool = True  # `make matrix-check` has passed on it; else only RECURRA_ISA chooses it
    zeroes_tiny_states: bool = False  # subnormals are slow on it, and it has no mode to flush them
    unpacks_16_bits: bool = False  # within the cache, such weights are slower than float32

    @property
    def has_tiles(self) -> bool:
        """Whether it has AMX, which multiplies bytes too."""
        return self.bfloat16_dot == "amx"

    def target(self, system: str | None = None) -> Target:
        """On this system, or on the one that `system` names as `sys.platform` would."""
        own = None if system else host_system.triples.get(self.architecture)
        triple = own or f"{self.architecture}-{_SYSTEMS[system or 'linux']}"
        return Target(triple, self.cpu, self.features)


_SSE2 = Isa("sse2", "x86_64", "x86-64", "", (), 16, 10, (2, 1), 2)
_AVX2 = Isa(
    "avx2", "x86_64", "x86-64-v3", "", ("AVX2", "FMA3", "F16C"), 32, 12, (2, 3, 1), 2, True, "pairs"
)
_AVX512 = _AVX2._replace(
    name="avx512",
    cpu="x86-64-v4",
    features="-prefer-256-bit",
    needs=("AVX512F", "AVX512CD", "AVX512VL", "AVX512BW", "AVX512DQ"),
    vector_bytes=64,
    accumulators=24,
    panel_widths=(4, 3, 2, 1),
    interleave=4,
)
_NEON = Isa(
    "neon", "aarch64", "generic", "+neon,-outline-atomics", (), 16, 20, (4, 3, 2, 1), 4, True
)._replace(unpacks_16_bits=True)


def _with_dot(isa: Isa, name: str, feature: str, need: str, byte_dot: str) -> Isa:
    tuning = "+fast-dpwssd" if byte_dot == "vnni" else ""  # or LLVM splits vpdpwssd in two
    features = ",".join(filter(None, [isa.features, f"+{feature}", tuning]))
    return isa._replace(name=name, features=features, needs=(*isa.needs, need), byte_dot=byte_dot)


_AVX512_VNNI = _with_dot(_AVX512, "avx512-vnni", "avx512vnni", "AVX512VNNI", "vnni")
_NEON_DOT = _with_dot(_NEON, "neon-dot", "dotprod", "ASIMDDP", "sdot")
_AVX512_BF16 = _AVX512_VNNI._replace(
    name="avx512-bf16",
    features=f"{_AVX512_VNNI.features},+avx512bf16",
    needs=(*_AVX512_VNNI.needs, "avx512_bf16"),
    bfloat16_dot="vdpbf16ps",
    proven=False,
)
_AMX = _AVX512_BF16._replace(
    name="amx",
    features=f"{_AVX512_BF16.features},+amx-tile,+amx-bf16,+amx-int8",
    needs=(*_AVX512_BF16.needs, "amx_tile", "amx_bf16", "amx_int8"),
    bfloat16_dot="amx",
    splits_float32=False,
    proven=False,
)
_NEON_BF16 = _NEON_DOT._replace(
    name="neon-bf16",
    features=f"{_NEON_DOT.features},+bf16",
    needs=(*_NEON_DOT.needs, "bf16"),
    bfloat16_dot="bfdot",
    proven=False,
)

ISAS = {  # best first
    isa.name: isa
    for isa in (
        _AMX,
        _AVX512_BF16,
        _AVX512_VNNI,
        _AVX512,
        _with_dot(_AVX2, "avx2-vnni", "avxvnni", "avx_vnni", "vnni"),
        _AVX2,
        _SSE2,
        _NEON_BF16,
        _NEON_DOT,
        _NEON,
    )
}

_ZEN_4 = "AuthenticAMD", 25  # the rest of that family has no AVX-512


class Hardware(NamedTuple):
    isa: Isa  # decides vector widths and tiles
    target: Target  # decides instructions; another level's plans can run on this one's
    l2_bytes: int = 1 << 20
    name: str = ""
    l2_caches: int = MAX_THREADS  # among the cores that the process may use

    def l2_share(self, threads: int) -> int:
        """Each thread's bytes of L2. Hyperthreads, and the cores of a cluster, share one."""
        return self.l2_bytes * min(threads, self.l2_caches) // threads

    @property
    def level(self) -> Isa:
        """The level whose instructions the target has."""
        target = self.target
        wanted = target.architecture, target.cpu, target.features
        levels = (i for i in ISAS.values() if (i.architecture, i.cpu, i.features) == wanted)
        return next(levels, self.isa)


_processor = functools.cache(host_system.processor)


def supported() -> list[Isa]:
    """The levels whose instructions this processor has, best first."""
    machine = host_system.architecture()
    has = {*filter(__cpu_features__.get, __cpu_features__), *_processor().features}
    return [isa for isa in ISAS.values() if isa.architecture == machine and has >= {*isa.needs}]


@functools.cache
def permitted(isa: Isa) -> bool:
    """Linux lets a process use AMX only once it has asked, and may refuse."""
    return not isa.has_tiles or host_system.request_tiles()


def runnable() -> list[Isa]:
    """The levels that are used unasked on this machine, best first."""
    return [isa for isa in supported() if isa.proven and permitted(isa)]


def bfloat16_instruction() -> str:
    """This processor's best, whether or not Recurra uses it."""
    return next((isa.bfloat16_dot for isa in supported()), "")


def obstacle() -> str | None:
    """Why the cpu back end cannot run in this process, if it cannot."""
    if host_system.architecture() not in host_system.triples:
        systems = "64-bit Linux or macOS on x86-64 or Arm, or Windows on x86-64"
        return f"it needs {systems}, not {platform.platform()}"
    try:
        host_system.executable(b"\0")
    except OSError as error:  # as under systemd's `MemoryDenyWriteExecute`
        return str(error)
    return None


@functools.cache
def host() -> Hardware:
    """This machine at its best level, or at the one that `RECURRA_ISA` names."""
    if not (levels := {isa.name: isa for isa in supported()}):
        raise CannotRun(f"the cpu back end cannot run here: {obstacle()}")
    name = os.environ.get("RECURRA_ISA") or runnable()[0].name
    if name not in levels:
        raise ValueError(f"RECURRA_ISA is {name!r}; this machine runs {', '.join(levels)}")
    if not permitted(levels[name]):
        raise ValueError(f"RECURRA_ISA is {name!r}, but Linux refuses this process the AMX tiles")
    isa, processor = levels[name], _processor()
    core = processor.vendor, processor.family
    isa = isa._replace(two_halves=isa.vector_bytes == 64 and core == _ZEN_4)
    found = Hardware(isa, isa.target(), name=processor.name)
    if caches := host_system.l2_caches():
        found = found._replace(l2_bytes=min(caches), l2_caches=len(caches))
    return found
