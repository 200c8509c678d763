"""Loads and launches kernels through the CUDA driver, in the context that frameworks use too."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import logging
from collections.abc import Iterator
from typing import Any

from recurra.backends.cuda import compiler
from recurra.backends.cuda.device import Kernel, LaunchRefused
from recurra.backends.cuda.hardware import CLUSTER_SIZES, OLDEST, Gpu
from recurra.backends.interface import CannotRun
from recurra.base.caching import cached_property
from recurra.base.threads import fork_safe_lock

logger = logging.getLogger("recurra")
_PORTABLE_CLUSTER = 8
_EMPTY_KERNEL = 'extern "C" __global__ void recurra_kernel() {}'
# These leave the context sound, and nothing queued.
_REFUSALS = (
    "CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE",
    "CUDA_ERROR_INVALID_CLUSTER_SIZE",
    "CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES",
    "CUDA_ERROR_NOT_SUPPORTED",
)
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
        from cuda.bindings import driver as api
    except ImportError as error:
        raise CannotRun(f"it needs Recurra's `cuda` extra ({error})") from error
    try:
        result = Driver(api, ordinal)
    except RuntimeError as error:
        raise CannotRun(f"the NVIDIA driver gives no GPU {ordinal} ({error})") from error
    if (capability := result.model.capability) < OLDEST:
        raise CannotRun(f"it needs sm_{OLDEST} or later; {result.model.name} is sm_{capability}")
    try:
        major, _ = compiler.nvrtc_version()
    except RuntimeError as error:
        raise CannotRun(f"it needs NVRTC, from the package nvidia-cuda-nvrtc ({error})") from error
    compiler.require_architecture(capability)
    if major > result.version // 1000:
        raise CannotRun(
            f"the driver is for CUDA {result.version // 1000}, and cannot load the code of "
            f"NVRTC {major}: install the cuda-bindings of PyTorch's CUDA version"
        )
    return result


def _checked(result: tuple[Any, ...]) -> Any:
    """The bindings return a status, and then what was asked for."""
    if status := result[0]:
        kind = LaunchRefused if status.name in _REFUSALS else RuntimeError
        raise kind(f"the CUDA driver reports {status.name}")
    return result[-1]


class Driver:
    """The launcher of one GPU. `api` is `cuda.bindings.driver`."""

    def __init__(self, api: Any, ordinal: int) -> None:
        self._api = api
        _checked(api.cuInit(0))
        self._device = _checked(api.cuDeviceGet(ordinal))
        self._functions: dict[Kernel, Any] = {}
        self._configured = functools.lru_cache(maxsize=1024)(self._configure)
        self.version = int(_checked(api.cuDriverGetVersion()))
        major, minor = (self._attribute(f"COMPUTE_CAPABILITY_{n}") for n in ("MAJOR", "MINOR"))
        self.model = Gpu(
            _checked(api.cuDeviceGetName(256, self._device)).split(b"\0")[0].decode(),
            10 * major + minor,
            self._attribute("MULTIPROCESSOR_COUNT"),
            self._attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
            cooperative=bool(self._attribute("COOPERATIVE_LAUNCH")),
        )

    @property
    def software(self) -> str:
        cuda, nvrtc = (
            f"{self.version // 1000}.{self.version % 1000 // 10}",
            compiler.nvrtc_version(),
        )
        return f"driver for CUDA {cuda}, NVRTC {nvrtc[0]}.{nvrtc[1]}"

    @cached_property
    def hardware(self) -> Gpu:
        clustered = self.model.capability >= 90 and self._attribute("CLUSTER_LAUNCH")
        return self.model._replace(clusters=tuple(self._clusters())) if clustered else self.model

    def launch(self, kernel: Kernel, grid: tuple[int, int], arguments: bytes, stream: int) -> None:
        api, (config, function) = self._api, self._configured(kernel, grid, stream)
        # A list of one pointer, to the structure. The driver copies it before it returns.
        parameters = ctypes.c_char_p(arguments)
        _checked(api.cuCtxPushCurrent(self._context))  # `_current`, without a generator's cost
        try:
            _checked(api.cuLaunchKernelEx(config, function, ctypes.addressof(parameters), 0))
        finally:
            api.cuCtxPopCurrent()

    @cached_property
    def _context(self) -> Any:
        """Made at the first need, as a context takes hundreds of megabytes."""
        return _checked(self._api.cuDevicePrimaryCtxRetain(self._device))

    @contextlib.contextmanager
    def _current(self) -> Iterator[None]:
        _checked(self._api.cuCtxPushCurrent(self._context))
        try:
            yield
        finally:
            self._api.cuCtxPopCurrent()

    def _attribute(self, name: str) -> int:
        key = getattr(self._api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(_checked(self._api.cuDeviceGetAttribute(key, self._device)))

    def _clusters(self) -> Iterator[int]:
        """`Gpu.clusters`, asked of a kernel whose shared memory fills a multiprocessor."""
        for size in CLUSTER_SIZES:
            kernel = Kernel(
                "kernel with no work", _EMPTY_KERNEL, 256, self.model.shared_bytes, size
            )
            try:
                config, function = self._configure(kernel, (size, 1), 0)
                with self._current():
                    count = int(_checked(self._api.cuOccupancyMaxActiveClusters(function, config)))
            except RuntimeError as error:
                logger.info("no clusters of %d blocks: %s", size, error)
                return
            if not count:
                return
            yield count

    def _configure(self, kernel: Kernel, grid: tuple[int, int], stream: int) -> tuple[Any, Any]:
        """The driver's description of a launch, which no launch changes, and the function."""
        api = self._api
        config = api.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = *grid, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = kernel.threads, 1, 1
        config.sharedMemBytes, config.hStream = kernel.shared_bytes, api.CUstream(stream)
        attribute, kinds = api.CUlaunchAttribute(), api.CUlaunchAttributeID
        if kernel.cluster > 1:
            attribute.id = kinds.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
            size = attribute.value.clusterDim
            size.x, size.y, size.z = kernel.cluster, 1, 1
        elif kernel.cooperative:
            attribute.id, attribute.value.cooperative = kinds.CU_LAUNCH_ATTRIBUTE_COOPERATIVE, 1
        if kernel.cluster > 1 or kernel.cooperative:
            config.attrs, config.numAttrs = [attribute], 1
        return config, self._functions.get(kernel) or self._load(kernel)

    def _load(self, kernel: Kernel) -> Any:
        """Modules are never unloaded: a captured graph may still hold their kernels."""
        api = self._api
        with _loading, self._current():
            if kernel not in self._functions:
                cubin = compiler.cubin(kernel, self.model.capability)
                module = _checked(api.cuModuleLoadData(cubin))
                function = _checked(api.cuModuleGetFunction(module, b"recurra_kernel"))
                settings = {"MAX_DYNAMIC_SHARED_SIZE_BYTES": kernel.shared_bytes}
                if kernel.cluster > _PORTABLE_CLUSTER:
                    settings["NON_PORTABLE_CLUSTER_SIZE_ALLOWED"] = 1
                for name, value in settings.items():
                    key = getattr(api.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
                    _checked(api.cuFuncSetAttribute(function, key, value))
                self._functions[kernel] = function
        return self._functions[kernel]
