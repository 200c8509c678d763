"""Checks the platform and a session's providers, and finds its thread count."""

import functools
import sys
import warnings
from collections.abc import Iterable
from typing import Any

import onnxruntime

from recurra.backends.cpu import hardware
from recurra.base import threads
from recurra.base.checks import HALVES
from recurra.base.limits import MAX_THREADS
from recurra.base.system import system
from recurra.onnx.runtime.capi import VERSION

_FINDS_EXTERNAL_DATA = 21  # the first version that can be told where it lies
_CPU_PROVIDERS = {"CPUExecutionProvider", "AzureExecutionProvider"}  # the second runs no ONNX node


def obstacle(options: Any, providers: Iterable[Any], external_data: bool = False) -> str | None:
    """Why no node can be taken."""
    reason = (
        f"Recurra cannot make a library of custom operators on {sys.platform}, "
        "and only compiles small models whole"
    )
    if unfit := hardware.obstacle() if system.loads_stubs else reason:
        _warn_once(f"every node is left to ONNX Runtime: {unfit}")
        return unfit
    least = _FINDS_EXTERNAL_DATA if external_data else VERSION
    if [*map(int, onnxruntime.__version__.split(".")[:2])] < [1, least]:
        return f"this model needs ONNX Runtime 1.{least} or later, not {onnxruntime.__version__}"
    return _obstacle_in_options(options, providers)


def obstacle_to_whole(
    options: Any, providers: Iterable[Any], weight_dtype: str | None
) -> str | None:
    """Why the model cannot be compiled whole. That needs nothing of ONNX Runtime's."""
    if options.enable_profiling:
        return "the session is profiled"
    if weight_dtype not in (None, *HALVES):
        return f"whole models have no {weight_dtype} weights"
    return hardware.obstacle() or _obstacle_in_options(options, providers)


def _obstacle_in_options(options: Any, providers: Iterable[Any]) -> str | None:
    names = {provider[0] if isinstance(provider, tuple) else provider for provider in providers}
    if others := (names & set(onnxruntime.get_available_providers())) - _CPU_PROVIDERS:
        return f"the session uses {', '.join(sorted(others))}"
    if not names and getattr(options, "has_providers", bool)():
        return "the session's options name execution providers"
    if options.optimized_model_filepath:
        return "the optimised model is to be saved, and must load without Recurra"
    return None


def thread_count(options: Any) -> int:
    """The session's intra-op threads; by default one for each physical core."""
    return int(min(max(options.intra_op_num_threads, 0) or _cores(), MAX_THREADS))


@functools.cache
def _cores() -> int:
    usable = threads.default().count
    return min(system.physical_cores() or usable, usable)


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=6)
