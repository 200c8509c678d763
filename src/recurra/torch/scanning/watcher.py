"""Watches for what a step may do with a tensor that the dispatcher does not show."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from recurra.torch.execution import context
from recurra.torch.scanning.recorder import Recorder

_READS = "tolist numpy __array__ __dlpack__ data_ptr untyped_storage storage __repr__ __format__"
_ESCAPES: dict[Any, str] = {
    **{getattr(Tensor, name): f"calls {name}" for name in _READS.split()},
    Tensor.__repr__: "prints a tensor",
    Tensor.__format__: "prints a tensor",
    Tensor.apply_: "calls apply_",
    Tensor.__deepcopy__: "calls deepcopy",
    Tensor.data.__set__: "assigns to a tensor's data",  # type: ignore[attr-defined]
}
_SIDE_EFFECTS: dict[Any, str] = {
    Tensor.register_hook: "registers a hook",
    Tensor.retain_grad: "calls retain_grad",
    Tensor.backward: "calls backward",
    torch.autograd.backward: "calls backward",
}
_GRAD_FN = Tensor.grad_fn.__get__  # type: ignore[union-attr]
_WATCHED = frozenset({*_ESCAPES, *_SIDE_EFFECTS, _GRAD_FN, torch.nn.functional.one_hot})


class Watcher(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder

    @context.never_traced
    def __torch_function__(
        self, func: Any, types: Sequence[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        if func not in _WATCHED:
            return func(*args, **kwargs) if kwargs else func(*args)
        recorder, kwargs = self.recorder, kwargs or {}
        if func in _SIDE_EFFECTS:
            recorder.refuse(_SIDE_EFFECTS[func])
        elif func in _ESCAPES:
            if any(isinstance(a, Tensor) and recorder.is_tracked(a) for a in args):
                recorder.refuse(_ESCAPES[func])
        elif func == _GRAD_FN:
            if sys._getframe(1).f_globals.get("__name__") == "torch.nn.modules.module":
                recorder.refuse("runs a module that has a backward hook")
        else:  # given the number of classes, one_hot reads values only to check them
            recorder.checking = kwargs.get("num_classes", (*args, -1, -1)[1]) > 0
        try:
            return func(*args, **kwargs)
        finally:
            recorder.checking = False
