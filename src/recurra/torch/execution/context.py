"""PyTorch's mode at a call: plain eager execution, or under a tracer, a transform or autocast."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeGuard, TypeVar

import torch
from torch import Tensor, is_grad_enabled
from torch._C import DispatchKey, _functorch
from torch._C._dynamo import eval_frame
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from torch.utils.flop_counter import _FlopCounterMode

Function = TypeVar("Function", bound=Callable[..., Any])
PLAIN = frozenset({Tensor, torch.nn.Parameter})
_PLAIN_OR_ABSENT = PLAIN | {type(None)}
transforming = torch._C._are_functorch_transforms_active
autocasting = torch._C._is_any_autocast_enabled
tracing = torch._C._is_tracing
_dispatch_modes = torch._C._len_torch_dispatch_stack
_is_dead = _functorch.is_dead_tensor_wrapper  # type: ignore[attr-defined]


def never_traced(function: Function) -> Function:
    """Stops Dynamo from compiling `function`, as it would when called after a graph break.

    It is `torch.compiler.disable` at no cost for each call, and covers all that `function` calls.
    """
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


def forward_mode() -> bool:
    return forward_ad._current_level >= 0


def functionalizing() -> bool:
    """Whether `torch.func.functionalize` is active. It refuses every `autograd.Function`."""
    transforms = _functorch.get_interpreter_stack() or ()
    return any(each.key() == _functorch.TransformType.Functionalize for each in transforms)


def watcher() -> str | None:
    """The active tracer or transform that limits the back end, as `request.WATCHERS` names it."""
    if torch.onnx.is_in_onnx_export():
        return "onnx"
    if forward_mode() or functionalizing():
        return "transform"
    if recording_a_step():
        return "scan"
    return "trace" if tracing() else None


def recording_a_step() -> bool:
    modes = _get_current_dispatch_mode_stack() if _dispatch_modes() else ()
    return any(hasattr(mode, "records_a_step") for mode in modes)


def device_type(tensor: Tensor) -> str:
    return "cpu" if tensor.is_cpu else tensor.device.type


@functools.cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def allows_tf32() -> bool:
    """Whether cuDNN's recurrent kernels may use TF32. `cudnn.allow_tf32` sets this too."""
    return torch._C._get_fp32_precision_getter("cuda", "rnn") == "tf32"


def compiling_kernels() -> bool:
    """Whether `torch.compile` is at work, which takes apart operators that an export keeps."""
    return torch.compiler.is_compiling() and not torch.compiler.is_exporting() and not watcher()


@contextlib.contextmanager
def autograd_restored() -> Iterator[None]:
    """Switches autograd back on inside an operator's kernel, where the dispatcher has it off."""
    keep = torch._C._SetExcludeDispatchKeyGuard
    with (
        keep(DispatchKey.AutogradFunctionality, False),
        keep(DispatchKey.ADInplaceOrView, False),
        torch.enable_grad(),
    ):
        yield


def have_tangents(tensors: Iterable[Tensor]) -> bool:
    """Whether any is a dual tensor. It works inside an operator's kernel too."""
    with autograd_restored():
        return any(tangent is not None for _, tangent in map(forward_ad.unpack_dual, tensors))


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """The dtype that autocast asks for, if it applies to `x`."""
    if not autocasting() or x.dtype is torch.float64 or not x.is_floating_point():
        return None
    device = x.device.type
    on = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if on else None


def eager(tensors: Iterable[Tensor | None]) -> bool:
    """Whether the tensors' memory may be used directly: no subclass or tracer needs to see it."""
    return _PLAIN_OR_ABSENT.issuperset(map(type, tensors)) and not _watching()


def unwrapped(tensors: Iterable[Any]) -> list[Any]:
    """Tensors or Nones, without the dead wrappers of those that have escaped from `torch.func`.

    Such a wrapper looks like a plain tensor, but has no memory, and its own `requires_grad`.
    """
    return [t if t is None or not _is_dead(t) else _inside(t) for t in tensors]


def _inside(tensor: Tensor) -> Tensor:
    while _is_dead(tensor):
        tensor = _functorch.unwrap_if_dead(tensor)
    return tensor


def eager_but_for_flop_counters(tensors: Iterable[Tensor | None]) -> bool:
    """As `eager`, but `FlopCounterMode` is allowed, since it can count our operators."""
    if _dispatch_modes() and not (transforming() or tracing() or forward_mode()):
        counting = all(type(m) is _FlopCounterMode for m in _get_current_dispatch_mode_stack())
        return counting and _PLAIN_OR_ABSENT.issuperset(map(type, tensors))
    return eager(tensors)


def inferring(x: object) -> TypeGuard[Tensor]:
    """Whether `x` is a plain CPU tensor, and no gradient, cast or graph is being made of it."""
    return (
        not (is_dynamo_compiling() or is_grad_enabled() or autocasting() or _watching())
        and type(x) is Tensor
        and x.is_cpu
    )


def on_gpu(x: object) -> TypeGuard[Tensor]:
    """Whether `x` is a plain CUDA tensor, and no cast or captured graph is being made of it."""
    return (
        not is_dynamo_compiling()
        and type(x) is Tensor
        and device_type(x) == "cuda"
        and not (autocasting() or _watching())
    )


def _watching() -> bool:
    return bool(transforming() or _dispatch_modes() or tracing() or forward_ad._current_level >= 0)
