"""Calls with all but their buffers bound ahead: Python's share can outweigh the arithmetic."""

import functools
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

from recurra.backends.cpu import abi
from recurra.backends.cpu.runtime import memory
from recurra.backends.cpu.runtime.launch import Launch
from recurra.backends.cpu.runtime.process import runtime
from recurra.base import threads as setting
from recurra.base.limits import MAX_THREADS
from recurra.base.threads import Threads
from recurra.stack.schedule import Array

_UNBOUND: Any = (None, None, None)
_HAS_GIL = not hasattr(sys, "_is_gil_enabled") or sys._is_gil_enabled()
_scratch_under_gil = memory.Workspace("the scratch memory")  # calls that hold it never overlap


def bound(
    launch: Callable[[Threads], Launch], ports: Sequence[str], weights: Array
) -> Callable[..., object] | None:
    """A function of the buffers `ports`; None if the call is not a plain one in one piece."""
    launch(setting.in_effect())  # a forced algorithm is refused here
    widest, native = launch(Threads(MAX_THREADS)), runtime()
    if list(ports) != widest.tables.buffers or widest.plan.steps_per_return:
        return None

    def with_fixed_slots(chosen: Launch, scratch: memory.Workspace) -> Callable[..., object]:
        fixed = scratch.take(chosen.scratch_bytes), weights, *[None] * (len(abi.Fixed) - 2)
        return functools.partial(native.run, chosen.header, *fixed)

    if widest.plan.threads == 1 and not widest.plan.releases_gil and _HAS_GIL:
        return with_fixed_slots(widest, _scratch_under_gil)
    local = threading.local()  # each caller has its own scratch

    def call(*arrays: Array | None) -> object:
        threads, pool, run = getattr(local, "bound", _UNBOUND)
        if threads is not setting.current or pool is not native.lock:  # a fork renews the lock
            chosen = launch(setting.in_effect())
            native.ensure_threads(chosen.own_threads)
            run = with_fixed_slots(chosen, memory.scratch)
            local.bound = setting.current, native.lock, run
        return run(*arrays)

    return call
