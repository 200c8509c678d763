"""Reads an ONNX model, with its subgraphs, into the graph form that `recurra.load` works on."""

import contextlib
from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import numpy as np

from recurra.base.checks import Weights
from recurra.loading.dataflow import Dataflow, Edge, RecurrentNode, Vertex
from recurra.loading.onnx import constants, schema
from recurra.loading.onnx.graphs import OnnxGraph, OnnxModel, OnnxNode
from recurra.loading.onnx.wire import Message
from recurra.stack.schedule import Array
from recurra.stack.spec import Spec

_FORMER_ATTRIBUTES = {  # which later opsets turned into inputs, in this order
    "Transpose": ("perm",),
    "Squeeze": ("axes",),
    "Unsqueeze": ("axes",),
    "ReduceSum": ("axes",),
    "Reshape": ("shape",),
    "Slice": ("starts", "ends", "axes"),
}


@contextlib.contextmanager
def opened(path: str) -> Iterator[Dataflow]:
    yield _Reader(OnnxModel(path)).dataflow


class _Reader:
    def __init__(self, model: OnnxModel) -> None:
        self.dataflow = Dataflow()
        self._edges: dict[tuple[OnnxGraph, str], Edge] = {}
        main = model.graph
        for name in main.inputs:
            self._edge(main, name).is_input = name not in main.initializers
        for name in main.outputs:
            self._edge(main, name).is_output = True
        for node in main.walk():
            self.dataflow.vertices.append(vertex := self._vertex(node))
            for body in node.subgraphs:
                self._connect(node, vertex, body)
            if node.is_recurrent:
                self.dataflow.recurrent.append(_recurrent(node, vertex))

    def _edge(self, graph: OnnxGraph, name: str) -> Edge:
        graph = graph.owner(name) or graph
        if not name or (graph, name) not in self._edges:
            constant = cache(partial(_constant, graph, name))
            self._edges[graph, name] = Edge(constant, graph.shapes.get(name))
        return self._edges[graph, name]

    def _vertex(self, node: OnnxNode) -> Vertex:
        kind = "" if node.domain else node.op_type
        inputs = [self._edge(node.graph, name) if name else None for name in node.inputs]
        outputs = [self._edge(node.graph, name) for name in node.outputs or [""]]
        attributes = dict(node.attributes)
        if len(inputs) == 1:
            names = _FORMER_ATTRIBUTES.get(kind, ())
            inputs += (_literal(attributes[name]) for name in names if name in attributes)
        if kind == "ConstantOfShape":  # read as an Expand of its one value
            inputs.insert(0, Edge(partial(_fill, node)))
        if kind == "Cast":
            to = attributes.get("to")
            attributes["dtype"] = schema.DTYPES.get(to, "") if isinstance(to, int) else ""
        return Vertex(kind, node.op_type, inputs, outputs, attributes)

    def _connect(self, node: OnnxNode, vertex: Vertex, body: OnnxGraph) -> None:
        """Links the values that an If, Loop or Scan hands to its body, and takes from it."""
        inputs = [self._edge(body, name) for name in body.inputs]
        results = [self._edge(body, name) for name in body.outputs]
        scanned = node.attributes.get("num_scan_inputs")
        first, last = 0, len(inputs) - (scanned if isinstance(scanned, int) else 0)
        if node.op_type == "Loop":  # the count and the condition come first
            first, results = 2, results[1:]
        for edge, given in zip(inputs[::-1], vertex.inputs[::-1], strict=False):
            edge.copies += filter(None, [given])
        for edge, result in zip(inputs[first:last], results, strict=False):
            edge.copies.append(result)
        for edge, result in zip(vertex.outputs, results, strict=False):
            edge.copies.append(result)


def _recurrent(node: OnnxNode, vertex: Vertex) -> RecurrentNode:
    is_batch_major, hidden_size = node.attributes.get("layout"), node.attributes.get("hidden_size")
    return RecurrentNode(
        name=node.graph.place + node.label,
        vertex=vertex,
        describe=partial(_described, node),
        x=vertex.input(0),
        x_axes="ntv" if is_batch_major else "tnv",
        y_axes="ntdv" if is_batch_major else "tdnv",
        directions=2 if node.attributes.get("direction") == "bidirectional" else 1,
        hidden_size=hidden_size if isinstance(hidden_size, int) else None,
        states=vertex.inputs[5:7],
        final_states=vertex.outputs[1:],
        lengths=vertex.input(4),
    )


def _described(node: OnnxNode) -> tuple[Spec, Weights]:
    if node.domain:
        raise ValueError(
            f"it is a {node.op_type}; load the model from before it was quantized, "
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


def _literal(value: Any) -> Edge:
    return Edge(lambda: np.array(value) if isinstance(value, list) else None)


def _fill(node: OnnxNode) -> Array | None:
    if not isinstance(value := node.attributes.get("value"), Message):
        return np.zeros(1, np.float32)
    return next(map(constants.tensor_value, value.messages(schema.AttributeField.TENSOR)), None)


def _constant(graph: OnnxGraph, name: str) -> Array | None:
    try:
        return constants.value(graph, name)
    except constants.NotConstant:
        return None
