"""Makes `pad_packed_sequence` of our output take linear time in the backward pass.

PyTorch pads with one slice assignment for each distinct length, and the backward of each copies
the whole gradient: often more work than the layer's own. The `batch_sizes` of a packed output is
therefore a tensor that answers that one function itself, and is a plain tensor to all others.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recurra.base.checks import conjugate
from recurra.torch.execution import context


class BatchSizes(Tensor):
    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if func is torch._pad_packed_sequence and not kwargs and can_pad(*args[:2]):
                return padded(*args)
            return func(*args, **(kwargs or {}))

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]


def marked(batch_sizes: Tensor, data: Tensor) -> Tensor:
    if torch.compiler.is_compiling():
        return batch_sizes
    if context.eager((data, batch_sizes)) and data.requires_grad and data.is_cpu:
        return batch_sizes.as_subclass(BatchSizes)
    return batch_sizes


def plain(batch_sizes: Tensor) -> Tensor:
    return batch_sizes.detach() if isinstance(batch_sizes, BatchSizes) else batch_sizes


def can_pad(data: Tensor, batch_sizes: Tensor) -> bool:
    usual = context.eager((data,)) and data.is_cpu and data.requires_grad and data.dim() > 0
    if not usual or batch_sizes.dim() != 1 or batch_sizes.dtype is not torch.int64:
        return False
    sizes = batch_sizes.tolist()
    return 0 < len(data) == sum(sizes) and sizes[-1] > 0 and sizes == sorted(sizes, reverse=True)


def padded(
    data: Tensor, batch_sizes: Tensor, batch_first: bool, fill: float, total_length: int
) -> tuple[Tensor, Tensor]:
    sizes = np.array(batch_sizes.tolist())
    live = np.arange(sizes[0]) < sizes[:, None]
    steps, batch = max(total_length, len(sizes)), int(sizes[0])
    flat = data.new_full((steps * batch, *data.shape[1:]), fill)
    flat.index_copy_(0, torch.from_numpy(np.flatnonzero(live)), data)
    # Autograd does not take this for a view, so it can be detached in place, as PyTorch's can.
    result = torch.ops.aten._unsafe_view(flat, (steps, batch, *data.shape[1:]))
    lengths = torch.tensor(conjugate(sizes), device="cpu")
    return result.transpose(0, 1) if batch_first else result, lengths
