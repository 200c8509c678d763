"""Confirms that a step still does what was recorded, at a tenth of the cost of recording it.

While a step is recorded, its calls of PyTorch's functions are noted in a *script*. A later call
*rehearses* the step: its Python runs on stand-ins for the carry and x, and each call that it makes
is looked up in the script and answered from there, with no arithmetic. Calls on operands alone are
really made, so the operands are always fresh. If the step leaves the script, it is recorded anew.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from recurra.torch.execution import context
from recurra.torch.scanning.draws import Source
from recurra.torch.scanning.problem import Problem, Results
from recurra.torch.scanning.recorder import Recorder
from recurra.torch.scanning.recording import Custom

_MOST_SCRIPTS = 8  # for one function and one set of shapes
_MOST_MISSES, _RETRY_AFTER = 8, 32
_MOST_COMPARED = 1 << 16  # elements of an index or a mask
_PLAIN = {bool, int, str, type(None), type(...), torch.dtype, torch.device, torch.layout}
_PLAIN |= {torch.memory_format, torch.Size}
_INDEXING = Tensor.__getitem__, Tensor.__setitem__


class _OffScript(BaseException):
    """It passes through the step's own `except Exception`."""


class _Ref(int):
    """A tensor, by the order in which the step first met it."""


class Performance(NamedTuple):
    """All that a compiled program needs from one run of the step's Python."""

    results: Results  # only their shapes and dtypes count
    operands: Sequence[Tensor]
    numbers: Sequence[float]
    draws: Sequence[Source]


@dataclass
class _Line:
    """What one call led to. With no `result`, the call is really made."""

    result: Any = None  # a `_Ref` stands for each tensor
    # Operators that the call applies to operands alone: (operator, args, kwargs, layouts).
    asides: Sequence[tuple[Any, Any, Any, Any]] = ()
    stand_ins: Sequence[Tensor] = ()  # for its new tracked tensors
    values: Sequence[tuple[_Ref, Tensor]] = ()  # integers and masks that may have decided something
    following: dict[Hashable, _Line] = field(default_factory=dict)


class _Cast:
    """The tensors of one run, in the order in which they appeared."""

    def __init__(self, is_tracked: Callable[[Tensor], bool]) -> None:
        self.tensors: list[Tensor] = []
        self.looks: dict[int, Any] = {}  # by id: the `_Ref`, and for an operand its layout too
        self._is_tracked = is_tracked

    def add(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if id(tensor) not in self.looks:
                number = len(self.tensors)
                self.tensors.append(tensor)
                self.looks[id(tensor)] = number, self._is_tracked(tensor) or _layout(tensor)

    def pattern(self, value: Any) -> Any:
        """Equal for arguments that make a function do the same."""
        if look := self.looks.get(id(value)):
            return look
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
            return self.pattern(value)
        if isinstance(value, float):  # NumPy's
            return kind, value.hex()
        raise _OffScript

    def cue(self, func: Any, args: Any, kwargs: Any) -> Hashable:
        if context.transforming() or context.forward_mode():
            raise _OffScript
        named = kwargs and (*kwargs, *map(self.pattern, kwargs.values()))
        mode = torch.is_grad_enabled(), context.autocasting()
        return func, mode, named or None, *map(self.pattern, args)

    def template(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            if id(value) not in self.looks:
                raise _OffScript
            return _Ref(self.looks[id(value)][0])
        if isinstance(value, tuple | list) and type(value) is not torch.Size:
            return type(value)([self.template(each) for each in value])
        self.pattern(value)
        return value

    def filled(self, template: Any) -> Any:
        if type(template) is _Ref:
            return self.tensors[template]
        if isinstance(template, tuple | list) and type(template) is not torch.Size:
            return type(template)([self.filled(each) for each in template])
        return template


def _layout(tensor: Tensor) -> Hashable:
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise _OffScript
    flags = tensor.requires_grad, tensor.is_cpu, tensor.is_conj(), tensor.is_neg()
    return type(tensor), tensor.shape, tensor.stride(), tensor.dtype, flags


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, tuple | list):
        return [tensor for each in value for tensor in _tensors(each)]
    return [value] if isinstance(value, Tensor) else []


def _stand_in(tensor: Tensor) -> Tensor:
    """It holds one number, which is NaN if it can be, in case the step lets it out."""
    with torch.inference_mode(False):
        one = torch.full((), math.nan if tensor.is_floating_point() else 0, dtype=tensor.dtype)
        return one.expand(tensor.shape)


class Scribe(TorchFunctionMode):
    """Writes the script while a `Recorder` records. It gives up on what it could not rehearse."""

    def __init__(self, recorder: Recorder, arguments: Results) -> None:
        self._recorder, self._cast = recorder, _Cast(recorder.is_tracked)
        self._cast.add(_tensors(arguments))
        self._count = len(self._cast.tensors)
        self._lines: list[tuple[Hashable, _Line]] | None = []
        self._tracked: list[list[Tensor]] = []  # that each line made
        self._made: set[int] = set()  # the ids of the operands that the step made

    @context.never_traced
    def __torch_function__(
        self, func: Any, types: Sequence[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        recorder, kwargs = self._recorder, kwargs or {}
        try:
            cue = None if self._lines is None else self._cast.cue(func, args, kwargs)
        except _OffScript:
            self._lines = None
        start = len(recorder.asides)
        lines, self._lines = self._lines, None  # unless the call returns, and can be noted
        result = func(*args, **kwargs)
        if lines is not None and not recorder.refusal and not context.autocasting():
            try:
                given = _tensors([args, [*kwargs.values()]])
                lines.append((cue, self._line(func, given, result, recorder.asides[start:])))
                self._lines = lines
            except _OffScript:
                pass
        return result

    def _line(self, func: Any, given: list[Tensor], result: Any, asides: list[Any]) -> _Line:
        cast, is_tracked, line = self._cast, self._recorder.is_tracked, _Line()
        before = len(cast.tensors)
        if any(operator.written for operator, *_ in asides):
            raise _OffScript
        if any(cast.looks[id(t)][1] is not True and is_tracked(t) for t in given):
            raise _OffScript  # an operand has been written to
        if not any(map(is_tracked, [*given, *_tensors(result)])):
            cast.add(_tensors(result))
            self._made |= {*map(id, cast.tensors[before:])}
            self._tracked.append([])
            return line
        steps: list[Any] = []
        for operator, args, kwargs, made in asides:
            if not _tensors(made):
                raise _OffScript  # it reads a value
            if operator.base == "lift_fresh":  # a constant, made of the call's own arguments
                steps.append((made.detach().clone, (), {}, [_layout(made)]))
            else:
                named = {name: cast.template(value) for name, value in kwargs.items()}
                layouts = list(map(_layout, _tensors(made)))
                steps.append((operator.run, cast.template(args), named, layouts))
            cast.add(_tensors(made))
        self._made |= {*map(id, cast.tensors[before:])}
        before = len(cast.tensors)
        cast.add(filter(is_tracked, _tensors(result)))
        self._tracked.append(cast.tensors[before:])
        operands = () if func in _INDEXING else self._recorder.operands
        masks = {id(tensor) for tensor in operands if tensor.dtype is torch.bool}
        whole = (t for t in given if not (t.is_floating_point() or t.is_complex()))
        compared = [
            tensor for tensor in whole if not is_tracked(tensor) and id(tensor) not in masks
        ]
        if any(tensor.numel() > _MOST_COMPARED for tensor in compared):
            raise _OffScript
        line.result, line.asides = (cast.template(result),), steps
        line.values = [(cast.template(tensor), tensor) for tensor in compared]
        return line

    def write(self, book: Book, results: Results, outcome: Any) -> None:
        """Adds the script to the book. A rehearsal that follows it will give `outcome`."""
        recorder, cast = self._recorder, self._cast
        parameters = [p for source in recorder.draws for p in source.parameters]
        try:
            if self._lines is None or any(isinstance(p, Tensor) for p in parameters):
                raise _OffScript
            if any(isinstance(event, Custom) for event in recorder.events) or self._has_twins():
                raise _OffScript
            end = cast.cue(None, results, None)
            operands = cast.template(recorder.operands)
        except _OffScript:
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
        at.following[end] = _Line((operands, recorder.numbers, draws, outcome))

    def _has_twins(self) -> bool:
        """Whether the recorder took two transposes for one, though one came from outside."""
        sources: dict[Any, list[bool]] = {}
        for tensor in self._cast.tensors:
            if type(node := tensor.grad_fn).__name__ == "TBackward0":
                sources.setdefault(node.next_functions[0], []).append(id(tensor) in self._made)  # type: ignore[union-attr]
        return any(len(made) > 1 and not all(made) for made in sources.values())


def _is_same(a: _Line, b: _Line) -> bool:
    layouts = [[aside[3] for aside in line.asides] for line in (a, b)]
    pairs = zip(a.values, b.values, strict=True)
    return layouts[0] == layouts[1] and all(x.equal(y) for (_, x), (_, y) in pairs)


class Book:
    """The scripts of one function at one set of shapes, as a tree of lines."""

    def __init__(self) -> None:
        self.first, self.count = _Line(), 0
        self.misses = 0  # calls in a row that followed no script

    @property
    def is_worth_writing(self) -> bool:
        """A step that keeps changing is given a new script only now and then."""
        return self.misses <= _MOST_MISSES or self.misses % _RETRY_AFTER == 0

    def rehearse(self, problem: Problem) -> tuple[Performance, Any] | None:
        """None if the step is not known to follow a script."""
        self.misses += 1
        if not self.count or (self.misses > _MOST_MISSES and self.misses % _RETRY_AFTER != 1):
            return None
        prompter, stand_ins, carried = (
            _Prompter(self.first),
            self.first.stand_ins,
            len(problem.init),
        )
        try:
            with prompter:
                results = problem.call([*stand_ins[:carried]], [*stand_ins[carried:]])
            last = prompter.line.following.get(prompter.cast.cue(None, results, None))
        except _OffScript:
            return None
        if last is None or prompter.is_lost:
            return None
        self.misses = 0
        operands, numbers, draws, outcome = last.result
        return Performance(results, prompter.cast.filled(operands), numbers, draws), outcome


class _Prompter(TorchFunctionMode):
    def __init__(self, first: _Line) -> None:
        self.line, self.is_lost = first, False
        self.cast = _Cast(lambda _: False)
        self._enter(first.stand_ins)

    def _enter(self, stand_ins: Sequence[Tensor]) -> None:
        for tensor in stand_ins:
            self.cast.looks[id(tensor)] = len(self.cast.tensors), True
            self.cast.tensors.append(tensor)

    @context.never_traced
    def __torch_function__(
        self, func: Any, types: Sequence[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        cast, was_lost, self.is_lost = self.cast, self.is_lost, True
        if was_lost or (line := self.line.following.get(cast.cue(func, args, kwargs))) is None:
            raise _OffScript
        if line.result is None:
            result = func(*args, **kwargs) if kwargs else func(*args)
            cast.add(_tensors(result))
        else:
            for ref, value in line.values:
                if not value.equal(cast.tensors[ref]):
                    raise _OffScript
            for run, given, named, layouts in line.asides:
                options = {name: cast.filled(value) for name, value in named.items()}
                made = _tensors(run(*cast.filled(given), **options))
                if list(map(_layout, made)) != layouts:
                    raise _OffScript
                cast.add(made)
            self._enter(line.stand_ins)
            result = cast.filled(line.result[0])
        self.line, self.is_lost = line, False
        return result


def book_for(problem: Problem) -> Book:
    step: Any = problem.step
    while isinstance(step, functools.partial):
        step = step.func
    shapes = [(leaf.shape, leaf.dtype) for leaf in problem.init]
    shapes += [(leaf.shape[1:], leaf.dtype) for leaf in problem.xs]
    options = len(problem.init), problem.batch, problem.lengths is None, problem.reset is None
    modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.get_default_dtype()
    code: Any = getattr(step, "__code__", type(step))
    return _book(code, *options, *modes, *shapes)


@functools.lru_cache(maxsize=256)
def _book(*_: Any) -> Book:
    return Book()
