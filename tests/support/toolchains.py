"""How a C program is built for each export target, and what runs it. A row is keyed by its target.

`make test-full` installs the Linux ones, and `make test-platforms` the others.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

SOURCES = Path(__file__).parent / "c"
STRICT = ["-O1", "-Wall", "-Wextra", "-Werror", "-pedantic"]


class Toolchain(NamedTuple):
    compiler: str
    flags: tuple = ()  # these follow the sources
    runner: tuple = ()  # the program's path follows these
    system: tuple = (SOURCES / "hosted.c",)  # the sources that the harness needs
    program: str = "program"


def _linux(triple, architecture, *flags):
    return Toolchain(f"{triple}-gcc", (*_GNU, "-static", *flags), (f"qemu-{architecture}",))


def _cortex_m(cpu, board, triple="thumbv7em-none-eabihf"):
    flags = f"--target={triple} -mcpu={cpu} -ffreestanding -nostdlib -Wl,--fatal-warnings".split()
    emulator = f"qemu-system-arm -M {board} -nic none -display none -semihosting -kernel".split()
    script = "-T", SOURCES / "cortex_m.ld"
    return Toolchain("clang-19", (*flags, *script), tuple(emulator), (SOURCES / "cortex_m.c",))


_GNU = "-lm", "-Wl,--fatal-warnings"
_MINGW = Toolchain("x86_64-w64-mingw32-gcc", _GNU, ("wine",), program="program.exe")
_WASM = "--target=wasm32 -ffreestanding -nostdlib -Wl,--no-entry,--export=main,--import-undefined"
X86, ARM64, ARM, RISCV = (
    "x86_64-linux-gnu",
    "aarch64-linux-gnu",
    "arm-linux-gnueabihf",
    "riscv64-linux-gnu",
)
TOOLCHAINS = {
    None: Toolchain("gcc", _GNU[: 1 + (sys.platform != "darwin")], program="program.exe"),
    X86: _linux(X86, "x86_64"),
    ARM64: _linux(ARM64, "aarch64"),
    ARM: _linux(ARM, "arm"),
    RISCV: _linux(RISCV, "riscv64"),
    # Android's objects call nothing, so they run in a Linux program. On armv7 it passes floats in
    # other registers, but the exported functions take none.
    "aarch64-linux-android": _linux(ARM64, "aarch64"),
    "armv7-linux-androideabi": _linux(ARM, "arm", "-Wl,--no-warn-mismatch"),
    "x86_64-linux-android": _linux(X86, "x86_64"),
    "x86_64-windows": _MINGW,
    "x86_64-mingw32": _MINGW,
    "wasm32": Toolchain("clang-19", tuple(_WASM.split()), ("node", SOURCES / "wasm.mjs"), ()),
    "cortex-m4": _cortex_m("cortex-m4", "mps2-an386"),
    "cortex-m7": _cortex_m("cortex-m7", "mps2-an500"),
    "cortex-m55": _cortex_m("cortex-m55", "mps3-an547", "thumbv8.1m.main-none-eabihf"),
}


def build(folder, *sources, target=None, flags=("-std=c99",), compiler="gcc"):
    chain = TOOLCHAINS[target]
    name = chain.compiler.replace("gcc", compiler)
    if sys.platform != "linux" and not shutil.which(name):
        pytest.skip(f"{name} is not installed")
    own = [flag for flag in chain.flags if not (flag == "-static" and "-shared" in flags)]
    command = [name, *STRICT, *flags, *sources, *own, "-o", chain.program]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0 and not done.stderr, done.stderr
    return folder / chain.program


def execute(program, target=None, cpu=None):
    """`cpu` is qemu-user's name for a processor that has no more than the level under test."""
    runner = [*TOOLCHAINS[target].runner, *(["-cpu", cpu] if cpu else [])]
    command = [program] if target == X86 and not cpu else [*runner, program]
    done = subprocess.run(
        command,
        cwd=program.parent,
        env=os.environ | {"WINEDEBUG": "-all"},
        input=b"",
        capture_output=True,
        timeout=120,
    )
    assert done.returncode == 0, (done.returncode, done.stderr)
    return done.stdout
