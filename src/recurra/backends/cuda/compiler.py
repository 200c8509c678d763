"""CUDA C++ to machine code, by NVRTC and through the disk cache. It needs no driver and no GPU."""

import io
import logging
import time
from typing import NamedTuple

from recurra.backends.cuda.device import Kernel
from recurra.jit import cache

logger = logging.getLogger("recurra")


class Compiled(NamedTuple):
    cubin: bytes
    log: str  # with the assembler's count of registers and spills


def nvrtc_version() -> tuple[int, int]:
    from cuda.bindings import nvrtc

    _, major, minor = nvrtc.nvrtcVersion()
    return major, minor


def compile_kernel(kernel: Kernel, capability: int) -> Compiled:
    from cuda.core import Program, ProgramOptions

    # A hit in NVRTC's own cache leaves no log. Before 12.9 it has no cache, and refuses the option.
    no_cache = nvrtc_version() >= (12, 9)
    options = ProgramOptions(
        arch=f"sm_{capability}", std="c++17", ptxas_options="-v", no_cache=no_cache
    )
    log = io.StringIO()
    code = Program(kernel.source, "c++", options).compile("cubin", logs=log).code
    return Compiled(bytes(code), log.getvalue())


def cubin(kernel: Kernel, capability: int) -> bytes:
    start = time.perf_counter()
    key = cache.key("cubin", nvrtc_version(), capability, kernel.source)
    data, how = cache.read(key), "loaded"
    if data is None:
        data, how = compile_kernel(kernel, capability).cubin, "compiled"
        cache.write(key, data)
    logger.info("%s a %s in %.0f ms", how, kernel.label, (time.perf_counter() - start) * 1e3)
    return data
