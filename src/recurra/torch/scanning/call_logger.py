"""Writes a step's call log while it is recorded, for `dry_run` to follow."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from recurra.torch.execution import context
from recurra.torch.scanning.call_log import Diverged, Entry, TensorTable, layout_of, tensors_in
from recurra.torch.scanning.dry_run import CallLogs
from recurra.torch.scanning.problem import Results
from recurra.torch.scanning.recorder import Recorder
from recurra.torch.scanning.recording import Custom

_MOST_LOGS = 8  # for one function and one set of shapes
_MOST_COMPARED = 1 << 16  # elements of an index or a mask
_INDEXING = Tensor.__getitem__, Tensor.__setitem__


def _placeholder(tensor: Tensor) -> Tensor:
    """It holds one number, which is NaN if it can be, in case the step lets it out."""
    with torch.inference_mode(False):
        one = torch.full((), math.nan if tensor.is_floating_point() else 0, dtype=tensor.dtype)
        return one.expand(tensor.shape)


class CallLogger(TorchFunctionMode):
    """Writes the log while a `Recorder` records. It gives up on what no dry run could follow."""

    def __init__(self, recorder: Recorder, arguments: Results) -> None:
        self._recorder, self._table = recorder, TensorTable(recorder.is_tracked)
        self._table.add(tensors_in(arguments))
        self._count = len(self._table.tensors)
        self._entries: list[tuple[Hashable, Entry]] | None = []
        self._tracked: list[list[Tensor]] = []  # that each entry made
        self._made: set[int] = set()  # the ids of the operands that the step made

    @context.never_traced
    def __torch_function__(
        self, func: Any, types: Sequence[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        recorder, kwargs = self._recorder, kwargs or {}
        try:
            key = None if self._entries is None else self._table.key(func, args, kwargs)
        except Diverged:
            self._entries = None
        start = len(recorder.unrecorded)
        entries, self._entries = self._entries, None  # unless the call returns, and can be noted
        result = func(*args, **kwargs)
        if entries is not None and not recorder.refusal and not context.autocasting():
            try:
                given = tensors_in([args, [*kwargs.values()]])
                entries.append((key, self._entry(func, given, result, recorder.unrecorded[start:])))
                self._entries = entries
            except Diverged:
                pass
        return result

    def _entry(self, func: Any, given: list[Tensor], result: Any, unrecorded: list[Any]) -> Entry:
        table, is_tracked, entry = self._table, self._recorder.is_tracked, Entry()
        before = len(table.tensors)
        if any(operator.written for operator, *_ in unrecorded):
            raise Diverged
        if not any(map(is_tracked, [*given, *tensors_in(result)])):
            table.add(tensors_in(result))
            self._made |= {*map(id, table.tensors[before:])}
            self._tracked.append([])
            return entry
        steps: list[Any] = []
        for operator, args, kwargs, made in unrecorded:
            if not tensors_in(made):
                raise Diverged  # it reads a value
            if operator.base == "lift_fresh":  # a constant, made of the call's own arguments
                if func not in _INDEXING and not all(map(is_tracked, given)):
                    raise Diverged  # `h.new_tensor([dt, 1])` has read `dt` unseen
                steps.append((made.detach().clone, (), {}, [layout_of(made)]))
            else:
                named = {name: table.template(value) for name, value in kwargs.items()}
                layouts = list(map(layout_of, tensors_in(made)))
                steps.append((operator.run, table.template(args), named, layouts))
            table.add(tensors_in(made))
        self._made |= {*map(id, table.tensors[before:])}
        before = len(table.tensors)
        table.add(filter(is_tracked, tensors_in(result)))
        self._tracked.append(table.tensors[before:])
        operands = () if func in _INDEXING else self._recorder.operands
        masks = {id(tensor) for tensor in operands if tensor.dtype is torch.bool}
        whole = (t for t in given if not (t.is_floating_point() or t.is_complex()))
        compared = [
            tensor for tensor in whole if not is_tracked(tensor) and id(tensor) not in masks
        ]
        if any(tensor.numel() > _MOST_COMPARED for tensor in compared):
            raise Diverged
        entry.result, entry.unrecorded = (table.template(result),), steps
        entry.values = [(table.template(tensor), tensor) for tensor in compared]
        return entry

    def write(self, logs: CallLogs, results: Results, outcome: Any) -> None:
        """Adds this log to the others. A dry run that follows it will give `outcome`."""
        recorder, table = self._recorder, self._table
        parameters = [p for source in recorder.draws for p in source.parameters]
        try:
            if self._entries is None or any(isinstance(p, Tensor) for p in parameters):
                raise Diverged
            if any(isinstance(event, Custom) for event in recorder.events) or self._has_twins():
                raise Diverged
            if not all(map(torch._C._has_storage, table.tensors)):
                raise Diverged  # the recorder saw what a wrapper holds, and the log the wrapper
            end = table.key(None, results, None)
            operands = table.template(recorder.operands)
        except Diverged:
            return
        if logs.count >= _MOST_LOGS:
            logs.count, logs.first.following = 0, {}
        logs.count, at = logs.count + 1, logs.first
        at.placeholders = at.placeholders or list(map(_placeholder, table.tensors[: self._count]))
        for (key, entry), tracked in zip(self._entries, self._tracked, strict=True):
            entry.placeholders = list(map(_placeholder, tracked))
            entry.values = [(ref, tensor.clone()) for ref, tensor in entry.values]
            # An entry whose indices or whose operands' layouts have changed is written anew.
            if (old := at.following.get(key)) is None or not _is_same(old, entry):
                at.following[key] = entry
            at = at.following[key]
        draws = [  # without their histories, which would keep the caller's graph alive
            source._replace(args=[a.detach() if isinstance(a, Tensor) else a for a in source.args])
            for source in recorder.draws
        ]
        at.following[end] = Entry((operands, recorder.numbers, draws, outcome))

    def _has_twins(self) -> bool:
        """Whether the recorder took two transposes for one, though one came from outside."""
        sources: dict[Any, list[bool]] = {}
        for tensor in self._table.tensors:
            if type(node := tensor.grad_fn).__name__ == "TBackward0":
                sources.setdefault(node.next_functions[0], []).append(id(tensor) in self._made)  # type: ignore[union-attr]
        return any(len(made) > 1 and not all(made) for made in sources.values())


def _is_same(a: Entry, b: Entry) -> bool:
    layouts = [[call[3] for call in entry.unrecorded] for entry in (a, b)]
    pairs = zip(a.values, b.values, strict=True)
    return layouts[0] == layouts[1] and all(x.equal(y) for (_, x), (_, y) in pairs)
