"""Watches for what a step may do with a tensor that the dispatcher does not show."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from recurra.torch.execution import context
from recurra.torch.scanning.recorder import READS_A_VALUE, Recorder
from recurra.torch.scanning.scalar_indexing import ScalarIndexing

_READS = "tolist numpy __array__ __dlpack__ data_ptr untyped_storage storage apply_ map_"
# What each does if its first argument is tracked.
_ESCAPES: dict[Any, str] = {
    **{getattr(Tensor, name): f"calls {name}" for name in _READS.split()},
    **dict.fromkeys([Tensor.__float__, Tensor.__int__, Tensor.__index__], READS_A_VALUE),
    **dict.fromkeys([Tensor.__repr__, Tensor.__format__], "prints a tensor"),
    **dict.fromkeys([Tensor.__deepcopy__, Tensor.__reduce_ex__], "pickles or deep-copies a tensor"),
    Tensor.data.__set__: "assigns to a tensor's data",  # type: ignore[attr-defined]
}
_SIDE_EFFECTS: dict[Any, str] = {
    Tensor.register_hook: "registers a hook",
    Tensor.retain_grad: "calls retain_grad",
    Tensor.backward: "calls backward",
    torch.autograd.backward: "calls backward",
}
# These read the tensors in a Python list as numbers.
_CONSTRUCTORS = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor, Tensor.new}
_SPLITS = {torch.tensor_split, Tensor.tensor_split}
_GET, _SET = Tensor.__getitem__, Tensor.__setitem__
_GRAD_FN = Tensor.grad_fn.__get__  # type: ignore[union-attr]
_ONE_HOT = torch.nn.functional.one_hot
_WATCHED = {*_ESCAPES, *_SIDE_EFFECTS, *_CONSTRUCTORS, *_SPLITS, _GET, _SET, _GRAD_FN, _ONE_HOT}
_BASIC = {int, slice, type(None), type(...)}


class Watcher(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        self.recorder, self.scalar_indexing = recorder, ScalarIndexing(recorder)

    @context.never_traced
    def __torch_function__(
        self, func: Any, types: Sequence[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        if func not in _WATCHED:
            return func(*args, **kwargs) if kwargs else func(*args)
        if func is _GET or func is _SET:
            return self._indexed(func, *args)
        recorder, kwargs = self.recorder, kwargs or {}
        if func in _SIDE_EFFECTS:
            recorder.refuse(_SIDE_EFFECTS[func])
        elif func in _ESCAPES:
            self._refuse_tracked(args[0], _ESCAPES[func])
        elif func in _CONSTRUCTORS:
            self._refuse_listed([*args, *kwargs.values()])
        elif func in _SPLITS:
            self._refuse_tracked([*args[1:], *kwargs.values()], READS_A_VALUE)
        elif func == _GRAD_FN:
            # A CallLogger may stand between the caller and this mode.
            callers = (sys._getframe(k).f_globals.get("__name__") for k in (1, 2))
            if "torch.nn.modules.module" in callers:
                recorder.refuse("runs a module that has a backward hook")
        else:  # given the number of classes, one_hot reads values only to check them
            recorder.checking = kwargs.get("num_classes", (*args, -1, -1)[1]) > 0
        try:
            return func(*args, **kwargs)
        finally:
            recorder.checking = False

    def _indexed(self, func: Any, tensor: Tensor, index: Any, *value: Any) -> Any:
        parts = index if type(index) is tuple else (index,)
        if not _BASIC.issuperset(map(type, parts)):
            self._refuse_listed(parts)
            access = self.scalar_indexing.get if func is _GET else self.scalar_indexing.set
            return access(tensor, index, *value)
        return func(tensor, index, *value)

    def _refuse_listed(self, arguments: Sequence[Any]) -> None:
        lists = [argument for argument in arguments if isinstance(argument, list | tuple)]
        self._refuse_tracked(lists, "reads a list of tensors into a new one (use torch.stack)")

    def _refuse_tracked(self, value: Any, reason: str) -> None:
        if isinstance(value, list | tuple):
            for each in value:
                self._refuse_tracked(each, reason)
        elif isinstance(value, Tensor) and self.recorder.is_tracked(value):
            self.recorder.refuse(reason)
