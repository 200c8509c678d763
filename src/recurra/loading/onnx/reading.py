"""An ONNX model's recurrent nodes, at any depth, as layers that `recurra.load` can stack."""

import contextlib
from collections.abc import Iterator

from recurra.base.checks import Weights
from recurra.loading.axis_tracking import KINDS, Move, moves_of
from recurra.loading.onnx import constants
from recurra.loading.onnx.graphs import Graph, Model, Node
from recurra.loading.stacks import MODEL_INPUT, Layer
from recurra.stack.schedule import Array
from recurra.stack.spec import Spec

_UNCHANGED = ("Identity", "Cast")
_COPYING = (*_UNCHANGED, *KINDS, "Expand", "Tile", "Slice", "Split", "Gather")
_INITIAL_STATES = slice(5, 7)
_MOST_MOVES = 32


@contextlib.contextmanager
def opened(path: str) -> Iterator[list[Layer]]:
    yield [_layer(node) for node in Model(path).recurrent_nodes]


def _layer(node: Node) -> Layer:
    passed, graph, name = _upstream(node.graph, [*node.inputs, ""][0], (*_UNCHANGED, *KINDS))
    is_input = not graph.outer and name in graph.inputs
    return Layer(
        name=node.graph.place + node.label,
        key=(node.graph, [*node.outputs, ""][0] or node),
        describe=lambda: _described(node),
        y_axes="ntdv" if node.attributes.get("layout") else "tdnv",
        origin=MODEL_INPUT if is_input else (graph, name),
        ahead=_moves(passed[::-1]),
        behind=_moves(_downstream(node)),
        has_own_state=lambda: any(_is_set(node.graph, s) for s in node.inputs[_INITIAL_STATES]),
    )


def _described(node: Node) -> tuple[Spec, Weights]:
    if node.domain:
        raise ValueError(
            f"it is a {node.op_type}; load the model from before it was quantised, "
            "with weight_dtype='int8'"
        )
    arrays = {}
    for port, name in zip(node.operator.inputs, node.inputs, strict=False):
        try:
            if name and port.role == "weight":
                arrays[port.name] = constants.value(node.graph, name)
        except constants.NotConstant as error:
            raise ValueError(f"its weight {port.name} {error}") from None
    return node.operator.describe(arrays)


def _upstream(graph: Graph, name: str, through: tuple[str, ...]) -> tuple[list[Node], Graph, str]:
    """The nodes of given types that a value came through, and the value before them."""
    passed: list[Node] = []
    while True:
        graph = graph.owner(name) or graph
        node = graph.producers.get(name)
        if not node or not _is_one_of(node, through) or len(passed) == _MOST_MOVES:
            return passed, graph, name
        passed.append(node)
        name = node.inputs[0]


def _downstream(node: Node) -> list[Node]:
    graph, passed = node.graph, list[Node]()
    while node.outputs and (name := node.outputs[0]) and name not in graph.outputs:
        users = [user for user in graph.nodes if user.op_type != "Shape" and name in user.inputs]
        if len(users) != 1 or len(passed) == _MOST_MOVES:
            break
        if not _is_one_of(node := users[0], (*_UNCHANGED, *KINDS)):
            break
        passed.append(node)
    return passed


def _is_one_of(node: Node, types: tuple[str, ...]) -> bool:
    return node.op_type in types and not node.domain and bool(node.inputs)


def _moves(nodes: list[Node]) -> list[Move]:
    return [
        move
        for node in nodes
        if node.op_type in KINDS
        for move in moves_of(node.op_type, _argument(node), node.attributes.get("keepdims", 1))
    ]


def _argument(node: Node) -> tuple[int, ...] | None:
    given = node.attributes.get("perm", node.attributes.get("axes", []))
    if name := [*node.inputs, ""][1]:
        given = None if (array := _constant(node.graph, name)) is None else array.ravel().tolist()
    return tuple(given) if isinstance(given, list) and {*map(type, given)} <= {int} else None


def _is_set(graph: Graph, state: str) -> bool:
    array = _constant(*_upstream(graph, state, _COPYING)[1:]) if state else None
    return array is not None and bool(array.any())


def _constant(graph: Graph, name: str) -> Array | None:
    try:
        return constants.value(graph, name)
    except constants.NotConstant:
        return None
