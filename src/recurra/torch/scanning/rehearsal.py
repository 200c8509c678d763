"""Confirms that a step still does what was recorded, at a tenth of the cost of recording it.

While a step is recorded, its calls of PyTorch's functions are noted in a *script*. A later call
*rehearses* the step: its Python runs on stand-ins for the carry and x, and each call that it makes
is looked up in the script and answered from there, with no arithmetic. Calls on operands alone are
really made, so the operands are always fresh. If the step leaves the script, it is recorded anew.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from recurra.torch.execution import context
from recurra.torch.scanning.draws import Source, foreign_state
from recurra.torch.scanning.problem import Problem, Results
from recurra.torch.scanning.script import Cast, Line, OffScript, layout_of, tensors_in

_MOST_MISSES, _RETRY_AFTER = 8, 32


class Performance(NamedTuple):
    """All that a compiled program needs from one run of the step's Python."""

    results: Results  # only their shapes and dtypes count
    operands: Sequence[Tensor]
    numbers: Sequence[float]
    draws: Sequence[Source]


class Book:
    """The scripts of one function at one set of shapes, as a tree of lines."""

    def __init__(self) -> None:
        self.first, self.count = Line(), 0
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
        before = foreign_state()
        try:
            with prompter:
                results = problem.call([*stand_ins[:carried]], [*stand_ins[carried:]])
            last = prompter.line.following.get(prompter.cast.cue(None, results, None))
        except OffScript:
            last = None
        if foreign_state() != before:  # it follows a script by chance, if at all
            self.count, self.first.following, last = 0, {}, None
        if last is None or prompter.is_lost:
            return None
        self.misses = 0
        operands, numbers, draws, outcome = last.result
        return Performance(results, prompter.cast.filled(operands), numbers, draws), outcome


class _Prompter(TorchFunctionMode):
    def __init__(self, first: Line) -> None:
        self.line, self.is_lost = first, False
        self.cast = Cast(lambda _: False)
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
            raise OffScript
        if line.result is None:
            result = func(*args, **kwargs) if kwargs else func(*args)
            cast.add(tensors_in(result))
        else:
            for ref, value in line.values:
                if not value.equal(cast.tensors[ref]):
                    raise OffScript
            for run, given, named, layouts in line.asides:
                options = {name: cast.filled(value) for name, value in named.items()}
                made = tensors_in(run(*cast.filled(given), **options))
                if list(map(layout_of, made)) != layouts:
                    raise OffScript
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
