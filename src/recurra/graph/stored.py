"""A user's cell as plain data: the graphs that it was traced to, which need none of its code.

Saved nets, PyTorch exports and pickles all hold this form. A node is `[op, width, operands,
attribute]`, and an operand is the position of an earlier node. A cell with axes may have a shape
wherever others have a width.
"""

from __future__ import annotations

import json
import reprlib
from collections.abc import Mapping
from typing import Any

from recurra.base.limits import MAX_ELEMENTS, MAX_NODES, checked_shape, checked_size
from recurra.graph.axes.index_maps import IndexMap
from recurra.graph.axes.views import Lookup
from recurra.graph.cell import Fixed, InputForm, State, checked_inputs
from recurra.graph.nodes import Columns, OpNode, Product, Shape, WeightBlock, ordered, simplified
from recurra.graph.operations import BY_NAME, Op
from recurra.graph.parameters import Parameter
from recurra.graph.trace import RecordedCell, Recording, Setting, Trace, leaves_of
from recurra.graph.verify import MAX_NODE_AXES, Scope, check_sizes, is_valid, needs_axes

MAX_COLUMNS = 1 << 26  # the widths of all of a step's values, added up, unless it has axes
MAX_USES = 4 * MAX_NODES  # the operands of all of its operations, added up
_MOST_SETTINGS = 2  # the first layer, and the others
_WITHOUT_ATTRIBUTE = Op.SUM, Op.BROADCAST, Op.CONCAT, Op.COPY, Op.DETACH, Op.POSITION


def encoded(
    name: str,
    states: tuple[State, ...],
    inputs: Mapping[str, InputForm],
    traces: Mapping[Setting, Trace],
) -> dict[str, Any]:
    """The data that `StoredCell` takes."""
    return {
        "name": name,
        "states": [_plain([s.name, s.initial, s.shape or s.width]) for s in states],
        "inputs": {
            name: {"fixed": _plain(form.shape)} if isinstance(form, Fixed) else _plain(form)
            for name, form in inputs.items()
        },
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
            [node.op.value, _size(node), [position[a] for a in node.args], _attribute(node)]
            for node in position
        ],
        "results": [position[root] for root in trace.roots],
    }


def _attribute(node: OpNode) -> Any:
    if node.op is Op.PRODUCT:
        return [node.attr.blocks[0].name, node.attr.bias and node.attr.bias.name]
    return node.attr.name if isinstance(node.attr, Columns) else _plain(node.attr)


def _size(node: OpNode) -> int | list[int]:
    return list(node.shape) if len(node.shape) > 1 else node.width


def _plain(value: Any) -> Any:
    """With lists for tuples, as JSON gives them back."""
    return list(map(_plain, value)) if isinstance(value, tuple | list) else value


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
            self._inputs = checked_inputs({name: _input(form) for name, form in inputs.items()})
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
            } if len(self._states) < len(results) <= 2 * MAX_NODES:
                if (count := max(len(nodes), len(parameters))) > 2 * MAX_NODES and not trusted:
                    raise ValueError(
                        f"it has {count} operations or parameters, and the limit is {MAX_NODES}"
                    )
                declared = tuple(_parameter(entry, trusted) for entry in parameters)
                shapes = {parameter.name: parameter.shape for parameter in declared}
                if len(shapes) != len(declared):
                    raise ValueError("two of its parameters have the same name")
                leaves = leaves_of(self._states, self._inputs, input_size, hidden_size)
                built = _nodes(nodes, Scope(shapes, {leaf.node for leaf in leaves}), trusted)
                values, count = _earlier(results, built), 1 + len(self._states)
                return tuple(setting), Recording(declared, values[:count], values[count:])
        raise ValueError(f"a step is malformed: {reprlib.repr(step)}")

    @property
    def states(self) -> tuple[State, ...]:
        return self._states

    @property
    def inputs(self) -> Mapping[str, InputForm]:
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
        case [name, int() | float() | list() as initial, size]:
            value = initial if isinstance(initial, list) else float(initial)
            if isinstance(size, list):
                return State(name, value, shape=tuple(size))
            return State(name, value, size)
    raise ValueError(f"a state is malformed: {reprlib.repr(entry)}")


def _input(form: Any) -> Any:
    match form:
        case {"fixed": list(shape)}:
            return Fixed(tuple(shape))
    return form


def _parameter(entry: Any, trusted: bool) -> Parameter:
    match entry:
        case [str(name), [_, *_] as shape, None | int() | float() as initial]:
            if name.isidentifier():
                if len(shape) > 2:
                    checked_shape(f"the shape of {name}", shape)
                elif not trusted:
                    shape = [checked_size(f"a size of {name}", n, MAX_COLUMNS) for n in shape]
                return Parameter(name, tuple(shape), None if initial is None else float(initial))
    raise ValueError(f"a parameter is malformed: {reprlib.repr(entry)}")


def _nodes(entries: list[Any], scope: Scope, trusted: bool) -> list[OpNode]:
    built: list[OpNode] = []
    uses = 0
    for entry in entries:
        match entry:
            case [str(name), size, list(positions), attribute] if shape := _shape(size):
                uses += len(positions)
            case _:
                raise ValueError(f"node {len(built)} is malformed: {reprlib.repr(entry)}")
        if uses > MAX_USES and not trusted:
            raise ValueError(f"its operations have over {MAX_USES} operands")
        args = _earlier(positions, built)
        node = _node(BY_NAME.get(name), shape, args, attribute)
        if node is None or not is_valid(node, scope):
            raise ValueError(
                f"node {len(built)} is no valid operation on operands of widths "
                f"{reprlib.repr([a.width for a in args])}: {reprlib.repr(entry)}"
            )
        built.append(simplified(node))
    if any(needs_axes(node, scope.shapes) for node in built):
        check_sizes(built)
    elif sum(node.width for node in built) > MAX_COLUMNS and not trusted:
        raise ValueError(f"its values are over {MAX_COLUMNS} columns wide in all")
    return built


def _shape(size: Any) -> Shape | None:
    if not isinstance(size, list):
        return (int(size),) if isinstance(size, int) and size > 0 else None
    fits = len(size) <= MAX_NODE_AXES and all(
        type(n) is int and 0 < n <= MAX_ELEMENTS for n in size
    )
    return tuple(size) if fits else None


def _integers(entry: Any) -> tuple[int, ...]:
    if not isinstance(entry, list) or len(entry) > MAX_NODE_AXES or {*map(type, entry)} - {int}:
        raise ValueError(f"an integer for each axis is expected, not {reprlib.repr(entry)}")
    return tuple(entry)


def _index_map(entry: Any) -> IndexMap:
    match entry:
        case [origin, list(steps)]:
            return IndexMap(_integers(origin), tuple(map(_integers, steps)))
    raise ValueError(f"a map of indices is malformed: {reprlib.repr(entry)}")


def _earlier(positions: list[Any], built: list[OpNode]) -> tuple[OpNode, ...]:
    for position in positions:
        if type(position) is not int or not 0 <= position < len(built):
            raise ValueError(f"node {reprlib.repr(position)} is used before it is defined")
    return tuple(built[position] for position in positions)


def _node(op: Op | None, shape: Shape, args: tuple[OpNode, ...], attribute: Any) -> OpNode | None:
    """None if no trace can hold this operation, or not with this attribute."""
    attr: Any = None
    match op, attribute:
        case Op.CONSTANT, int() | float():
            attr = float(attribute)
        case Op.INPUT | Op.STATE | Op.FIXED | Op.VECTOR, str(name):
            attr = Columns(name)
        case Op.PRODUCT, [str(matrix), None | str() as bias]:
            attr = Product((WeightBlock(matrix),), None if bias is None else Columns(bias))
        case Op.SLICE, int(start):
            attr = int(start)
        case Op.VIEW, _:
            attr = _index_map(attribute)
        case Op.PLACE, list(maps):
            attr = tuple(map(_index_map, maps))
        case Op.TAKE, [index, int(axis)]:
            attr = Lookup(_index_map(index), int(axis))
        case Op.AXIS_SUM | Op.AXIS_MAX, _:
            attr = _integers(attribute)
        case _, None if op in _WITHOUT_ATTRIBUTE or (op and op.is_elementwise):
            pass
        case _:
            return None
    return None if op is None else OpNode(op, shape, args, attr)
