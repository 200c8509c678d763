"""A call log: a step's calls of PyTorch's functions, with tensors known by number."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from recurra.torch.execution import context

_PLAIN = {bool, int, str, type(None), type(...), torch.dtype, torch.device, torch.layout}
_PLAIN |= {torch.memory_format, torch.Size}


class Diverged(BaseException):
    """The step has left its log, or cannot have one. The step's `except Exception` lets it by."""


class Ref(int):
    """A tensor, by the order in which the step first met it."""


@dataclass
class Entry:
    """What one call led to. With no `result`, the call is really made."""

    result: Any = None  # a `Ref` stands for each tensor
    # Operators that the call applies to operands alone: (operator, args, kwargs, layouts).
    unrecorded: Sequence[tuple[Any, Any, Any, Any]] = ()
    placeholders: Sequence[Tensor] = ()  # for its new tracked tensors
    values: Sequence[tuple[Ref, Tensor]] = ()  # integers and masks that may have decided something
    following: dict[Hashable, Entry] = field(default_factory=dict)


class TensorTable:
    """The tensors of one run, in the order in which they appeared."""

    def __init__(self, is_tracked: Callable[[Tensor], bool]) -> None:
        self.tensors: list[Tensor] = []
        self.patterns: dict[int, Any] = {}  # by id: the `Ref`, and for an operand its layout too
        self._is_tracked = is_tracked

    def add(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if id(tensor) not in self.patterns:
                number = len(self.tensors)
                self.tensors.append(tensor)
                self.patterns[id(tensor)] = number, self._is_tracked(tensor) or layout_of(tensor)

    def pattern(self, value: Any) -> Any:
        """Equal for arguments that make a function do the same."""
        if known := self.patterns.get(id(value)):
            return known
        kind = type(value)
        if kind in _PLAIN:
            return kind, value
        if kind is tuple or kind is list:
            return kind, *map(self.pattern, value)
        if kind is float:
            return value.hex()
        if kind is slice:
            return kind, *map(self.pattern, (value.start, value.stop, value.step))
        if isinstance(value, Tensor) and not self._is_tracked(value):  # else it was made unseen
            self.add([value])
            return self.patterns[id(value)]
        if isinstance(value, float):  # NumPy's
            return kind, value.hex()
        raise Diverged

    def key(self, func: Any, args: Any, kwargs: Any) -> Hashable:
        """Under which a call's entry is found."""
        if context.transforming() or context.forward_mode():
            raise Diverged
        named = kwargs and (*kwargs, *map(self.pattern, kwargs.values()))
        mode = torch.is_grad_enabled(), context.autocasting()
        return func, mode, named or None, *map(self.pattern, args)

    def template(self, value: Any) -> Any:
        """The value with a `Ref` for each tensor. `filled` is the way back."""
        if isinstance(value, Tensor):
            if id(value) not in self.patterns:
                raise Diverged
            return Ref(self.patterns[id(value)][0])
        if isinstance(value, tuple | list) and type(value) is not torch.Size:
            return type(value)([self.template(each) for each in value])
        self.pattern(value)
        return value

    def filled(self, template: Any) -> Any:
        if type(template) is Ref:
            return self.tensors[template]
        if isinstance(template, tuple | list) and type(template) is not torch.Size:
            return type(template)([self.filled(each) for each in template])
        return template


def layout_of(tensor: Tensor) -> Hashable:
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise Diverged
    flags = tensor.requires_grad, tensor.is_cpu, tensor.is_conj(), tensor.is_neg()
    return type(tensor), tensor.shape, tensor.stride(), tensor.dtype, flags


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, tuple | list):
        return [tensor for each in value for tensor in tensors_in(each)]
    return [value] if isinstance(value, Tensor) else []
