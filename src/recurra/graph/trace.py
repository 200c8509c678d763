"""Runs a cell's Python once on symbolic values, and records its graph and its parameters."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from recurra.base.limits import MAX_NODES, MAX_OUTPUTS
from recurra.graph.axes import views
from recurra.graph.cell import Cell, Fixed, InputForm, State, input_shape, state_shape
from recurra.graph.mistakes import check_signature, declarations, explained
from recurra.graph.nodes import Columns, OpNode, Shape, ordered
from recurra.graph.operations import Op
from recurra.graph.parameters import Parameter, Parameters
from recurra.graph.value import Value, as_shaped
from recurra.graph.verify import Scope, check_sizes, needs_axes, verify

X = "x"
Setting = tuple[int, int, str, str]  # of a trace: input size, hidden size, bias and input mode


class TraceError(ValueError):
    """A cell's Python cannot be turned into a graph."""


class Carry(NamedTuple):
    """A state, or a piece of one: the leaf that reads it, and its value for the next step."""

    leaf: OpNode
    initial: float  # unless the state is one of its trace's `arrays`
    new: OpNode


@dataclass(frozen=True)
class Trace:
    """One step at definite sizes, as the cell's author wrote it."""

    carries: tuple[Carry, ...]
    output: OpNode
    parameters: tuple[Parameter, ...]
    input_size: int
    has_axes: bool = False  # it uses more than the operations on vectors
    others: tuple[OpNode, ...] = ()  # outputs after the first
    arrays: tuple[State, ...] = ()  # the states whose initial value is an array, with their shapes

    @property
    def roots(self) -> list[OpNode]:
        return [self.output, *(carry.new for carry in self.carries), *self.others]


class Recording(NamedTuple):
    """The parameters that one run of a cell's Python declared, and the values it returned."""

    parameters: tuple[Parameter, ...]
    results: tuple[OpNode, ...]
    others: tuple[OpNode, ...] = ()  # outputs after the first


class RecordedCell(Cell):
    """A cell that replays recorded graphs in place of running Python."""

    def recording(self, setting: Setting) -> Recording:
        raise NotImplementedError


def input_port(name: str) -> str:
    """What a further input is called in the graph, where its name cannot clash with ours."""
    return f"input:{name}"


def leaves_of(
    states: Sequence[State], inputs: Mapping[str, InputForm], input_size: int, hidden_size: int
) -> list[Value]:
    """What a step is given: x, the states, then the further inputs."""
    leaves: list[tuple[Op, str, Shape]] = [(Op.INPUT, X, (input_size,))]
    leaves += [(Op.STATE, state.name, state_shape(state, hidden_size)) for state in states]
    leaves += [
        (Op.FIXED if isinstance(form, Fixed) else Op.INPUT, input_port(name), input_shape(form))
        for name, form in inputs.items()
    ]
    return [Value(OpNode(op, shape, attr=Columns(name)), shape) for op, name, shape in leaves]


def trace(
    cell: Cell, input_size: int, hidden_size: int, bias: str = "both", input_mode: str = "linear"
) -> Trace:
    """Runs the cell's Python anew; a Spec keeps the result.

    With `input_mode="skip"`, a product of x itself has no matrix: x goes to every gate.
    """
    states, inputs = declarations(cell)
    names = [state.name for state in states]
    if not names or len(set(names)) != len(names):
        raise TraceError(f"{cell!r} must declare states with distinct names, got {names}")
    setting = input_size, hidden_size, bias, input_mode
    try:
        leaves = leaves_of(states, inputs, input_size, hidden_size)
        old = [leaf.node for leaf in leaves[1 : 1 + len(states)]]
        arrays = tuple(_sized(s, hidden_size) for s in states if isinstance(s.initial, tuple))
        if isinstance(cell, RecordedCell):
            parameters, values, others = cell.recording(setting)
        else:
            parameters, values, others = _recording(cell, setting, leaves, list(inputs))
        nodes, shapes = ordered([*values, *others]), {p.name: p.shape for p in parameters}
        if len(nodes) > MAX_NODES:
            raise ValueError(f"it has {len(nodes)} operations, and the limit is {MAX_NODES}")
        if len(others) >= MAX_OUTPUTS:
            raise ValueError(f"it has {len(others) + 1} outputs, and the limit is {MAX_OUTPUTS}")
        has_axes = (
            bool(arrays or others)
            or any(len(leaf.shape) > 1 or leaf.node.op is Op.FIXED for leaf in leaves)
            or any(len(shape) > 2 for shape in shapes.values())
            or any(needs_axes(node, shapes) for node in nodes)
        )
        if has_axes:
            check_sizes(dict.fromkeys([*old, *nodes]))
        new = _new_states(values, old)
    except Exception as error:
        raise TraceError(explained(cell, error)) from error
    numbers = [0.0 if isinstance(s.initial, tuple) else float(s.initial) for s in states]
    output = values[0] if len(values) > len(old) else new[0]
    carries = tuple(map(Carry, old, numbers, new))
    return Trace(carries, output, parameters, input_size, has_axes, others, arrays)


def _sized(state: State, hidden_size: int) -> State:
    shape, given = state_shape(state, hidden_size), np.shape(state.initial)
    pairs = zip(given[::-1], shape[::-1], strict=False)
    if len(given) > len(shape) or any(a not in (1, b) for a, b in pairs):
        raise ValueError(
            f"state {state.name!r} has shape {shape}, but its initial value has shape {given}"
        )
    return State(state.name, state.initial, shape=shape)


def _recording(cell: Cell, setting: Setting, leaves: list[Value], inputs: list[str]) -> Recording:
    """Runs the cell's Python."""
    check_signature(cell)
    input_size, hidden_size, bias, input_mode = setting
    p = Parameters(input_size, hidden_size, bias, leaves[0].node if input_mode == "skip" else None)
    positional = len(leaves) - len(inputs)
    named = dict(zip(inputs, leaves[positional:], strict=True))
    values, others = _returned(cell.step(p, *leaves[:positional], **named), leaves[1:positional])
    if input_mode == "skip" and not p._has_skipped:
        raise ValueError("input_mode='skip' needs a cell that applies p.linear to x")
    parameters = tuple(p._declared.values())
    scope = Scope({name: shape for name, shape, _ in parameters}, {leaf.node for leaf in leaves})
    try:
        verify(ordered([*values, *others]), scope)
    except ValueError as error:
        raise ValueError(
            f"it uses a value that was kept from an earlier call ({error}); "
            "compute every value from this call's arguments"
        ) from None
    return Recording(parameters, values, others)


def _returned(result: Any, states: list[Value]) -> tuple[tuple[OpNode, ...], tuple[OpNode, ...]]:
    """The output, if there is one, and the new states; and the outputs after the first."""
    if result is None:
        raise TypeError("it returns nothing; expected its new state(s)")
    given, others = list(result) if isinstance(result, tuple | list) else [result], []
    if len(given) == len(states) + 1 and isinstance(given[0], tuple | list) and given[0]:
        given[0], *others = given[0]
    values = list(map(as_shaped, given))
    if len(values) - len(states) not in (0, 1):
        raise ValueError(
            f"it returns {len(values)} values; expected its {len(states)} new state(s), "
            "with or without an output, or a tuple of outputs, ahead of them"
        )
    nodes = [value.node for value in values]
    for k, state in enumerate(states, len(values) - len(states)):
        value, name = values[k], state.node.attr.name
        if value.node.width > 1 and max(len(value.shape), len(state.shape)) > 1:
            try:
                value = value.broadcast_to(state.shape)
            except ValueError:
                raise ValueError(
                    f"state {name!r} has shape {state.shape}, "
                    f"but its new value has shape {value.shape}"
                ) from None
        if value.node.width == state.node.width:
            nodes[k] = value.as_node(state.shape)
    return tuple(nodes), tuple(as_shaped(other).node for other in others)


def _new_states(values: Sequence[OpNode], leaves: list[OpNode]) -> list[OpNode]:
    new = []
    for leaf, value in zip(leaves, values[-len(leaves) :], strict=True):
        if value.shape not in ((), leaf.shape):
            raise ValueError(
                f"state {leaf.attr.name!r} has width {leaf.width}, "
                f"but its new value has width {value.width}"
            )
        spreads = len(leaf.shape) > 1 and not value.shape
        new.append(views.spread(value, leaf.shape, ()) if spreads else value.broadcast(leaf.width))
    return new
