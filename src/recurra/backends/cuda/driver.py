"""Loads and launches kernels through the CUDA driver, in the context that frameworks use too."""

from __future__ import annotations

import ctypes
import functools
from typing import Any

from recurra.backends.cuda import compiler
from recurra.backends.cuda.device import Kernel
from recurra.backends.cuda.hardware import OLDEST, Gpu
from recurra.backends.interface import CannotRun
from recurra.base.caching import cached_property
from recurra.base.threads import fork_safe_lock

_PORTABLE_CLUSTER = 8
_ROOMY = 112  # multiprocessors: with so many, groups of them are large enough for clusters of 16
_loading = fork_safe_lock()


@functools.cache
def obstacle(ordinal: int = 0) -> str | None:
    """Why the kernels cannot run on this device, if they cannot."""
    try:
        driver(ordinal)
    except CannotRun as error:
        return str(error)
    return None


@functools.cache
def driver(ordinal: int) -> Driver:
    try:
        import cuda.core  # noqa: F401
        from cuda.bindings import driver as api
    except ImportError as error:
        raise CannotRun(f"it needs Recurra's `cuda` extra ({error})") from error
    try:
        result = Driver(api, ordinal)
    except RuntimeError as error:
        raise CannotRun(f"the NVIDIA driver gives no GPU {ordinal} ({error})") from error
    if (capability := result.hardware.capability) < OLDEST:
        raise CannotRun(f"it needs sm_{OLDEST} or later; {result.hardware.name} is sm_{capability}")
    try:
        compiler.nvrtc_version()
    except RuntimeError as error:
        raise CannotRun(f"it needs NVRTC, from the package nvidia-cuda-nvrtc ({error})") from error
    return result


def _checked(result: tuple[Any, ...]) -> Any:
    """The bindings return a status, and then what was asked for."""
    if result[0]:
        raise RuntimeError(f"the CUDA driver reports {result[0].name}")
    return result[-1]


class Driver:
    """The launcher of one GPU. `api` is `cuda.bindings.driver`."""

    def __init__(self, api: Any, ordinal: int) -> None:
        self._api = api
        _checked(api.cuInit(0))
        self._device = _checked(api.cuDeviceGet(ordinal))
        self._functions: dict[Kernel, tuple[Any, list[Any]]] = {}
        self.hardware = self._describe()

    def launch(self, kernel: Kernel, grid: tuple[int, int], arguments: bytes, stream: int) -> None:
        api = self._api
        _checked(api.cuCtxPushCurrent(self._context))
        try:
            function, attributes = self._functions.get(kernel) or self._load(kernel)
            config = api.CUlaunchConfig()
            config.gridDimX, config.gridDimY, config.gridDimZ = *grid, 1
            config.blockDimX, config.blockDimY, config.blockDimZ = kernel.threads, 1, 1
            config.sharedMemBytes, config.hStream = kernel.shared_bytes, api.CUstream(stream)
            if attributes:
                config.attrs, config.numAttrs = attributes, len(attributes)
            # A list of one pointer, to the structure. The driver copies it before it returns.
            parameters = ctypes.c_char_p(arguments)
            _checked(api.cuLaunchKernelEx(config, function, ctypes.addressof(parameters), 0))
        finally:
            api.cuCtxPopCurrent()

    @cached_property
    def _context(self) -> Any:
        """Made on the first launch, as a context takes hundreds of megabytes."""
        return _checked(self._api.cuDevicePrimaryCtxRetain(self._device))

    def _describe(self) -> Gpu:
        def attribute(name: str) -> int:
            key = getattr(self._api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(_checked(self._api.cuDeviceGetAttribute(key, self._device)))

        name = _checked(self._api.cuDeviceGetName(256, self._device)).split(b"\0")[0].decode()
        major, count = attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("MULTIPROCESSOR_COUNT")
        cluster = 1
        if major >= 9 and attribute("CLUSTER_LAUNCH"):
            cluster = 16 if major in (9, 10) and count >= _ROOMY else _PORTABLE_CLUSTER
        return Gpu(
            name,
            10 * major + attribute("COMPUTE_CAPABILITY_MINOR"),
            count,
            attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
            cluster,
            bool(attribute("COOPERATIVE_LAUNCH")),
        )

    def _load(self, kernel: Kernel) -> tuple[Any, list[Any]]:
        """Modules are never unloaded: a captured graph may still hold their kernels."""
        api = self._api
        with _loading:
            if kernel not in self._functions:
                cubin = compiler.cubin(kernel, self.hardware.capability)
                module = _checked(api.cuModuleLoadData(cubin))
                function = _checked(api.cuModuleGetFunction(module, b"recurra_kernel"))
                settings = {"MAX_DYNAMIC_SHARED_SIZE_BYTES": kernel.shared_bytes}
                if kernel.cluster > _PORTABLE_CLUSTER:
                    settings["NON_PORTABLE_CLUSTER_SIZE_ALLOWED"] = 1
                for name, value in settings.items():
                    key = getattr(api.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
                    _checked(api.cuFuncSetAttribute(function, key, value))
                self._functions[kernel] = function, self._launch_attributes(kernel)
        return self._functions[kernel]

    def _launch_attributes(self, kernel: Kernel) -> list[Any]:
        attribute, kinds = self._api.CUlaunchAttribute(), self._api.CUlaunchAttributeID
        if kernel.cluster > 1:
            attribute.id, size = (
                kinds.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION,
                attribute.value.clusterDim,
            )
            size.x, size.y, size.z = kernel.cluster, 1, 1
        elif kernel.cooperative:
            attribute.id, attribute.value.cooperative = kinds.CU_LAUNCH_ATTRIBUTE_COOPERATIVE, 1
        else:
            return []
        return [attribute]
