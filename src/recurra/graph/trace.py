"""Runs a cell's Python once on symbolic values, and records its graph and its parameters."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from recurra.base.limits import MAX_NODES, checked_size
from recurra.graph.cell import Cell, State
from recurra.graph.mistakes import check_signature, declarations, explained
from recurra.graph.nodes import (
    Columns,
    OpNode,
    Product,
    WeightBlock,
    constant,
    dependents,
    ordered,
)
from recurra.graph.operations import Op
from recurra.graph.value import Value, as_node
from recurra.graph.verify import Scope, verify

X = "x"
Setting = tuple[int, int, str, str]  # of a trace: input size, hidden size, bias and input mode


class TraceError(ValueError):
    """A cell's Python cannot be turned into a graph."""


class Parameter(NamedTuple):
    name: str
    shape: tuple[int, ...]
    initial: float | None = None  # None: uniform within 1 / sqrt(hidden_size), as in PyTorch


class Carry(NamedTuple):
    """A state, or a piece of one: the leaf that reads it, and its value for the next step."""

    leaf: OpNode
    initial: float
    new: OpNode


@dataclass(frozen=True)
class Trace:
    """One step at definite sizes, as the cell's author wrote it."""

    carries: tuple[Carry, ...]
    output: OpNode
    parameters: tuple[Parameter, ...]
    input_size: int

    @property
    def roots(self) -> list[OpNode]:
        return [self.output, *(carry.new for carry in self.carries)]


class Recording(NamedTuple):
    """The parameters that one run of a cell's Python declared, and the values it returned."""

    parameters: tuple[Parameter, ...]
    results: tuple[OpNode, ...]


class RecordedCell(Cell):
    """A cell that replays recorded graphs in place of running Python."""

    def recording(self, setting: Setting) -> Recording:
        raise NotImplementedError


def input_port(name: str) -> str:
    """What a further input is called in the graph, where its name cannot clash with ours."""
    return f"input:{name}"


def leaves_of(
    states: Sequence[State], inputs: Mapping[str, int], input_size: int, hidden_size: int
) -> list[OpNode]:
    """What a step is given: x, the states, then the further inputs."""
    return [
        OpNode(Op.INPUT, input_size, attr=Columns(X)),
        *(OpNode(Op.STATE, s.width or hidden_size, attr=Columns(s.name)) for s in states),
        *(
            OpNode(Op.INPUT, width, attr=Columns(input_port(name)))
            for name, width in inputs.items()
        ),
    ]


class Parameters:
    """The `p` that a cell receives. Naming a parameter declares it; naming it again shares it."""

    input_size: int
    hidden_size: int

    def __init__(
        self, input_size: int, hidden_size: int, bias: str, skipped: OpNode | None = None
    ) -> None:
        self.input_size, self.hidden_size, self._bias = input_size, hidden_size, bias
        self._skipped, self._has_skipped = skipped, False
        self._declared: dict[str, Parameter] = {}

    def linear(
        self,
        name: str,
        x: Value,
        gates: int = 1,
        *,
        width: int | None = None,
        bias: bool | Sequence[bool] = True,
    ) -> Value:
        """`x @ weight_<name>.T + bias_<name>`, of `gates` times the hidden size or `width`.

        `bias` may hold a flag for each gate; the vector then has only the gates that are flagged.
        """
        operand, rows = as_node(x), self._width(name, gates, width)
        flags = list(map(bool, bias)) if isinstance(bias, Sequence) else [bool(bias)] * gates
        if len(flags) != gates:
            raise ValueError(f"bias has {len(flags)} flags; expected {gates}, one for each gate")
        biased = any(flags) and self._has_bias(operand)
        if operand is self._skipped:
            result = self._repeated_input(name, operand, rows)
        else:
            block, offset = (
                WeightBlock(self._declare(f"weight_{name}", (rows, operand.width))),
                None,
            )
            if biased and all(flags):
                offset, biased = Columns(self._declare(f"bias_{name}", (rows,))), False
            result = Value(OpNode(Op.PRODUCT, rows, (operand,), Product((block,), offset)))
        return result + self._gate_biases(name, flags, rows // gates) if biased else result

    def vector(
        self, name: str, gates: int = 1, *, width: int | None = None, initial: float | None = None
    ) -> Value:
        """A parameter that every row shares. `initial` is the value that training starts from."""
        if initial is not None and not isinstance(initial, numbers.Real):
            raise TypeError(f"initial must be a number, got {initial!r}")
        size = self._width(name, gates, width)
        return Value(OpNode(Op.VECTOR, size, attr=Columns(self._declare(name, (size,), initial))))

    def bias(self, name: str, gates: int = 1, *, width: int | None = None) -> Value:
        """The vector `bias_<name>`, starting at zero; absent under `Spec(bias="none")`."""
        if self._bias == "none":
            return Value(constant(0, self._width(name, gates, width)))
        return self.vector(f"bias_{name}", gates, width=width, initial=0.0)

    def _repeated_input(self, name: str, x: OpNode, rows: int) -> Value:
        if rows % x.width:
            raise ValueError(
                f"input_mode='skip' cannot fill the {rows} rows of {name!r} "
                f"with copies of an input of width {x.width}"
            )
        self._has_skipped = True
        return Value(OpNode(Op.CONCAT, rows, (x,) * (rows // x.width)))

    def _gate_biases(self, name: str, flags: list[bool], width: int) -> Value:
        held = iter(self.vector(f"bias_{name}", sum(flags), width=width).split(sum(flags)))
        parts = tuple(next(held).node if flag else constant(0, width) for flag in flags)
        return Value(OpNode(Op.CONCAT, width * len(flags), parts))

    def _has_bias(self, operand: OpNode) -> bool:
        if self._bias in ("both", "none"):
            return self._bias == "both"
        recurrent = operand in dependents(ordered([operand]), lambda node: node.op is Op.STATE)
        return self._bias == ("recurrent" if recurrent else "input")

    def _width(self, name: str, gates: int, width: int | None) -> int:
        if not isinstance(name, str) or not name.isidentifier():
            raise ValueError(f"a parameter's name must be an identifier, got {name!r}")
        each = self.hidden_size if width is None else checked_size("width", width)
        return checked_size("gates", gates, MAX_NODES) * each

    def _declare(self, name: str, shape: tuple[int, ...], initial: float | None = None) -> str:
        known = self._declared.setdefault(name, Parameter(name, shape, initial))
        if known.shape != shape:
            raise ValueError(f"{name} is used with shapes {known.shape} and {shape}")
        return name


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
    leaves = leaves_of(states, inputs, input_size, hidden_size)
    old, setting = leaves[1 : 1 + len(states)], (input_size, hidden_size, bias, input_mode)
    try:
        if isinstance(cell, RecordedCell):
            parameters, values = cell.recording(setting)
        else:
            parameters, values = _recording(cell, setting, leaves, list(inputs))
        new = _new_states(values, old)
    except Exception as error:
        raise TraceError(explained(cell, error)) from error
    carries = tuple(map(Carry, old, [float(state.initial) for state in states], new))
    output = values[0] if len(values) > len(old) else new[0]
    return Trace(carries, output, parameters, input_size)


def _recording(cell: Cell, setting: Setting, leaves: list[OpNode], inputs: list[str]) -> Recording:
    """Runs the cell's Python."""
    check_signature(cell)
    input_size, hidden_size, bias, input_mode = setting
    p = Parameters(input_size, hidden_size, bias, leaves[0] if input_mode == "skip" else None)
    given, positional = list(map(Value, leaves)), len(leaves) - len(inputs)
    result = cell.step(p, *given[:positional], **dict(zip(inputs, given[positional:], strict=True)))
    if result is None:
        raise TypeError("it returns nothing; expected its new state(s)")
    values = tuple(map(as_node, result if isinstance(result, tuple | list) else [result]))
    if input_mode == "skip" and not p._has_skipped:
        raise ValueError("input_mode='skip' needs a cell that applies p.linear to x")
    parameters = tuple(p._declared.values())
    try:
        verify(ordered(values), Scope({name: shape for name, shape, _ in parameters}, set(leaves)))
    except ValueError as error:
        raise ValueError(
            f"it uses a value that was kept from an earlier call ({error}); "
            "compute every value from this call's arguments"
        ) from None
    return Recording(parameters, values)


def _new_states(values: Sequence[OpNode], leaves: list[OpNode]) -> list[OpNode]:
    if len(values) - len(leaves) not in (0, 1):
        raise ValueError(
            f"it returns {len(values)} values; expected its {len(leaves)} new state(s), "
            "with or without an output ahead of them"
        )
    if (count := len(ordered(values))) > MAX_NODES:
        raise ValueError(f"it has {count} operations, and the limit is {MAX_NODES}")
    new = values[-len(leaves) :]
    for leaf, value in zip(leaves, new, strict=True):
        if value.width not in (1, leaf.width):
            raise ValueError(
                f"state {leaf.attr.name!r} has width {leaf.width}, "
                f"but its new value has width {value.width}"
            )
    return [value.broadcast(leaf.width) for leaf, value in zip(leaves, new, strict=True)]
