"""Stands in for the driver: it builds kernels, and runs the launches that a GPU would accept."""

import ctypes
import functools
import hashlib
import os
import random
import subprocess
import threading
from pathlib import Path

from recurra.backends.cuda.hardware import MAX_ARGUMENT_BYTES, Gpu
from recurra.jit import cache

HERE = Path(__file__).parent
# So few multiprocessors that small problems already make teams take several tiles in turn.
SMALL = Gpu("emulated", 90, 6, 227 << 10, (3, 1))
_FLAGS = ["-std=c++17", "-shared", "-fPIC", "-pipe", "-fno-strict-aliasing", f"-I{HERE}"]
_KERNEL_FLAGS = ['-DRECURRA_SHIM="shim.h"', "-nostdlib", "-fno-exceptions", "-fno-gnu-unique"]
_HEADERS = "".join(path.read_text() for path in sorted(HERE.glob("*.h")))
_one_at_a_time = threading.Lock()


class EmulationError(RuntimeError):
    """A launch was refused, or a kernel went wrong."""


class _Launch(ctypes.Structure):
    _fields_ = (
        ("entry", ctypes.c_void_p),
        ("arguments", ctypes.c_char_p),
        *((n, ctypes.c_int) for n in ("x", "y", "threads", "shared", "cluster", "cooperative")),
        ("seed", ctypes.c_uint),
    )


def _built(source, flags):
    key = hashlib.sha256(repr((source, _HEADERS, flags)).encode()).hexdigest()
    path = cache.directory() / f"emulated-{key}.so"
    if not path.exists():
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        partial = f"{path}.{os.getpid()}"
        command = ["g++", *_FLAGS, "-x", "c++", "-", *flags, "-o", partial]
        done = subprocess.run(command, input=source, text=True, capture_output=True)
        if done.returncode:
            raise RuntimeError(f"g++ failed:\n{done.stderr[:4000]}")
        os.replace(partial, path)
    return str(path)


@functools.cache
def _machine():
    machine = ctypes.CDLL(_built((HERE / "machine.cpp").read_text(), ["-O2"]), ctypes.RTLD_GLOBAL)
    machine.machine_launch.restype = ctypes.c_char_p
    return machine


@functools.cache
def _library(source):
    _machine()
    return ctypes.CDLL(_built(source, ["-O0", *_KERNEL_FLAGS]))


class Emulator:
    """`seed` fixes the order in which threads run. `launches` lists each (kernel, grid) so far."""

    software = "no driver, g++"

    def __init__(self, hardware=SMALL, seed=0):
        self.model = hardware._replace(clusters=())
        self.hardware, self.launches, self._random = hardware, [], random.Random(seed)

    def launch(self, kernel, grid, arguments, stream):
        with _one_at_a_time:
            library = _library(kernel.source)
            self._check(library, kernel, grid, arguments)
            self.launches.append((kernel, grid))
            entry = ctypes.cast(library.entry, ctypes.c_void_p)
            shape = *grid, kernel.threads, kernel.shared_bytes, kernel.cluster, kernel.cooperative
            launch = _Launch(entry, arguments, *shape, self._random.getrandbits(31))
            if failure := _machine().machine_launch(ctypes.byref(launch)):
                raise EmulationError(f"{kernel.label}: {failure.decode()}")

    def _check(self, library, kernel, grid, arguments):
        def declared(name):
            return ctypes.c_int.in_dll(library, name).value

        (x, y), hardware = grid, self.hardware
        rules = {
            "the size of the arguments": len(arguments) == declared("argument_bytes"),
            "the limit on arguments": len(arguments) <= MAX_ARGUMENT_BYTES,
            "the launch bound": kernel.threads <= min(declared("launch_bound"), 1024),
            "whole warps": kernel.threads > 0 and kernel.threads % 32 == 0,
            "the limits of a grid": 0 < x < 1 << 31 and 0 < y < 1 << 16,
            "the limit on shared memory": kernel.shared_bytes <= hardware.shared_bytes,
            "the limit on clusters": kernel.cluster <= hardware.cluster_blocks,
            "whole clusters": x % kernel.cluster == 0,
            "the room for a cooperative grid": not kernel.cooperative
            or (hardware.cooperative and x * y <= hardware.multiprocessors),
        }
        if broken := [rule for rule, holds in rules.items() if not holds]:
            raise EmulationError(f"{kernel.label}: the launch violates {' and '.join(broken)}")
