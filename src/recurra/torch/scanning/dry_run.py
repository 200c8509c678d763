"""Confirms that a step still does what was recorded, at a tenth of the cost of recording it.

While a step is recorded, its calls of PyTorch's functions are written to a *call log*. Later calls
make a *dry run*: the step's Python runs on placeholders for the carry and x, and each call that it
makes is answered from the log, with no arithmetic. Calls on operands alone are really made, so the
operands are always fresh. A step that diverges from its log is recorded anew.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from recurra.torch.execution import context
from recurra.torch.scanning.call_log import Diverged, Entry, TensorTable, layout_of, tensors_in
from recurra.torch.scanning.draws import Source, foreign_state
from recurra.torch.scanning.problem import Problem, Results

_MOST_MISSES, _RETRY_AFTER = 8, 32


class StepValues(NamedTuple):
    """All that a compiled program needs from one run of the step's Python."""

    results: Results  # only their shapes and dtypes count
    operands: Sequence[Tensor]
    numbers: Sequence[float]
    draws: Sequence[Source]


class CallLogs:
    """The logs of one function at one set of shapes, as a tree: they share their first entries."""

    def __init__(self) -> None:
        self.first, self.count = Entry(), 0
        self.misses = 0  # calls in a row that followed no log

    @property
    def is_worth_writing(self) -> bool:
        """A step that keeps changing is given a new log only now and then."""
        return self.misses <= _MOST_MISSES or self.misses % _RETRY_AFTER == 0

    def dry_run(self, problem: Problem) -> tuple[StepValues, Any] | None:
        """None if the step is not known to follow a log."""
        self.misses += 1
        if not self.count or (self.misses > _MOST_MISSES and self.misses % _RETRY_AFTER != 1):
            return None
        mode, placeholders = _DryRun(self.first), self.first.placeholders
        carried = len(problem.init)
        before = foreign_state()
        try:
            with mode:
                results = problem.call([*placeholders[:carried]], [*placeholders[carried:]])
            last = mode.entry.following.get(mode.table.key(None, results, None))
        except Diverged:
            last = None
        if foreign_state() != before:  # it follows a log by chance, if at all
            self.count, self.first.following, last = 0, {}, None
        if last is None or mode.has_diverged:
            return None
        self.misses = 0
        operands, numbers, draws, outcome = last.result
        return StepValues(results, mode.table.filled(operands), numbers, draws), outcome


class _DryRun(TorchFunctionMode):
    def __init__(self, first: Entry) -> None:
        self.entry, self.has_diverged = first, False
        self.table = TensorTable(lambda _: False)
        self._enter(first.placeholders)

    def _enter(self, placeholders: Sequence[Tensor]) -> None:
        for tensor in placeholders:
            self.table.patterns[id(tensor)] = len(self.table.tensors), True
            self.table.tensors.append(tensor)

    @context.never_traced
    def __torch_function__(
        self, func: Any, types: Sequence[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        table, diverged, self.has_diverged = self.table, self.has_diverged, True
        if diverged or (entry := self.entry.following.get(table.key(func, args, kwargs))) is None:
            raise Diverged
        if entry.result is None:
            result = func(*args, **kwargs) if kwargs else func(*args)
            table.add(tensors_in(result))
        else:
            for ref, value in entry.values:
                if not value.equal(table.tensors[ref]):
                    raise Diverged
            for run, given, named, layouts in entry.unrecorded:
                options = {name: table.filled(value) for name, value in named.items()}
                made = tensors_in(run(*table.filled(given), **options))
                if list(map(layout_of, made)) != layouts:
                    raise Diverged
                table.add(made)
            self._enter(entry.placeholders)
            result = table.filled(entry.result[0])
        self.entry, self.has_diverged = entry, False
        return result


def logs_for(problem: Problem) -> CallLogs:
    step: Any = problem.step
    while isinstance(step, functools.partial):
        step = step.func
    shapes = [(leaf.shape, leaf.dtype) for leaf in problem.init]
    shapes += [(leaf.shape[1:], leaf.dtype) for leaf in problem.xs]
    options = len(problem.init), problem.batch, problem.lengths is None, problem.reset is None
    modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.get_default_dtype()
    code: Any = getattr(step, "__code__", type(step))
    return _logs(code, *options, *modes, *shapes)


@functools.lru_cache(maxsize=256)
def _logs(*_: Any) -> CallLogs:
    return CallLogs()
