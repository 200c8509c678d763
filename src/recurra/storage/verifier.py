"""Builds the graph of one step from untrusted data, checking all that a cell's Python guarantees.

A node is `[op, width, operands, attribute]`, and an operand is the position of an earlier node.
"""

import reprlib
from collections.abc import Mapping
from typing import Any

from recurra.base.limits import MAX_NODES, checked_size
from recurra.graph.nodes import (
    ELEMENTWISE,
    Block,
    Columns,
    Node,
    Product,
    apply,
    broadcast,
    constant,
    row_sum,
)
from recurra.graph.trace import Parameter, Recording

MAX_COLUMNS = 1 << 26  # the widths of all of a step's values, added up
MAX_USES = 4 * MAX_NODES  # the operands of all of its operations, added up
_ARITY = {op: getattr(meaning, "nin", 1) for op, meaning in ELEMENTWISE.items()} | {"where": 3}

Leaves = Mapping[tuple[str, str], int]  # the width of each ("input" or "state", name)


def verified(
    parameters: list[Any], nodes: list[Any], results: list[Any], leaves: Leaves
) -> Recording:
    if (count := max(len(nodes), len(parameters), len(results))) > 2 * MAX_NODES:
        raise ValueError(f"it has {count} operations or parameters, and the limit is {MAX_NODES}")
    declared = tuple(map(_parameter, parameters))
    shapes = {parameter.name: parameter.shape for parameter in declared}
    if len(shapes) != len(declared):
        raise ValueError("two of its parameters have the same name")
    built: list[Node] = []
    columns = operands = 0
    for entry in nodes:
        match entry:
            case [str(op), int(width), list(positions), attribute] if width > 0:
                columns, operands = columns + width, operands + len(positions)
            case _:
                raise ValueError(f"node {len(built)} is malformed: {reprlib.repr(entry)}")
        if columns > MAX_COLUMNS or operands > MAX_USES:
            raise ValueError(
                f"its values are over {MAX_COLUMNS} columns wide in all, "
                f"or have over {MAX_USES} operands"
            )
        args = _earlier(positions, built)
        node = _node(op, int(width), args, attribute, shapes, leaves)
        if node is None or node.width != width:
            raise ValueError(
                f"node {len(built)} is no valid operation on operands of widths "
                f"{reprlib.repr([a.width for a in args])}: {reprlib.repr(entry)}"
            )
        built.append(node)
    return Recording(declared, _earlier(results, built))


def _parameter(entry: Any) -> Parameter:
    match entry:
        case [str(name), [_] | [_, _] as shape, None | int() | float() as initial]:
            if name.isidentifier():
                sizes = (checked_size(f"a size of {name}", size, MAX_COLUMNS) for size in shape)
                return Parameter(name, tuple(sizes), None if initial is None else float(initial))
    raise ValueError(f"a parameter is malformed: {reprlib.repr(entry)}")


def _earlier(positions: list[Any], built: list[Node]) -> tuple[Node, ...]:
    for position in positions:
        if type(position) is not int or not 0 <= position < len(built):
            raise ValueError(f"node {reprlib.repr(position)} is used before it is defined")
    return tuple(built[position] for position in positions)


def _node(
    op: str,
    width: int,
    args: tuple[Node, ...],
    attribute: Any,
    shapes: Mapping[str, tuple[int, ...]],
    leaves: Leaves,
) -> Node | None:
    """None if no rule allows it."""
    match op, args, attribute:
        case "constant", [], int() | float():
            return constant(attribute, width)
        case "input" | "state", [], str(name) if leaves.get((op, name)) == width:
            return Node(op, width, attr=Columns(name))
        case "vector", [], str(name) if shapes.get(name) == (width,):
            return Node(op, width, attr=Columns(name))
        case "product", [operand], [str(matrix), None | str() as bias]:
            if shapes.get(matrix) != (width, operand.width):
                return None
            if bias is None:
                return Node(op, width, args, Product((Block(matrix),)))
            if shapes.get(bias) == (width,):
                return Node(op, width, args, Product((Block(matrix),), Columns(bias)))
        case "sum", [operand], None:
            return row_sum(operand)
        case "broadcast", [operand], None if operand.width == 1:
            return broadcast(operand, width)
        case "slice", [operand], int(start) if 0 <= start <= operand.width - width:
            return Node(op, width, args, int(start))
        case "concat", [_, *_], None:
            return Node(op, sum(a.width for a in args), args)
        case _, _, None if len(args) == _ARITY.get(op) and all(a.width == width for a in args):
            return apply(op, *args)
    return None
