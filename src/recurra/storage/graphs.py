"""A user's cell as data: the graphs that it was traced to, which need none of its code."""

from __future__ import annotations

import json
import reprlib
from collections.abc import Mapping
from typing import Any

from recurra.base.limits import MAX_NODES, checked_size
from recurra.graph.cell import Cell, State
from recurra.graph.nodes import Node, ordered
from recurra.graph.trace import RecordedCell, Recording, Setting, Trace, X, input_port
from recurra.storage.verifier import verified

_MOST_SETTINGS = 2  # the first layer, and the others


def recorded(cell: Cell, traces: Mapping[Setting, Trace]) -> dict[str, Any]:
    """What `StoredCell` takes."""
    return {
        "name": str(getattr(cell, "__name__", type(cell).__name__)),
        "states": [[state.name, float(state.initial), state.width] for state in cell.states],
        "inputs": dict(cell.inputs),
        "steps": [_recorded_step(setting, trace) for setting, trace in traces.items()],
    }


def _recorded_step(setting: Setting, trace: Trace) -> dict[str, Any]:
    position = {node: k for k, node in enumerate(ordered(trace.roots))}
    return {
        "setting": list(setting),
        "parameters": [
            [name, list(shape), None if initial is None else float(initial)]
            for name, shape, initial in trace.parameters
        ],
        "nodes": [[n.op, n.width, [position[a] for a in n.args], _attribute(n)] for n in position],
        "results": [position[root] for root in trace.roots],
    }


def _attribute(node: Node) -> Any:
    if node.op == "product":
        return [node.attr.blocks[0].name, node.attr.bias and node.attr.bias.name]
    return node.attr.name if node.op in ("input", "state", "vector") else node.attr


class StoredCell(RecordedCell):
    """Gives back the graphs that a cell had, so it works only at the sizes that were stored."""

    def __init__(self, data: Any) -> None:
        match data:
            case {"name": str(name), "states": list(states), "inputs": dict(inputs), "steps": [*_]}:
                self.__name__ = name
            case _:
                raise ValueError(f"a cell's graph is malformed: {reprlib.repr(data)}")
        if len(states) + len(inputs) > MAX_NODES or len(data["steps"]) > _MOST_SETTINGS:
            raise ValueError(f"the graph of {self!r} has too many states, inputs or steps")
        try:
            self._states = tuple(map(_state, states))
            self._inputs = {n: checked_size(f"inputs[{n!r}]", w) for n, w in inputs.items()}
            self._graphs = dict(map(self._verified_step, data["steps"]))
        except (ValueError, TypeError, OverflowError) as error:
            raise ValueError(f"the graph of {self!r} is invalid: {error}") from None
        self._text = json.dumps(data)

    def _verified_step(self, step: Any) -> tuple[Setting, Recording]:
        match step:
            case {
                "setting": [int(input_size), int(hidden_size), str(), str()] as setting,
                "parameters": list(parameters),
                "nodes": list(nodes),
                "results": list(results),
            } if len(results) == 1 + len(self._states):
                leaves = {("input", X): input_size}
                leaves |= {("input", input_port(n)): width for n, width in self._inputs.items()}
                leaves |= {("state", s.name): s.width or hidden_size for s in self._states}
                return tuple(setting), verified(parameters, nodes, results, leaves)
        raise ValueError(f"a step is malformed: {reprlib.repr(step)}")

    @property
    def states(self) -> tuple[State, ...]:
        return self._states

    @property
    def inputs(self) -> Mapping[str, int]:
        return self._inputs

    def recording(self, setting: Setting) -> Recording:
        if setting not in self._graphs:
            raise ValueError(
                "it was stored as a graph for (input size, hidden size, bias, input mode) = "
                f"{' and '.join(map(str, self._graphs))}, not {setting}"
            )
        return self._graphs[setting]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StoredCell) and other._text == self._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __reduce__(self) -> tuple[Any, ...]:
        return StoredCell, (json.loads(self._text),)

    def __repr__(self) -> str:
        return f"<stored cell {reprlib.repr(self.__name__)}>"


def _state(entry: Any) -> State:
    match entry:
        case [name, int() | float() as initial, width]:
            return State(name, float(initial), width)
    raise ValueError(f"a state is malformed: {reprlib.repr(entry)}")
