"""Values that a model computes from its constants alone."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple

from recurra.loading.onnx import schema
from recurra.loading.onnx.graphs import OnnxGraph, OnnxNode
from recurra.loading.onnx.wire import Message, field
from recurra.stack.schedule import Array

_RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")
_TYPE_GIVERS = {"CastLike": 1, "DequantizeLinear": 1, "Where": 1}  # other nodes: their first input


class NotConstant(ValueError):
    pass


class Recipe(NamedTuple):
    nodes: list[OnnxNode]  # in an order in which they can run
    initializers: list[Message]


def recipe(
    graph: OnnxGraph, name: str, defaults: bool = False, known: Collection[str] = ()
) -> Recipe:
    """The nodes and initializers that a value comes from, as far back as the `known` values.

    With `defaults`, initializers that a caller may override count as constants.
    """
    result, seen = Recipe([], []), set()
    pending: list[tuple[OnnxGraph, str] | OnnxNode] = [(graph, name)]
    while pending:
        if isinstance(item := pending.pop(), OnnxNode):
            result.nodes.append(item)
            continue
        if item[1] in known:
            continue
        if not (owner := item[0].owner(value := item[1])):
            raise NotConstant(f"comes from {value!r}, which is no dense tensor of the model")
        if owner.can_be_fed(value) and value not in owner.initializers:
            raise NotConstant(f"depends on the input {value!r}")
        if owner.can_be_fed(value) and not defaults:
            raise NotConstant(f"depends on {value!r}, an initializer that is listed as an input")
        if (source := owner.producers.get(value) or owner.initializers[value]) in seen:
            continue
        seen.add(source)
        if isinstance(source, Message):
            result.initializers.append(source)
        elif source.subgraphs or source.op_type.startswith(_RANDOM):
            raise NotConstant(f"comes from the {source.op_type} node {source.label!r}")
        else:
            pending += [source, *((owner, one) for one in source.inputs if one)]
    return result


def element_type(graph: OnnxGraph, name: str) -> int:
    """The ONNX type of a constant, found without computing it; 0 if it cannot be told."""
    seen = set()
    while (owner := graph.owner(name)) and (node := owner.producers.get(name)) and node not in seen:
        seen.add(node)
        if node.op_type == "Cast":
            return int(node.attributes.get("to", 0))
        if node.op_type in ("Constant", "ConstantOfShape"):
            value = node.attributes.get("value")
            tensors = (
                value.messages(schema.AttributeField.TENSOR) if isinstance(value, Message) else []
            )
            return [1, *(tensor.integer(schema.TensorField.TYPE) for tensor in tensors)][-1]
        graph, name = owner, [*node.inputs, "", ""][_TYPE_GIVERS.get(node.op_type, 0)]
    tensor = owner.initializers.get(name) if owner else None
    return tensor.integer(schema.TensorField.TYPE) if tensor else 0


def tensor_value(tensor: Message) -> Array:
    from recurra.loading.onnx.folding import parsed_tensor  # imports onnx

    try:
        return parsed_tensor(bytes(tensor))
    except Exception as error:  # onnx raises whatever NumPy or protobuf does
        raise ValueError(f"a tensor is damaged: {error}") from error


def value(graph: OnnxGraph, name: str, known: Mapping[str, Array] | None = None) -> Array:
    """A constant's value, or ValueError with the reason. `known` values replace the file's."""
    nodes, initializers = recipe(graph, name, defaults=True, known=known or ())
    body = [field(schema.GraphField.NODE, bytes(node.message)) for node in nodes]
    body += (field(schema.GraphField.INITIALIZER, bytes(tensor)) for tensor in initializers)
    opsets = graph.model.message.messages(schema.ModelField.OPSET)
    parts = [field(schema.ModelField.OPSET, bytes(opset)) for opset in opsets]
    parts.append(field(schema.ModelField.GRAPH, b"".join(body)))
    from recurra.loading.onnx.folding import folded  # imports onnx

    try:
        folder = graph.model.path and graph.model.path.parent
        return folded(b"".join(parts), folder, known or {})[name]
    except Exception as error:  # onnx raises whatever NumPy or protobuf does
        raise ValueError(f"cannot compute {name!r}: {error}") from error
