"""Whether PyTorch is really computing, or is watching a call in order to transform it."""

from collections.abc import Iterable

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _functorch
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

PLAIN = frozenset({Tensor, torch.nn.Parameter})
_PLAIN_OR_ABSENT = PLAIN | {type(None)}
transforming = torch._C._are_functorch_transforms_active
autocasting = torch._C._is_any_autocast_enabled
tracing = torch._C._is_tracing
_dispatch_modes = torch._C._len_torch_dispatch_stack


def forward_mode() -> bool:
    return forward_ad._current_level >= 0


def functionalizing() -> bool:
    """`torch.func.functionalize` refuses every `autograd.Function`."""
    transforms = _functorch.get_interpreter_stack() or ()
    return any(each.key() == _functorch.TransformType.Functionalize for each in transforms)


def watcher() -> str | None:
    """Its name in `request.WATCHERS`, if it limits the choice of back end."""
    if torch.onnx.is_in_onnx_export():
        return "onnx"
    if forward_mode() or functionalizing():
        return "transform"
    return "trace" if tracing() else None


def device_type(tensor: Tensor) -> str:
    return "cpu" if tensor.is_cpu else tensor.device.type


def eager(tensors: Iterable[Tensor | None]) -> bool:
    """Whether the tensors' memory may be used behind PyTorch's back."""
    return _PLAIN_OR_ABSENT.issuperset(map(type, tensors)) and not _watching()


def inferring(x: object) -> bool:
    """Whether `x` is a plain CPU tensor, and no gradient, cast or graph is being made of it."""
    return (
        not (is_dynamo_compiling() or is_grad_enabled() or autocasting() or _watching())
        and type(x) is Tensor
        and x.is_cpu
    )


def _watching() -> bool:
    return bool(transforming() or _dispatch_modes() or tracing() or forward_ad._current_level >= 0)
