"""Lends CUDA tensors, their stream and a cuBLAS handle to a program: a `runner.TensorMemory`.

Everything is queued on the caller's stream. No value is read back, and nothing waits for the GPU.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from recurra.backends.cuda.device import LENGTHS, SEED, Launcher
from recurra.backends.dispatch import gpu
from recurra.backends.dispatch.request import precision
from recurra.backends.interface import Program
from recurra.stack.schedule import Array, Schedule
from recurra.torch.execution.call import LayerCall
from recurra.torch.execution.checks import check_memory
from recurra.torch.execution.context import allows_tf32, dtype_name
from recurra.torch.execution.stack import Shape, Stack


class TensorDevice:
    """PyTorch as the cuda back end's `Device`. `place` must be the current device while it runs."""

    address = staticmethod(Tensor.data_ptr)

    def __init__(self, launcher: Launcher, place: torch.device) -> None:
        self.launcher, self.place = launcher, place

    def stream(self) -> int:
        return torch._C._cuda_getCurrentRawStream(self.place.index)

    def cublas(self) -> tuple[Any, int]:
        return _cublas(), torch._C._cuda_getCurrentBlasHandle()

    def empty(self, shape: Shape, dtype: str) -> Tensor:
        return torch.empty(*shape, dtype=getattr(torch, dtype), device=self.place)

    def zeros(self, shape: Shape, dtype: str) -> Tensor:
        return torch.zeros(*shape, dtype=getattr(torch, dtype), device=self.place)

    def upload(self, array: Array) -> Tensor:
        """Only a copy from pinned memory is sure not to wait."""
        staged = torch.from_numpy(array.copy())
        staged = staged.pin_memory() if self.place.type == "cuda" else staged
        return staged.to(self.place, non_blocking=True)

    def add_column_sums(self, targets: Sequence[Tensor], matrix: Tensor) -> None:
        sums = matrix.sum(0, dtype=torch.float32)
        for target in targets:
            target.add_(sums)


@functools.cache
def _cublas() -> Any:
    from recurra.backends.cuda import cublas

    return cublas.loaded(int(str(torch.version.cuda).partition(".")[0]))


def program(stack: Stack, schedule: Schedule, x: Tensor) -> Program:
    chosen = precision(dtype_name(x.dtype), allows_tf32())
    return gpu.program(schedule, chosen, x.device.index or 0, stack.algorithm)


def readable(name: str, tensor: Tensor) -> Tensor:
    if tensor.layout is torch.strided and tensor.data_ptr() and not tensor.is_neg():
        return tensor.contiguous()
    check_memory(name, tensor)
    if tensor._is_zerotensor():
        return tensor.new_zeros(tensor.shape)
    return tensor.detach().resolve_neg().contiguous()


def writable(tensor: Tensor) -> Tensor:
    return readable("the tape", tensor)


def weight(stack: Stack, name: str, tensor: Tensor) -> Tensor:
    return readable(name, tensor)


def new(like: Tensor, shape: Shape, zeroed: bool = False) -> tuple[Tensor, Tensor]:
    tensor = like.new_zeros(shape) if zeroed else like.new_empty(shape)
    return tensor, tensor


def new_tape(stack: Stack, x: Tensor, size: int) -> Tensor:
    return x.new_empty(size, dtype=stack.dtype)


def launch(
    program: Program,
    call: LayerCall,
    buffers: dict[str, Any],
    weights: dict[str, Any],
    gradients: dict[str, Any],
) -> None:
    """Lengths and a seed that lie on the GPU are handed over there, and never read."""
    place, extent = call.x.device, call.extent
    assert extent
    with torch.cuda._DeviceGuard(call.x.get_device()):
        if call.lengths is not None and extent.lengths is None:
            buffers[LENGTHS] = lengths = readable(LENGTHS, call.lengths).to(place, torch.int64)
            within = ((lengths >= 0) & (lengths <= extent.steps)).all()
            torch._assert_async(within, "lengths must be between 0 and the number of steps")
        if call.seed is not None:
            buffers[SEED] = call.seed.to(place, torch.int64).reshape(1)
        device = TensorDevice(gpu.launcher(place.index or 0), place)
        program.run(extent, buffers, weights, gradients, device)
