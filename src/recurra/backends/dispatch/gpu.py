"""Dispatch's queries of the CUDA back end, which is imported only when a GPU is in question."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import TYPE_CHECKING

from recurra.backends.dispatch import record, vendor
from recurra.backends.dispatch.request import Request, Tensors
from recurra.backends.interface import Choice
from recurra.jit import cache
from recurra.stack import schedule
from recurra.stack.schedule import Extent, Schedule

if TYPE_CHECKING:
    from recurra.backends.cuda.device import Launcher
    from recurra.backends.cuda.program import CudaProgram

_DTYPES = ("float16", "bfloat16", "float32")
_FORCING = "(backend='cuda' forces them)"


def missing(index: int = 0) -> str | None:
    from recurra.backends.cuda import driver

    return driver.obstacle(index)


def launcher(index: int) -> Launcher:
    from recurra.backends.cuda import driver

    return driver.driver(index)


def described(index: int) -> str:
    """The GPU, its driver and the compiler, in words."""
    model, software = (own := launcher(index)).model, own.software
    return f"{model.name} ({model.multiprocessors} multiprocessors), {software}"


def record_path(index: int) -> Path:
    """A record holds for one model of GPU, one driver, and one source of the kernels."""
    return cache.directory() / f"gpu-check-{_record_key(described(index))}.json"


@functools.cache
def _record_key(description: str) -> str:
    """`cache.key` covers the code that generates kernels."""
    from recurra.backends.cuda.source import all_handwritten

    return cache.key("gpu-check", description, all_handwritten())[:32]


@functools.lru_cache(maxsize=256)
def program(schedule: Schedule, precision: str, index: int, algorithm: str) -> CudaProgram:
    from recurra.backends.cuda.program import CudaProgram

    return CudaProgram(schedule, precision, launcher(index).hardware, algorithm)


def obstacle(request: Request) -> str | None:
    tensors = request.tensors
    if reason := missing(request.ordinal):
        advice = "; once that is mended, run `recurra gpu-check`"
        return reason + advice * (request.device == "cuda" and request.backend == "auto")
    if tensors is None:
        return "it borrows cuBLAS from PyTorch, so it takes only CUDA tensors in recurra.torch"
    if request.device != "cuda":
        return f"the data is on {request.device}"
    if tensors.dtype not in _DTYPES:
        return f"Recurra's CUDA kernels do not take {tensors.dtype}"
    # Before planning, which asks the driver and so runs code that this GPU has not been shown.
    if request.backend != "cuda" and tensors.precision not in _passed(request):
        return (
            f"Recurra's CUDA kernels have not passed in {tensors.precision} on this GPU: run "
            f"`recurra gpu-check` {_FORCING}"
        )
    batch = request.size[1] if request.size else 1
    return next(filter(None, (p.obstacle(batch) for p in _programs(request, tensors))), None)


def reluctance(request: Request, has_rival: bool) -> str | None:
    """For a request with no obstacle. `has_rival` says that the vendor's kernels could run it."""
    tensors = request.tensors
    assert tensors is not None
    spec, (steps, batch) = tensors.spec, request.size or (0, 0)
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
    reason = record.not_faster(_passed(request).get(tensors.precision, ()), call)
    return reason and f"{reason} {_FORCING}"


def _passed(request: Request) -> record.Passed:
    return record.read(record_path(request.ordinal))


def choice(request: Request) -> Choice:
    assert request.tensors and request.size
    return _programs(request, request.tensors)[0].explain(Extent(*request.size))


def _programs(request: Request, tensors: Tensors) -> list[CudaProgram]:
    forward = request.schedule
    training = schedule.training(forward) if tensors.gradients else None
    schedules = [training.forward, training.backward] if training else [forward]
    return [program(s, tensors.precision, request.ordinal, request.algorithm) for s in schedules]
