"""Dispatch's queries of the CUDA back end, which is imported only when a GPU is in question."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from recurra.backends.dispatch import record, vendor
from recurra.backends.dispatch.request import Request, Tensors
from recurra.backends.interface import Choice
from recurra.stack import schedule
from recurra.stack.schedule import Extent, Schedule

if TYPE_CHECKING:
    from recurra.backends.cuda.device import Launcher
    from recurra.backends.cuda.program import CudaProgram

_DTYPES = ("float16", "bfloat16", "float32")


def missing(index: int = 0) -> str | None:
    from recurra.backends.cuda import driver

    return driver.obstacle(index)


def launcher(index: int) -> Launcher:
    from recurra.backends.cuda import driver

    return driver.driver(index)


@functools.lru_cache(maxsize=256)
def program(schedule: Schedule, precision: str, index: int, algorithm: str) -> CudaProgram:
    from recurra.backends.cuda.program import CudaProgram

    return CudaProgram(schedule, precision, launcher(index).hardware, algorithm)


def obstacle(request: Request) -> str | None:
    tensors = request.tensors
    if reason := missing(request.ordinal):
        return reason
    if tensors is None:
        return (
            "its large products come from PyTorch, so it takes only CUDA tensors in recurra.torch"
        )
    if request.device != "cuda":
        return f"the data is on {request.device}"
    if tensors.dtype not in _DTYPES:
        return f"Recurra's CUDA kernels do not take {tensors.dtype}"
    batch = request.size[1] if request.size else 1
    return next(filter(None, (p.obstacle(batch) for p in _programs(request, tensors))), None)


def reluctance(request: Request, has_rival: bool) -> str | None:
    """For a request with no obstacle. `has_rival` says that the vendor's kernels could run it."""
    from recurra.backends.cuda.plan import METHODS

    tensors, name = request.tensors, launcher(request.ordinal).hardware.name
    assert tensors is not None
    spec, (steps, batch) = tensors.spec, request.size or (0, 0)
    plans = [plan for each in _programs(request, tensors) for plan in each.plans(batch or 1)]
    methods = [plan.method for plan in plans] if request.size else METHODS
    call = record.Race(
        cell=(has_rival and vendor.mode(spec)) or record.OTHER_CELLS,
        dtype=tensors.precision,
        gradients=tensors.gradients,
        ragged="packed" in tensors.arguments or "lengths" in tensors.arguments,
        layers=spec.num_layers,
        steps=steps,
        hidden=spec.hidden_size,
        batch=batch,
    )
    reason = record.unproven(name, tensors.precision, methods) or record.not_faster(name, call)
    return reason and f"{reason} (backend='cuda' forces them)"


def choice(request: Request) -> Choice:
    assert request.tensors and request.size
    return _programs(request, request.tensors)[0].explain(Extent(*request.size))


def _programs(request: Request, tensors: Tensors) -> list[CudaProgram]:
    forward = request.schedule
    training = schedule.training(forward) if tensors.gradients else None
    schedules = [training.forward, training.backward] if training else [forward]
    return [program(s, tensors.precision, request.ordinal, request.algorithm) for s in schedules]
