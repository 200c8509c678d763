"""Which gradients the caller wants, and the backward passes that give no more than those."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from recurra.base.checks import check_type
from recurra.graph.derive import gradient_port
from recurra.graph.trace import X, input_port
from recurra.net.arguments import Signature
from recurra.stack import schedule
from recurra.stack.schedule import Pass, Schedule, Training
from recurra.stack.spec import Spec

GROUPS = ("x", "state", "inputs", "weights")


@dataclass(frozen=True)
class Wanted:
    spec: Spec
    x: bool
    state: bool
    inputs: bool
    weights: tuple[str, ...]

    @functools.cached_property
    def signature(self) -> Signature:
        return Signature(self.spec)

    def training(self, forward: Schedule, defer_weights: bool) -> tuple[Schedule, Training]:
        """The lowest passes of `forward`, which no wanted gradient reaches, and the others."""
        frozen = set(self.spec.parameters) - set(self.weights)
        if not self.inputs:
            frozen |= set(map(input_port, self.spec.cell.inputs))
        lowest = next(one.layer for one in forward.passes if self._reaches(one))
        cut = lowest * self.spec.directions
        above = replace(forward, passes=forward.passes[cut:])
        training = schedule.training(above, frozenset(frozen), defer_weights)
        passes = tuple(
            _without_x(one) if one.layer == lowest and not self.x else one
            for one in training.backward.passes
        )
        training = training._replace(backward=replace(training.backward, passes=passes))
        return replace(forward, passes=forward.passes[:cut]), training

    def _reaches(self, one: Pass) -> bool:
        names = (parameter.name + one.suffix for parameter in one.step.parameters)
        return self.x or self.state or self.inputs or not set(self.weights).isdisjoint(names)


def checked_wanted(spec: Spec, frozen: Any) -> Wanted:
    check_type("spec", spec, Spec)
    schedule.check_trainable(spec.weight_dtype)
    if isinstance(frozen, str) or not isinstance(frozen, Iterable):
        raise TypeError(f'frozen must be a collection of names, such as ["x"]; got {frozen!r}')
    return _wanted(spec, frozenset(frozen))


@functools.lru_cache(maxsize=256)
def _wanted(spec: Spec, frozen: frozenset[str]) -> Wanted:
    if unknown := sorted(frozen - {*GROUPS, *spec.parameters}, key=repr):
        raise ValueError(
            f"frozen holds {unknown}; expected any of {list(GROUPS)}, or names of weights"
        )
    x, state, inputs, weights = (group not in frozen for group in GROUPS)
    inputs = inputs and bool(spec.cell.inputs)
    names = tuple(name for name in spec.parameters if weights and name not in frozen)
    if not (x or state or inputs or names):
        raise ValueError("frozen leaves no gradient to compute; use recurra.Net for inference")
    return Wanted(spec, x, state, inputs, names)


def _without_x(one: Pass) -> Pass:
    outputs = tuple(o for o in one.step.outputs if o.target.name != gradient_port(X))
    return replace(one, step=replace(one.step, outputs=outputs))
