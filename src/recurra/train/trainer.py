"""Per-configuration cache for training: which gradients are wanted, and the programs for them."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

from recurra.backends import dispatch
from recurra.base.checks import MAX_COUNT, check_type
from recurra.base.limits import checked_size
from recurra.graph.trace import X, input_port
from recurra.net.arguments import Signature
from recurra.stack import schedule
from recurra.stack.schedule import Extent
from recurra.stack.spec import Spec

GROUPS = ("x", "state", "inputs", "weights")


class Trainer:
    """`x`, `state` and `inputs` say whether those gradients are wanted; `weights` names theirs."""

    def __init__(
        self, spec: Spec, frozen: frozenset[str], recompute: int | None, *choices: str
    ) -> None:
        if unknown := sorted(frozen - {*GROUPS, *spec.parameters}, key=repr):
            raise ValueError(
                f"frozen holds {unknown}; expected any of {list(GROUPS)}, or names of weights"
            )
        self.spec, self.signature = spec, Signature(spec)
        self.x, self.state, inputs, weights = (group not in frozen for group in GROUPS)
        self.inputs = inputs and bool(spec.inputs)
        self.weights = tuple(name for name in spec.parameters if weights and name not in frozen)
        data = self.x or self.state or self.inputs
        if not (data or self.weights):
            raise ValueError("frozen leaves no gradient to compute; use recurra.Net for inference")

        skipped = set(spec.parameters) - set(self.weights)
        skipped |= set() if self.x else {X}
        skipped |= set() if self.inputs else set(map(input_port, spec.inputs))
        forward = schedule.inference(spec, True)
        lowest = next(
            one.layer
            for one in forward.passes
            if data or any(p.name + one.suffix not in skipped for p in one.step.parameters)
        )
        schedules = schedule.training(
            forward, frozenset(skipped), bool(self.weights), recompute, lowest
        )
        self.forward = dispatch.program(schedules.forward, *choices)
        self.backward_data = dispatch.program(schedules.backward, *choices)
        deferred = schedules.weights
        self.backward_weights = dispatch.program(deferred, *choices) if deferred else None

    def workspace_size(self, extent: Extent) -> int:
        programs = filter(None, (self.forward, self.backward_data, self.backward_weights))
        return max(program.workspace_size(extent, packed=False) for program in programs)


_trainer = functools.lru_cache(maxsize=256)(Trainer)


def checked_trainer(
    spec: Spec, frozen: Any, recompute: int | None, backend: str, algorithm: str
) -> Trainer:
    check_type("spec", spec, Spec)
    schedule.check_trainable(spec.weight_dtype)
    if isinstance(frozen, str) or not isinstance(frozen, Iterable):
        raise TypeError(f'frozen must be a collection of names, such as ["x"]; got {frozen!r}')
    if recompute is not None:
        recompute = checked_size("recompute", recompute, MAX_COUNT)
    return _trainer(spec, frozenset(frozen), recompute, backend, algorithm)
