"""The Python loop: it defines what `scan` computes, and runs the steps that are not compiled."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from recurra.torch.scanning.problem import Problem, Results


class RowAxes(NamedTuple):
    """Which axis of each leaf is the batch, in a call with `lengths` or `reset`."""

    carry: Sequence[int | None]
    x: Sequence[int | None]
    y: Sequence[int | None]


def first_axes(shapes: Sequence[Sequence[int]], batch: int | None) -> list[int | None]:
    """The rows, for want of an analysis: the first axis of each shape that is as long."""
    return [shape.index(batch) if batch in shape else None for shape in shapes]


class Loop:
    """It may be stopped after any step, and go on from there."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.carry = problem, problem.init
        self.ys: list[list[Tensor]] = []
        self.rows: RowAxes | None = None
        self.copies = True  # whether the step may write to what it is given

    def arguments(self, x: Sequence[Tensor] | None = None) -> Results:
        """The carry and the x of the next step. `x` may give the slices of xs for it."""
        problem, carry = self.problem, self.carry
        t = problem.times[len(self.ys)]
        x = [leaf[t] for leaf in problem.xs] if x is None else x
        if problem.batch is None:
            return carry, list(x)
        rows = self._rows()
        if problem.reset is not None and self.ys:
            carry = _selected(problem.reset[t], rows.carry, problem.init, carry)
        if problem.lengths is not None:
            # A row that has ended reads the longest row's x, so nothing in padding is ever used.
            longest = int(problem.lengths.argmax())
            pairs = zip(x, rows.x, strict=True)
            spare = [
                leaf if axis is None else leaf.narrow(axis, longest, 1) for leaf, axis in pairs
            ]
            x = _selected(problem.lengths > t, rows.x, x, spare)
        return carry, list(x)

    def advance(self, results: Results) -> None:
        """Takes the results of the step whose `arguments` were asked for."""
        problem, (carry, y) = self.problem, results
        problem.check(results)
        if problem.lengths is not None:
            rows, live = self._rows(), problem.lengths > problem.times[len(self.ys)]
            carry = _selected(live, rows.carry, carry, self.carry)
            y = _selected(live, rows.y, y, [leaf.new_zeros(()) for leaf in y])
        self.carry = carry
        self.ys.append(y)

    def step(self, x: Sequence[Tensor] | None = None) -> None:
        """Runs the next step. `x` is as for `arguments`."""
        carry, x = self.arguments(x)
        if self.copies:
            carry, x = [leaf.clone() for leaf in carry], [leaf.clone() for leaf in x]
        self.advance(self.problem.call(carry, x))

    def finish(self) -> Results:
        problem = self.problem
        if not problem.longest:
            return self._no_steps()
        slices = [leaf.unbind() for leaf in problem.xs]
        for t in problem.times[len(self.ys) :]:
            self.step([leaf[t] for leaf in slices])
        ys = self.ys[::-1] if problem.reverse else self.ys
        if padding := problem.steps - problem.longest:
            ys += [[torch.zeros_like(leaf) for leaf in ys[0]]] * padding
        return self.carry, [torch.stack(leaves) for leaves in zip(*ys, strict=True)]

    def _no_steps(self) -> Results:
        """The step runs once all the same, on zeros, as nothing else tells the shape of y."""
        problem = self.problem
        x = [leaf.new_zeros(leaf.shape[1:]) for leaf in problem.xs]
        with torch.no_grad():
            results = problem.call([leaf.clone() for leaf in problem.init], x)
        problem.check(results)
        return problem.init, [y.new_zeros((problem.steps, *y.shape)) for y in results[1]]

    def _rows(self) -> RowAxes:
        problem = self.problem
        if self.rows:
            return self.rows
        carry, x = [c.shape for c in problem.init], [x.shape[1:] for x in problem.xs]
        return RowAxes(*(first_axes(s, problem.batch) for s in (carry, x, problem.y_shapes or [])))


def _selected(
    mask: Tensor, axes: Sequence[int | None], chosen: Sequence[Tensor], others: Sequence[Tensor]
) -> list[Tensor]:
    """`chosen` in the rows of `mask`, and in a leaf that has no rows."""
    return [
        a if axis is None else a.where(mask.to(a.device).view(-1, *[1] * (a.ndim - axis - 1)), b)
        for axis, a, b in zip(axes, chosen, others, strict=True)
    ]
