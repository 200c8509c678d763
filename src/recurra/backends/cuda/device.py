"""What the back end needs from its host framework, and from the CUDA driver."""

from typing import Any, NamedTuple, Protocol

from recurra.backends.cuda.hardware import Gpu
from recurra.stack.schedule import Array

# The host's array in device memory. It has `shape`, `reshape` and `T`, and slices are views.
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


class Launcher(Protocol):
    """One GPU: `driver.Driver`, or a stand-in for it."""

    @property
    def hardware(self) -> Gpu: ...

    def launch(self, kernel: Kernel, grid: tuple[int, int], arguments: bytes, stream: int) -> None:
        """Queues the kernel, compiling it on first use."""


class Device(Protocol):
    """Memory and large products. All work is queued on `stream()`, and nothing waits for it.

    An array is dropped as soon as the last work on it is queued, so its memory may be used again
    only in the stream's order. Matrices may be slices, or transposes of slices.
    """

    @property
    def launcher(self) -> Launcher: ...

    def stream(self) -> int:
        """The `CUstream` of the calling thread."""

    def empty(self, shape: tuple[int, ...], dtype: str) -> DeviceArray:
        """Contiguous and aligned to 16 bytes, of "float32", "float16" or "bfloat16"."""

    def zeros(self, shape: tuple[int, ...], dtype: str) -> DeviceArray: ...

    def upload(self, array: Array) -> DeviceArray:
        """A copy of a small NumPy array."""

    def address(self, array: DeviceArray) -> int: ...

    def multiply(self, out: DeviceArray, left: DeviceArray, right: DeviceArray, add: bool) -> None:
        """`out = left @ right`, or `out +=` with `add`: one dtype, with sums in float32."""

    def add_column_sums(self, out: DeviceArray, matrix: DeviceArray) -> None:
        """`out += matrix.sum(0)`: one dtype, with sums in float32."""
