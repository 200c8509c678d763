"""Recurra compiles recurrent layers: a cell is a few lines of Python, its loop machine code."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from recurra import cells, compat, math
from recurra.backends.interface import CannotRun
from recurra.base.threads import get_num_threads, set_num_threads
from recurra.graph.cell import Cell, Fixed, State, cell
from recurra.graph.trace import TraceError
from recurra.net.net import Net
from recurra.net.seqdata import SeqData
from recurra.net.stream import Stream
from recurra.stack.spec import Spec

if TYPE_CHECKING:
    from recurra import export, ops, precision, train, weights
    from recurra.loading import load
    from recurra.loading.modules import from_state_dict, from_torch
    from recurra.report import show

__version__ = "0.2.0"

__all__ = [
    "CannotRun",
    "Cell",
    "Fixed",
    "Net",
    "SeqData",
    "Spec",
    "State",
    "Stream",
    "TraceError",
    "cell",
    "cells",
    "export",
    "from_state_dict",
    "from_torch",
    "get_num_threads",
    "load",
    "math",
    "ops",
    "precision",
    "set_num_threads",
    "show",
    "train",
    "weights",
]

# What running a net does not need is imported on first use.
_HOMES = {
    "from_state_dict": "loading.modules",
    "from_torch": "loading.modules",
    "load": "loading",
    "show": "report",
}

compat.register()


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


if not TYPE_CHECKING:  # or a misspelt name would pass a type checker

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            hint = f"; import recurra.{name} first" if name in ("onnx", "torch") else ""
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}{hint}")
        module = import_module(f"{__name__}.{_HOMES.get(name, name)}")
        return globals().setdefault(name, getattr(module, name) if name in _HOMES else module)
