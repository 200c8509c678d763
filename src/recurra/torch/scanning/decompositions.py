"""For an operator with no rule of ours: a recording of PyTorch's definition of it by others."""

import functools
from typing import Any, NamedTuple

import torch
from torch._decomp import decomposition_table

from recurra.torch.scanning.recorder import Recorder
from recurra.torch.scanning.recording import Call, Event, Operand, Tracked, Unsupported
from recurra.torch.scanning.rules import functional_name


class Decomposition(NamedTuple):
    arguments: list[Tracked | Operand]  # the call's tensors,
    inputs: list[Tracked]  # and what stands for each in the events
    events: list[Event]
    results: list[Tracked]


class _Inliner(Recorder):  # type: ignore[no-untyped-call]
    inlines = True


def recorded(call: Call) -> Decomposition:
    name, _, overload = call.operator.rpartition(".")
    refusal = Unsupported(f"calls {name}")
    definition = _definition(name, overload)
    if definition is None:
        raise refusal
    recorder = _Inliner(training=False)
    arguments: list[Tracked | Operand] = []
    inputs: list[Tracked] = []

    def stand_in(given: Any) -> Any:
        if isinstance(given, Tracked | Operand):
            tensor = torch.zeros(given.shape, dtype=given.dtype)
            arguments.append(given)
            inputs.append(recorder.track(tensor))
            return tensor
        return [*map(stand_in, given)] if type(given) is tuple else given

    args, kwargs = stand_in(call.args), {key: stand_in(value) for key, value in call.kwargs}
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False), recorder:
            returned = definition(*args, **kwargs)
        tensors = returned if isinstance(returned, tuple | list) else [returned]
        results = [recorder.reference(tensor) for tensor in tensors if tensor is not None]
    except Exception as error:
        raise refusal from error
    if recorder.refusal or recorder.operands or recorder.draws:
        raise refusal
    if any(isinstance(e, Call) and e.operator == call.operator for e in recorder.events):
        raise refusal
    return Decomposition(arguments, inputs, recorder.events, results)


@functools.cache
def _definition(name: str, overload: str) -> Any:
    packet = getattr(torch.ops.aten, functional_name(name), None) if "." not in name else None
    return decomposition_table.get(getattr(packet, overload, None))  # type: ignore[arg-type]
