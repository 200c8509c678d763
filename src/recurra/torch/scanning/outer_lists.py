"""Notices a step that collects its results in a list, where a compiled loop would add nothing."""

import functools
import inspect
from collections import deque
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from recurra.torch.scanning.problem import Step

_MOST_ITEMS = 64  # a container with more holds data, and is not searched


class OuterLists:
    """The lists that a step can name, or that are an attribute or an item of what it can name."""

    def __init__(self, step: Step) -> None:
        named = [*_variables(step)]
        named += [(name + key, part) for name, value in named for key, part in _parts(value)]
        self._lists = [(name, v, len(v)) for name, v in named if isinstance(v, list | deque)]

    def grown(self) -> list[tuple[str, Tensor]]:
        """The tensors in each list that is longer than it was, with the list's name."""
        longer = [(name, [*items]) for name, items, length in self._lists if len(items) > length]
        return [(name, tensor) for name, items in longer for tensor in _tensors(items)]


def _variables(step: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(step, functools.partial):
        yield from ((f"args[{k}]", value) for k, value in enumerate(step.args))
        yield from step.keywords.items()
        yield from _variables(step.func)
    elif inspect.ismethod(step):
        yield "self", step.__self__
        yield from _variables(step.__func__)
    elif inspect.isfunction(step):
        code, scope = step.__code__, step.__globals__
        yield from ((name, scope[name]) for name in code.co_names if name in scope)
        for name, cell in zip(code.co_freevars, step.__closure__ or (), strict=True):
            try:
                yield name, cell.cell_contents
            except ValueError:  # it has not been assigned yet
                continue
    else:
        yield "self", step


def _parts(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, dict | list | tuple):
        if len(value) > _MOST_ITEMS:
            return []
        pairs = value.items() if isinstance(value, dict) else enumerate(value)
        return [(f"[{key!r}]", part) for key, part in pairs if isinstance(part, list | deque)]
    if inspect.ismodule(value):
        return []
    attributes = getattr(value, "__dict__", {}).items()
    return [(f".{key}", part) for key, part in attributes if isinstance(part, list | deque)]


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _tensors(part)
