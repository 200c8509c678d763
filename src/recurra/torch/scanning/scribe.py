"""Writes a step's script while it is recorded, for `rehearsal` to follow."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from recurra.torch.execution import context
from recurra.torch.scanning.problem import Results
from recurra.torch.scanning.recorder import Recorder
from recurra.torch.scanning.recording import Custom
from recurra.torch.scanning.rehearsal import Book
from recurra.torch.scanning.script import Cast, Line, OffScript, layout_of, tensors_in

_MOST_SCRIPTS = 8  # for one function and one set of shapes
_MOST_COMPARED = 1 << 16  # elements of an index or a mask
_INDEXING = Tensor.__getitem__, Tensor.__setitem__


def _stand_in(tensor: Tensor) -> Tensor:
    """It holds one number, which is NaN if it can be, in case the step lets it out."""
    with torch.inference_mode(False):
        one = torch.full((), math.nan if tensor.is_floating_point() else 0, dtype=tensor.dtype)
        return one.expand(tensor.shape)


class Scribe(TorchFunctionMode):
    """Writes the script while a `Recorder` records. It gives up on what it could not rehearse."""

    def __init__(self, recorder: Recorder, arguments: Results) -> None:
        self._recorder, self._cast = recorder, Cast(recorder.is_tracked)
        self._cast.add(tensors_in(arguments))
        self._count = len(self._cast.tensors)
        self._lines: list[tuple[Hashable, Line]] | None = []
        self._tracked: list[list[Tensor]] = []  # that each line made
        self._made: set[int] = set()  # the ids of the operands that the step made

    @context.never_traced
    def __torch_function__(
        self, func: Any, types: Sequence[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        recorder, kwargs = self._recorder, kwargs or {}
        try:
            cue = None if self._lines is None else self._cast.cue(func, args, kwargs)
        except OffScript:
            self._lines = None
        start = len(recorder.unrecorded)
        lines, self._lines = self._lines, None  # unless the call returns, and can be noted
        result = func(*args, **kwargs)
        if lines is not None and not recorder.refusal and not context.autocasting():
            try:
                given = tensors_in([args, [*kwargs.values()]])
                lines.append((cue, self._line(func, given, result, recorder.unrecorded[start:])))
                self._lines = lines
            except OffScript:
                pass
        return result

    def _line(self, func: Any, given: list[Tensor], result: Any, asides: list[Any]) -> Line:
        cast, is_tracked, line = self._cast, self._recorder.is_tracked, Line()
        before = len(cast.tensors)
        if any(operator.written for operator, *_ in asides):
            raise OffScript
        if not any(map(is_tracked, [*given, *tensors_in(result)])):
            cast.add(tensors_in(result))
            self._made |= {*map(id, cast.tensors[before:])}
            self._tracked.append([])
            return line
        steps: list[Any] = []
        for operator, args, kwargs, made in asides:
            if not tensors_in(made):
                raise OffScript  # it reads a value
            if operator.base == "lift_fresh":  # a constant, made of the call's own arguments
                if func not in _INDEXING and not all(map(is_tracked, given)):
                    raise OffScript  # `h.new_tensor([dt, 1])` has read `dt` unseen
                steps.append((made.detach().clone, (), {}, [layout_of(made)]))
            else:
                named = {name: cast.template(value) for name, value in kwargs.items()}
                layouts = list(map(layout_of, tensors_in(made)))
                steps.append((operator.run, cast.template(args), named, layouts))
            cast.add(tensors_in(made))
        self._made |= {*map(id, cast.tensors[before:])}
        before = len(cast.tensors)
        cast.add(filter(is_tracked, tensors_in(result)))
        self._tracked.append(cast.tensors[before:])
        operands = () if func in _INDEXING else self._recorder.operands
        masks = {id(tensor) for tensor in operands if tensor.dtype is torch.bool}
        whole = (t for t in given if not (t.is_floating_point() or t.is_complex()))
        compared = [
            tensor for tensor in whole if not is_tracked(tensor) and id(tensor) not in masks
        ]
        if any(tensor.numel() > _MOST_COMPARED for tensor in compared):
            raise OffScript
        line.result, line.asides = (cast.template(result),), steps
        line.values = [(cast.template(tensor), tensor) for tensor in compared]
        return line

    def write(self, book: Book, results: Results, outcome: Any) -> None:
        """Adds the script to the book. A rehearsal that follows it will give `outcome`."""
        recorder, cast = self._recorder, self._cast
        parameters = [p for source in recorder.draws for p in source.parameters]
        try:
            if self._lines is None or any(isinstance(p, Tensor) for p in parameters):
                raise OffScript
            if any(isinstance(event, Custom) for event in recorder.events) or self._has_twins():
                raise OffScript
            end = cast.cue(None, results, None)
            operands = cast.template(recorder.operands)
        except OffScript:
            return
        if book.count >= _MOST_SCRIPTS:
            book.count, book.first.following = 0, {}
        book.count, at = book.count + 1, book.first
        at.stand_ins = at.stand_ins or list(map(_stand_in, cast.tensors[: self._count]))
        for (cue, line), tracked in zip(self._lines, self._tracked, strict=True):
            line.stand_ins = list(map(_stand_in, tracked))
            line.values = [(ref, tensor.clone()) for ref, tensor in line.values]
            # A line whose indices or whose operands' layouts have changed is written anew.
            if (old := at.following.get(cue)) is None or not _is_same(old, line):
                at.following[cue] = line
            at = at.following[cue]
        draws = [  # without their histories, which would keep the caller's graph alive
            source._replace(args=[a.detach() if isinstance(a, Tensor) else a for a in source.args])
            for source in recorder.draws
        ]
        at.following[end] = Line((operands, recorder.numbers, draws, outcome))

    def _has_twins(self) -> bool:
        """Whether the recorder took two transposes for one, though one came from outside."""
        sources: dict[Any, list[bool]] = {}
        for tensor in self._cast.tensors:
            if type(node := tensor.grad_fn).__name__ == "TBackward0":
                sources.setdefault(node.next_functions[0], []).append(id(tensor) in self._made)  # type: ignore[union-attr]
        return any(len(made) > 1 and not all(made) for made in sources.values())


def _is_same(a: Line, b: Line) -> bool:
    layouts = [[aside[3] for aside in line.asides] for line in (a, b)]
    pairs = zip(a.values, b.values, strict=True)
    return layouts[0] == layouts[1] and all(x.equal(y) for (_, x), (_, y) in pairs)
