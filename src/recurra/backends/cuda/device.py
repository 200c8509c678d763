"""What the back end needs from its host framework, and from the CUDA driver."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from recurra.backends.cuda.hardware import Gpu
from recurra.stack.schedule import Array

# The host's array in device memory. It has a `shape`, and slices are views.
DeviceArray = Any
# Buffers that only this back end has; all are int64, and any may be absent.
LENGTHS = "lengths"  # [batch]; the kernels limit each to 0..steps
OFFSETS = "offsets"  # [steps], the first row of each step of packed data; needs the lengths
SEED = "seed"  # [1], for dropout; in memory, so that each replay of a CUDA graph can have its own


class Kernel(NamedTuple):
    """CUDA C++ with one entry point, `recurra_kernel`, which takes one structure by value."""

    label: str
    source: str
    threads: int  # in a block
    shared_bytes: int = 0
    cluster: int = 1  # blocks in a cluster, along x
    cooperative: bool = False  # all blocks must run at once


class LaunchRefused(RuntimeError):
    """The GPU has no room for a launch. Nothing was queued, and other kernels can still run."""


class Launcher(Protocol):
    """One GPU: `driver.Driver`, or a stand-in for it."""

    @property
    def software(self) -> str:
        """The versions of the driver and of the compiler."""

    @property
    def model(self) -> Gpu:
        """`hardware` without its clusters, which cannot be asked for without a CUDA context."""

    @property
    def hardware(self) -> Gpu: ...

    def launch(self, kernel: Kernel, grid: tuple[int, int], arguments: bytes, stream: int) -> None:
        """Queues the kernel, compiling it on first use. It may raise `LaunchRefused`."""


class Device(Protocol):
    """Memory and cuBLAS. All work is queued on `stream()`, and nothing waits for it.

    An array is dropped as soon as the last work on it is queued, so its memory may be used again
    only in the stream's order.
    """

    @property
    def launcher(self) -> Launcher: ...

    def stream(self) -> int:
        """The `CUstream` of the calling thread."""

    def cublas(self) -> tuple[Any, int]:
        """The library, and a handle that is the calling thread's alone and is set to `stream()`."""

    def empty(self, shape: tuple[int, ...], dtype: str) -> DeviceArray:
        """Contiguous and aligned to 16 bytes, of "float32", "float16" or "bfloat16"."""

    def zeros(self, shape: tuple[int, ...], dtype: str) -> DeviceArray: ...

    def upload(self, array: Array) -> DeviceArray:
        """A copy of a small NumPy array."""

    def address(self, array: DeviceArray, /) -> int: ...

    def add_column_sums(self, targets: Sequence[DeviceArray], matrix: DeviceArray) -> None:
        """Adds `matrix.sum(0)` to each target: one dtype, with sums in float32."""
