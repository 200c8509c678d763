"""Lends CPU tensors to a program, as NumPy views or bare addresses: a `runner.TensorMemory`.

`Tensor.numpy` would forbid a tensor ever to be resized, so views are made in other ways. No
PyTorch operation runs here, since one that started OpenMP would hang a forked child.
"""

import functools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recurra.backends.interface import Program
from recurra.base.limits import require_memory
from recurra.base.memory import WORTH_HUGE_PAGES, WORTH_LEASING, lease
from recurra.base.system import system
from recurra.stack.schedule import Array, Schedule
from recurra.torch.execution.call import LayerCall
from recurra.torch.execution.checks import check_memory
from recurra.torch.execution.host import threads
from recurra.torch.execution.stack import Shape, Stack

# Inductor's allocator takes a third of the time of `torch.empty`.
empty_strided = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
_TYPE_CODES = {torch.float32: np.dtype("float32").str, torch.float64: np.dtype("float64").str}


class _Exported:
    """What NumPy needs in order to view a tensor. The view keeps it, and so the tensor, alive."""

    __slots__ = ("__array_interface__", "tensor")
    __array_interface__: dict[str, Any]
    tensor: Tensor

    def __dlpack__(self, **options: Any) -> Any:
        return torch._C._to_dlpack(self.tensor)


def program(stack: Stack, schedule: Schedule, x: Tensor) -> Program:
    return stack.program(schedule)


def readable(name: str, tensor: Tensor) -> Array:
    if tensor.layout is not torch.strided or tensor.is_neg() or not tensor.data_ptr():
        check_memory(name, tensor)
        return tensor.clone().numpy(force=True)
    return view(tensor)


def view(tensor: Tensor) -> Array:
    """A NumPy view of a plain, dense tensor. It is marked read-only; native code ignores that."""
    exported = _Exported()
    exported.tensor = tensor
    return np.from_dlpack(exported)


def writable(tensor: Tensor) -> Array:
    if not (address := tensor.data_ptr()):
        return readable("the tape", tensor)
    exported = _Exported()
    exported.tensor = tensor
    exported.__array_interface__ = {
        "data": (address, False),
        "shape": tensor.shape,
        "typestr": _TYPE_CODES[tensor.dtype],
    }
    return np.asarray(exported)


def weight(stack: Stack, name: str, tensor: Tensor) -> Array | int:
    """A bare address where the back end takes one, as that costs a tenth of a view."""
    plain = stack.takes_addresses and tensor.is_contiguous() and not tensor.is_neg()
    return (plain and tensor.data_ptr()) or np.ascontiguousarray(readable(name, tensor))


def new(like: Tensor, shape: Shape, zeroed: bool = False) -> tuple[Tensor, Array]:
    """A fresh tensor and a view of it. PyTorch owns the memory, so that users can resize it."""
    strides, size = _dense_layout(shape, dtype := like.dtype)
    array = writable(tensor := empty_strided(shape, strides, dtype))
    if size >= WORTH_HUGE_PAGES:
        system.advise_huge_pages(tensor.data_ptr(), size)
    if zeroed:
        array.fill(0)
    return tensor, array


@functools.lru_cache(maxsize=1024)
def _dense_layout(shape: Shape, dtype: torch.dtype) -> tuple[Shape, int]:
    """The strides and the bytes of a contiguous tensor, which must fit in memory."""
    require_memory(f"a result of shape {tuple(shape)}", size := math.prod(shape) * dtype.itemsize)
    return tuple(math.prod(max(n, 1) for n in shape[k + 1 :]) for k in range(len(shape))), size


def new_tape(stack: Stack, x: Tensor, size: int) -> Tensor:
    if size * stack.dtype.itemsize < WORTH_LEASING:
        return empty_strided((size,), (1,), stack.dtype)  # type: ignore[no-any-return]
    return torch.from_numpy(lease("the tape", (size,), stack.array_dtype))


def launch(
    program: Program,
    call: LayerCall,
    buffers: dict[str, Any],
    weights: dict[str, Any],
    gradients: dict[str, Any],
) -> None:
    assert call.extent
    extent = call.extent if call.seed is None else call.extent._replace(seed=int(call.seed) % 2**64)
    program.run(extent, buffers, weights, gradients, threads())
