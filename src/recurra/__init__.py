"""Recurra compiles recurrent layers: a cell is a few lines of Python, its loop machine code."""

from recurra import cells, math, ops, precision, train, weights
from recurra.backend import CannotRun
from recurra.convert import from_state_dict, from_torch
from recurra.graph.cell import Cell, State, cell
from recurra.graph.trace import TraceError
from recurra.loading import load
from recurra.rnn import Net
from recurra.seqdata import SeqData
from recurra.spec import Spec
from recurra.stream import Stream
from recurra.threads import get_num_threads, set_num_threads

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
