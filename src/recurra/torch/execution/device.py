"""A GPU as the cuda back end sees it: PyTorch's memory, stream and matrix products."""

import functools

import torch
from torch import Tensor

from recurra.backends.cuda.device import Launcher


@functools.cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def allows_tf32() -> bool:
    """The setting that cuDNN's recurrent kernels obey. `cudnn.allow_tf32` sets it too."""
    return bool(torch.backends.cudnn.rnn.fp32_precision == "tf32")  # type: ignore[attr-defined]


class TensorDevice:
    """A `recurra.backends.cuda.device.Device`. An emulated GPU's `place` is the CPU."""

    def __init__(self, launcher: Launcher, place: torch.device) -> None:
        self.launcher, self.place = launcher, place

    def stream(self) -> int:
        return torch.cuda.current_stream(self.place).cuda_stream if self.place.type == "cuda" else 0

    def empty(self, shape: tuple[int, ...], dtype: str) -> Tensor:
        return torch.empty(shape, dtype=getattr(torch, dtype), device=self.place)

    def zeros(self, shape: tuple[int, ...], dtype: str) -> Tensor:
        return torch.zeros(shape, dtype=getattr(torch, dtype), device=self.place)

    def address(self, array: Tensor) -> int:
        return array.data_ptr()

    def multiply(self, out: Tensor, left: Tensor, right: Tensor, add: bool) -> None:
        out.addmm_(left, right, beta=int(add))  # with a beta of 0, `out` is not read

    def add_column_sums(self, out: Tensor, matrix: Tensor) -> None:
        out.add_(matrix.sum(0, dtype=torch.float32))
