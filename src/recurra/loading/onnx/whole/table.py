"""The table of operators. Each is a function of a node's inputs, with its attributes by name.

So an attribute that the function does not list is refused, unless it has `**attributes`. A
parameter named `node` gets the `NodeCall`, and an absent input is None.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from recurra.loading.onnx.graphs import OnnxGraph, OnnxNode
from recurra.loading.onnx.whole.tensor import Trace

OPERATORS: dict[str, Callable[..., Any]] = {}
_Function = TypeVar("_Function", bound=Callable[..., Any])


class NodeCall(NamedTuple):
    source: OnnxNode
    trace: Trace
    opset: int
    run: Callable[[OnnxGraph, Sequence[Any]], list[Any]]  # translates a subgraph on its inputs


def operator(*op_types: str) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        OPERATORS.update(dict.fromkeys(op_types, function))
        return function

    return register
