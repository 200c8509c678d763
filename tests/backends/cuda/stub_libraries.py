"""Loads `stub_libraries.cpp` in the driver's place, for good: use it in a process of its own."""

import ctypes
import subprocess
import tempfile
from pathlib import Path


def load():
    source = Path(__file__).with_suffix(".cpp")
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/libcuda.so.1"
        flags = "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"
        subprocess.run(["g++", *flags, source, "-o", path], check=True)
        return ctypes.CDLL(path)


def told(library):
    """The last launch or product."""
    return (ctypes.c_char * 256).in_dll(library, "told").value.decode()
