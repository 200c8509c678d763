"""Recurra compiles recurrent layers: a cell is a few lines of Python, its loop machine code."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from recurra import cells, math
from recurra.backend import CannotRun
from recurra.graph.cell import Cell, State, cell
from recurra.graph.trace import TraceError
from recurra.rnn import Net
from recurra.seqdata import SeqData
from recurra.spec import Spec
from recurra.stream import Stream
from recurra.threads import get_num_threads, set_num_threads

if TYPE_CHECKING:
    from recurra import export, ops, precision, train, weights
    from recurra.convert import from_state_dict, from_torch
    from recurra.loading import load

__version__ = "0.1.0"

__all__ = [
    "CannotRun",
    "Cell",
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
    "train",
    "weights",
]

# What running a net does not need is imported on first use.
_HOMES = {"from_state_dict": "convert", "from_torch": "convert", "load": "loading"}


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


if not TYPE_CHECKING:  # or a misspelt name would pass a type checker

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            hint = f"; import recurra.{name} first" if name in ("onnx", "torch") else ""
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}{hint}")
        module = import_module(f"{__name__}.{_HOMES.get(name, name)}")
        return globals().setdefault(name, getattr(module, name) if name in _HOMES else module)
