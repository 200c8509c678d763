"""Whether PyTorch is really computing, or is watching a call in order to transform it."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch._C import _functorch
from torch.autograd import forward_ad

_PLAIN = frozenset({Tensor, torch.nn.Parameter, type(None)})
transforming = torch._C._are_functorch_transforms_active
autocasting = torch._C._is_any_autocast_enabled
_tracing, _dispatch_modes = torch._C._is_tracing, torch._C._len_torch_dispatch_stack


def forward_mode() -> bool:
    return forward_ad._current_level >= 0


def functionalizing() -> bool:
    """`torch.func.functionalize` refuses every `autograd.Function`."""
    transforms = _functorch.get_interpreter_stack() or ()
    return any(each.key() == _functorch.TransformType.Functionalize for each in transforms)


def eager(tensors: Iterable[Tensor | None]) -> bool:
    """Whether the tensors' memory may be used behind PyTorch's back."""
    return _PLAIN.issuperset(map(type, tensors)) and not (
        transforming() or _dispatch_modes() or _tracing() or forward_ad._current_level >= 0
    )
