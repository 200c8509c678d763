"""CUDA C++ to machine code, by NVRTC and through the disk cache. It needs no driver and no GPU."""

import logging
import time
from typing import Any, NamedTuple

from recurra.backends.cuda.device import Kernel
from recurra.backends.interface import CannotRun
from recurra.jit import cache

logger = logging.getLogger("recurra")


class Compiled(NamedTuple):
    cubin: bytes
    log: str  # with the assembler's count of registers and spills


def nvrtc_version() -> tuple[int, int]:
    from cuda.bindings import nvrtc

    _, major, minor = nvrtc.nvrtcVersion()
    return major, minor


def require_architecture(capability: int) -> None:
    from cuda.bindings import nvrtc

    if capability not in (known := _checked(nvrtc.nvrtcGetSupportedArchs())):
        major, minor = nvrtc_version()
        raise CannotRun(
            f"NVRTC {major}.{minor} cannot compile for sm_{capability}, only for "
            + ", ".join(f"sm_{each}" for each in known)
        )


def compile_kernel(kernel: Kernel, capability: int) -> Compiled:
    from cuda.bindings import nvrtc

    require_architecture(capability)
    options = [f"--gpu-architecture=sm_{capability}".encode(), b"--std=c++17", b"-Xptxas=-v"]
    if nvrtc_version() >= (12, 9):  # a hit in its own cache, which came then, leaves no log
        options.append(b"--no-cache")
    program = _checked(nvrtc.nvrtcCreateProgram(kernel.source.encode(), b"kernel.cu", 0, [], []))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        # The bindings write into the bytes that they are given.
        text = bytes(_checked(nvrtc.nvrtcGetProgramLogSize(program)) + 1)
        _checked(nvrtc.nvrtcGetProgramLog(program, text))
        log = text.rstrip(b"\0").decode(errors="replace")
        if status:
            raise RuntimeError(f"NVRTC reports {status.name} for a {kernel.label}:\n{log}")
        code = bytes(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, code))
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    return Compiled(code, log)


def cubin(kernel: Kernel, capability: int) -> bytes:
    start = time.perf_counter()
    key = cache.key("cubin", nvrtc_version(), capability, kernel.source)
    data, how = cache.read(key), "loaded"
    if data is None:
        data, how = compile_kernel(kernel, capability).cubin, "compiled"
        cache.write(key, data)
    logger.info("%s a %s in %.0f ms", how, kernel.label, (time.perf_counter() - start) * 1e3)
    return data


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise RuntimeError(f"NVRTC reports {result[0].name}")
    return result[-1]
