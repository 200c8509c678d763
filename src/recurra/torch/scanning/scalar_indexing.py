"""Indexing by a tracked integer of no axes, as in `buffer[:, t]` for a `t` in the carry.

PyTorch reads such an index into Python and returns a view. A trial takes a copy instead, by an
operator that can be recorded. That is the same unless the step relies on the view.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from recurra.torch.scanning.recorder import Recorder
from recurra.torch.scanning.recording import Call, Event, Tracked


class ScalarIndexing:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._sources: dict[int, int | None] = {}  # the storage that each copy stands for a view of
        self._put_back: set[int] = set()

    def __bool__(self) -> bool:
        return bool(self._sources)

    def get(self, tensor: Tensor, index: Any) -> Tensor:
        if not (split := self._split(tensor, index)):
            return tensor[index]
        picking, rest = split
        copy, number_of = tensor[picking], self._recorder.number_of
        if (number := number_of(copy)) is not None:
            self._sources[number] = number_of(tensor)
        return self.get(copy, rest)

    def set(self, tensor: Tensor, index: Any, value: Any) -> None:
        if not (split := self._split(tensor, index)):
            tensor[index] = value
            return
        picking, rest = split
        part, number_of = tensor[picking], self._recorder.number_of
        self.set(part, rest, value)
        tensor[picking] = part
        number = number_of(value) if isinstance(value, Tensor) else None
        if number in self._sources and self._sources[number] == number_of(tensor):
            self._put_back.add(number)  # `buffer[t] += x`

    def _split(self, tensor: Tensor, index: Any) -> tuple[Any, Any] | None:
        """An index that picks along one axis and keeps it, and the index that does the rest."""
        parts = index if type(index) is tuple else (index,)
        for k, part in enumerate(parts):
            if (
                isinstance(part, Tensor)
                and not part.ndim
                and part.dtype in (torch.int64, torch.int32)
            ):
                if self._recorder.refusal or not self._recorder.is_tracked(part):
                    continue
                from_end = any(other is ... for other in parts[:k])
                axis = tensor.ndim - _axes(parts[k:]) if from_end else _axes(parts[:k])
                return (*[slice(None)] * axis, part[None]), (*parts[:k], 0, *parts[k + 1 :])
        return None

    def are_harmless(self, events: list[Event], results: Any) -> bool:
        """Whether no copy is changed, or is read once its source has changed."""
        stale: set[int] = set()
        for event in events:
            if not stale.isdisjoint(_storages(event)):
                return False
            if getattr(event, "writes", False):
                written = {*_storages(event.results if isinstance(event, Call) else event)}
                if written & (self._sources.keys() - self._put_back):
                    return False
                stale |= {copy for copy, source in self._sources.items() if source in written}
        return stale.isdisjoint(_storages(results))


def _axes(parts: tuple[Any, ...]) -> int:
    """How many of a tensor's axes these parts of an index use up."""
    masks = [p.ndim for p in parts if isinstance(p, Tensor) and p.dtype is torch.bool]
    plain = [p for p in parts if p is not None and p is not ... and not isinstance(p, bool)]
    return len(plain) - len(masks) + sum(masks)


def _storages(part: Any) -> Iterator[int]:
    if isinstance(part, Tracked):
        yield part.storage
    elif isinstance(part, tuple):
        for each in part:
            yield from _storages(each)
