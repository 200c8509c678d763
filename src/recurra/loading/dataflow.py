"""A model's graph in one form for every file format, with ONNX's names for the operators."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from recurra.base.checks import Weights
from recurra.stack.schedule import Array
from recurra.stack.spec import Spec

RESHAPES = frozenset({"Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze"})
REARRANGEMENTS = RESHAPES | {"Transpose"}


@dataclass(eq=False, repr=False)
class Edge:
    """A tensor of the graph."""

    constant: Callable[[], Array | None]  # its value, if that follows from constants alone
    declared: Sequence[int | str | None] | None = None  # the shape in the file: sizes or names
    producer: Vertex | None = None
    consumers: list[Vertex] = field(default_factory=list)
    copies: list[Edge] = field(default_factory=list)  # what an If or a loop hands over as this
    is_input: bool = False  # of the whole model, and with no default value
    is_output: bool = False


@dataclass(eq=False, repr=False)
class Vertex:
    """A node of the graph. Axes, permutations and bounds are inputs, as in recent opsets."""

    kind: str  # "" for an operator that is not to be interpreted
    op_type: str  # as the file spells it
    inputs: list[Edge | None]
    outputs: list[Edge]
    attributes: Mapping[str, Any]  # a Cast has its `dtype` here, by NumPy's name

    def __post_init__(self) -> None:
        for edge in filter(None, self.inputs):
            edge.consumers.append(self)
        for edge in self.outputs:
            edge.producer = self

    def input(self, index: int) -> Edge | None:
        return self.inputs[index] if index < len(self.inputs) else None


@dataclass(eq=False, repr=False)
class RecurrentNode:
    """An RNN, GRU or LSTM node. Axes are spelled "t" steps, "n" rows, "d" directions, "v" width."""

    name: str
    vertex: Vertex
    describe: Callable[[], tuple[Spec, Weights]]
    x: Edge | None  # the input sequence; None for a cell that is run for one step
    x_axes: str
    y_axes: str  # of the first output; "" for a cell
    directions: int
    hidden_size: int | None
    states: Sequence[Edge | None]  # initial
    final_states: Sequence[Edge]
    lengths: Edge | None = None
    caveats: Sequence[str] = ()  # how the loop around a cell differs from a net


@dataclass
class Dataflow:
    vertices: list[Vertex] = field(default_factory=list)  # those of subgraphs included
    recurrent: list[RecurrentNode] = field(default_factory=list)


def upstream(edges: Iterable[Edge | None]) -> set[Edge]:
    """These tensors, and all whose elements (not just their shapes) they depend on."""
    found: set[Edge] = set()
    pending = list(edges)
    while pending:
        if (edge := pending.pop()) and edge not in found:
            found.add(edge)
            pending += [*edge.copies, *data_inputs(edge.producer)]
    return found


def data_inputs(vertex: Vertex | None) -> list[Edge | None]:
    if vertex is None or vertex.kind in ("Shape", "Size"):
        return []
    return vertex.inputs[:1] if vertex.op_type in ("CastLike", "ConvertLike") else vertex.inputs


def traced_back(edge: Edge, passes: Callable[[Vertex], bool]) -> tuple[Edge, list[Vertex]]:
    """The start of the chain of accepted nodes that ends in `edge`, and those nodes in order."""
    chain: dict[Vertex, None] = {}
    while (vertex := edge.producer) and vertex not in chain and passes(vertex):
        if not (source := vertex.input(0)):
            break
        chain[vertex], edge = None, source
    return edge, list(reversed(chain))
