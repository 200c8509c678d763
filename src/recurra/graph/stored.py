"""A user's cell as plain data: the graphs that it was traced to, which need none of its code.

Saved nets, PyTorch exports and pickles all hold this form. A node is `[op, width, operands,
attribute]`, and an operand is the position of an earlier node.
"""

from __future__ import annotations

import json
import math
import reprlib
from collections.abc import Mapping
from typing import Any

from recurra.base.limits import MAX_NODES, checked_size
from recurra.graph.cell import State
from recurra.graph.nodes import Columns, OpNode, Product, WeightBlock, ordered, simplified
from recurra.graph.operations import BY_NAME, Op
from recurra.graph.trace import Parameter, RecordedCell, Recording, Setting, Trace, leaves_of
from recurra.graph.verify import Scope, is_valid

MAX_COLUMNS = 1 << 26  # the widths of all of a step's values, added up
MAX_USES = 4 * MAX_NODES  # the operands of all of its operations, added up
_MOST_SETTINGS = 2  # the first layer, and the others


def encoded(
    name: str, states: tuple[State, ...], inputs: Mapping[str, int], traces: Mapping[Setting, Trace]
) -> dict[str, Any]:
    """The data that `StoredCell` takes."""
    return {
        "name": name,
        "states": [[state.name, float(state.initial), state.width] for state in states],
        "inputs": dict(inputs),
        "steps": [_encoded_step(setting, trace) for setting, trace in traces.items()],
    }


def _encoded_step(setting: Setting, trace: Trace) -> dict[str, Any]:
    position = {node: k for k, node in enumerate(ordered(trace.roots))}
    return {
        "setting": list(setting),
        "parameters": [
            [name, list(shape), None if initial is None else float(initial)]
            for name, shape, initial in trace.parameters
        ],
        "nodes": [
            [node.op.value, node.width, [position[a] for a in node.args], _attribute(node)]
            for node in position
        ],
        "results": [position[root] for root in trace.roots],
    }


def _attribute(node: OpNode) -> Any:
    if node.op is Op.PRODUCT:
        return [node.attr.blocks[0].name, node.attr.bias and node.attr.bias.name]
    return node.attr.name if isinstance(node.attr, Columns) else node.attr


class StoredCell(RecordedCell):
    """Gives back the graphs that a cell had, so it works only at the sizes that were stored.

    The data is always verified. Unless it is `trusted`, as a pickle is, its size is limited too.
    """

    def __init__(self, data: Any, trusted: bool = False) -> None:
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
            self.recordings = dict(self._decoded_step(step, trusted) for step in data["steps"])
        except (ValueError, TypeError, OverflowError) as error:
            raise ValueError(f"the graph of {self!r} is invalid: {error}") from None
        self._text = json.dumps(data)

    def _decoded_step(self, step: Any, trusted: bool) -> tuple[Setting, Recording]:
        match step:
            case {
                "setting": [int(input_size), int(hidden_size), str(), str()] as setting,
                "parameters": list(parameters),
                "nodes": list(nodes),
                "results": list(results),
            } if len(results) == 1 + len(self._states):
                if (count := max(len(nodes), len(parameters))) > 2 * MAX_NODES and not trusted:
                    raise ValueError(
                        f"it has {count} operations or parameters, and the limit is {MAX_NODES}"
                    )
                declared = tuple(_parameter(entry, trusted) for entry in parameters)
                shapes = {parameter.name: parameter.shape for parameter in declared}
                if len(shapes) != len(declared):
                    raise ValueError("two of its parameters have the same name")
                leaves = leaves_of(self._states, self._inputs, input_size, hidden_size)
                built = _nodes(nodes, Scope(shapes, set(leaves)), trusted)
                return tuple(setting), Recording(declared, _earlier(results, built))
        raise ValueError(f"a step is malformed: {reprlib.repr(step)}")

    @property
    def states(self) -> tuple[State, ...]:
        return self._states

    @property
    def inputs(self) -> Mapping[str, int]:
        return self._inputs

    def recording(self, setting: Setting) -> Recording:
        if setting not in self.recordings:
            raise ValueError(
                "it was stored as a graph for (input size, hidden size, bias, input mode) = "
                f"{' and '.join(map(str, self.recordings))}, not {setting}"
            )
        return self.recordings[setting]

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


def _parameter(entry: Any, trusted: bool) -> Parameter:
    match entry:
        case [str(name), [_] | [_, _] as shape, None | int() | float() as initial]:
            if name.isidentifier():
                if not trusted:
                    shape = [checked_size(f"a size of {name}", n, MAX_COLUMNS) for n in shape]
                return Parameter(name, tuple(shape), None if initial is None else float(initial))
    raise ValueError(f"a parameter is malformed: {reprlib.repr(entry)}")


def _nodes(entries: list[Any], scope: Scope, trusted: bool) -> list[OpNode]:
    built: list[OpNode] = []
    columns, uses = (math.inf, math.inf) if trusted else (MAX_COLUMNS, MAX_USES)  # that are left
    for entry in entries:
        match entry:
            case [str(name), int(width), list(positions), attribute] if width > 0:
                columns, uses = columns - width, uses - len(positions)
            case _:
                raise ValueError(f"node {len(built)} is malformed: {reprlib.repr(entry)}")
        if min(columns, uses) < 0:
            raise ValueError(
                f"its values are over {MAX_COLUMNS} columns wide in all, "
                f"or have over {MAX_USES} operands"
            )
        args = _earlier(positions, built)
        node = _node(BY_NAME.get(name), int(width), args, attribute)
        if node is None or not is_valid(node, scope):
            raise ValueError(
                f"node {len(built)} is no valid operation on operands of widths "
                f"{reprlib.repr([a.width for a in args])}: {reprlib.repr(entry)}"
            )
        built.append(simplified(node))
    return built


def _earlier(positions: list[Any], built: list[OpNode]) -> tuple[OpNode, ...]:
    for position in positions:
        if type(position) is not int or not 0 <= position < len(built):
            raise ValueError(f"node {reprlib.repr(position)} is used before it is defined")
    return tuple(built[position] for position in positions)


def _node(op: Op | None, width: int, args: tuple[OpNode, ...], attribute: Any) -> OpNode | None:
    """None if no trace can hold this operation, or not with this attribute."""
    attr: Any = None
    match op, attribute:
        case Op.CONSTANT, int() | float():
            attr = float(attribute)
        case Op.INPUT | Op.STATE | Op.VECTOR, str(name):
            attr = Columns(name)
        case Op.PRODUCT, [str(matrix), None | str() as bias]:
            attr = Product((WeightBlock(matrix),), None if bias is None else Columns(bias))
        case Op.SLICE, int(start):
            attr = int(start)
        case _, None if op in (Op.SUM, Op.BROADCAST, Op.CONCAT) or (op and op.is_elementwise):
            pass
        case _:
            return None
    return None if op is None else OpNode(op, width, args, attr)
