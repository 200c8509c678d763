"""A model's graphs, those inside If, Loop and Scan included, and its recurrent nodes."""

from __future__ import annotations

import contextlib
import mmap
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

from recurra import ops
from recurra.base.caching import cached_property
from recurra.base.system import system
from recurra.loading.onnx import quantized, schema
from recurra.loading.onnx.schema import AttributeField
from recurra.loading.onnx.wire import Message, first_text

RECURRENT = {("", "RNN"), ("", "GRU"), ("", "LSTM"), ("com.microsoft", quantized.OP_TYPE)}
CONTROL_FLOW = ("If", "Loop", "Scan", "SequenceMap")
Source = str | bytes | os.PathLike[str]
_LOCATION = re.compile(b"\x0a\x08location")  # the key of an entry of a tensor's external data
_MAX_DEPTH = 64  # protobuf itself refuses graphs that are nested half as deep
_FIRST_OVERRIDABLE = 4  # the IR version from which an input can stand in for an initializer


class OnnxModel:
    """An ONNX model, parsed lazily. Damage raises ValueError, now or as a part is read."""

    def __init__(self, source: Source) -> None:
        self.path = None if isinstance(source, bytes) else Path(source).absolute()
        self._read(source if isinstance(source, bytes) else _mapped(Path(source)))
        functions = self.message.messages(schema.ModelField.FUNCTION)
        bodies = (OnnxGraph(self, body, schema.FunctionField.NODE) for body in functions)
        if any(node.is_recurrent for body in bodies for node in body.walk()):
            from onnx import inliner, load_from_string

            inlined = inliner.inline_local_functions(load_from_string(bytes(self.message)))
            self._read(inlined.SerializeToString())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Lets go of the file now: graphs and nodes refer to each other, so they linger."""
        self.message.data.release()

    def _read(self, data: bytes | mmap.mmap) -> None:
        self.message = Message(memoryview(data))
        if len(graphs := self.message.messages(schema.ModelField.GRAPH)) != 1:
            raise ValueError(f"it is not an ONNX model: it has {len(graphs)} main graphs")
        self.graph = OnnxGraph(self, graphs[0])

    @cached_property
    def opset(self) -> int | None:
        """The version of ONNX's own operators."""
        opsets = self.message.messages(schema.ModelField.OPSET)
        own = (one for one in opsets if one.text(schema.OpsetField.DOMAIN) in ("", "ai.onnx"))
        return next((one.integer(schema.OpsetField.VERSION) for one in own), None)

    @cached_property
    def recurrent_nodes(self) -> list[OnnxNode]:
        return [node for node in self.graph.walk() if node.is_recurrent]

    @cached_property
    def has_external_data(self) -> bool:
        """Whether any tensor is external. Nodes are only searched, so a yes may be false."""
        tensors = self.graph.initializers.values()
        return any(tensor.integer(schema.TensorField.LOCATION) for tensor in tensors) or any(
            _LOCATION.search(message.data, message.start, message.stop)
            for message in (node.message for node in self.graph.nodes)
        )

    def external_files(self) -> set[Path]:
        """The files of external data. They are found by a search, so there may be too many."""
        data, files = self.message.data, set()
        for key in _LOCATION.finditer(data):
            with contextlib.suppress(ValueError):
                name = first_text(data, key.end())
                files.add((self.path.parent if self.path else Path()) / name)
        return files


class OnnxGraph:
    """A graph or subgraph. `place` is its path, as in "If_0/then_branch/", or "" for the main."""

    def __init__(
        self,
        model: OnnxModel,
        message: Message,
        node_field: int = schema.GraphField.NODE,
        outer: OnnxGraph | None = None,
        place: str = "",
    ) -> None:
        self.model, self.message, self.outer, self.place = model, message, outer, place
        self.depth: int = outer.depth + 1 if outer else 0
        if self.depth > _MAX_DEPTH:
            raise ValueError(f"its graphs are nested more than {_MAX_DEPTH} deep")
        self.nodes = [OnnxNode(self, node) for node in message.messages(node_field)]

    @cached_property
    def inputs(self) -> list[str]:
        return self._names(schema.GraphField.INPUT)

    @cached_property
    def outputs(self) -> list[str]:
        return self._names(schema.GraphField.OUTPUT)

    def _names(self, field: int) -> list[str]:
        return [info.text(schema.ValueInfoField.NAME) for info in self.message.messages(field)]

    @cached_property
    def initializers(self) -> dict[str, Message]:
        tensors = self.message.messages(schema.GraphField.INITIALIZER)
        return {tensor.text(schema.TensorField.NAME): tensor for tensor in tensors}

    @cached_property
    def shapes(self) -> dict[str, list[int | str]]:
        """Those that the file declares. An open size is given by its name, which may be ""."""
        shapes = {}
        for number in (
            schema.GraphField.VALUE_INFO,
            schema.GraphField.OUTPUT,
            schema.GraphField.INPUT,
        ):
            for info in self.message.messages(number):
                found = [info]
                for step in schema.ValueInfoField.DIMENSIONS:
                    found = [inner for outer in found for inner in outer.messages(step)]
                if found:
                    shapes[info.text(schema.ValueInfoField.NAME)] = [
                        max(one.integer(schema.DimensionField.SIZE), 0)
                        or one.text(schema.DimensionField.NAME).strip("?")
                        for one in found
                    ]
        return shapes

    @cached_property
    def producers(self) -> dict[str, OnnxNode]:
        return {name: node for node in self.nodes for name in node.outputs if name}

    def walk(self) -> Iterator[OnnxNode]:
        for node in self.nodes:
            yield node
            for graph in node.subgraphs:
                yield from graph.walk()

    def owner(self, name: str) -> OnnxGraph | None:
        """This graph or the nearest around it that defines a value."""
        if name in self.producers or name in self.initializers or name in self.inputs:
            return self
        return self.outer.owner(name) if self.outer else None

    def can_be_fed(self, name: str) -> bool:
        version = self.model.message.integer(schema.ModelField.IR_VERSION)
        fixed = name in self.initializers and version < _FIRST_OVERRIDABLE and not self.outer
        return name in self.inputs and not fixed


class OnnxNode:
    """A node of a graph. An absent optional input or output has the name ""."""

    def __init__(self, graph: OnnxGraph, message: Message) -> None:
        self.graph, self.message = graph, message
        self.op_type = message.text(schema.NodeField.OP_TYPE)

    @property
    def name(self) -> str:
        return self.message.text(schema.NodeField.NAME)

    @property
    def label(self) -> str:
        """Its name, or for want of one its first output's."""
        return self.name or next(filter(None, self.outputs), self.op_type)

    @property
    def domain(self) -> str:
        domain = self.message.text(schema.NodeField.DOMAIN)
        return "" if domain == "ai.onnx" else domain

    @property
    def is_recurrent(self) -> bool:
        return self.op_type.endswith(("RNN", "GRU", "LSTM")) and (
            (self.domain, self.op_type) in RECURRENT
        )

    @property
    def inputs(self) -> list[str]:
        return self.message.texts(schema.NodeField.INPUT)

    @property
    def outputs(self) -> list[str]:
        return self.message.texts(schema.NodeField.OUTPUT)

    @cached_property
    def _attributes(self) -> list[Message]:
        return self.message.messages(schema.NodeField.ATTRIBUTE)

    @cached_property
    def attributes(self) -> dict[str, Any]:
        """Numbers, strings and lists of them; anything else is left as its `Message`."""
        return {a.text(AttributeField.NAME): _value(a) for a in self._attributes}

    @cached_property
    def operator(self) -> ops.Node:
        """What a recurrent node means. A quantized LSTM has the attributes of a plain one."""
        op_type = "LSTM" if self.op_type == quantized.OP_TYPE else self.op_type
        return ops.find("", op_type, self.graph.model.opset or None).node(**self.attributes)

    def named_inputs(self) -> dict[str, str]:
        """A recurrent node's inputs, by the operator's names for them."""
        further = quantized.INPUTS if self.op_type == quantized.OP_TYPE else ()
        named = _named("inputs", self.operator.inputs, self.inputs, further)
        if missing := [port for port in ("X", "W", "R", *further) if port not in named]:
            raise ValueError(f"the node lacks its input {missing[0]}")
        return named

    def named_outputs(self) -> dict[str, str]:
        return _named("outputs", self.operator.outputs, self.outputs)

    @cached_property
    def subgraphs(self) -> list[OnnxGraph]:
        outer = self.graph
        return [
            OnnxGraph(outer.model, body, outer=outer, place=f"{outer.place}{self.label}/{name}/")
            for attribute in (self._attributes if self.op_type in CONTROL_FLOW else ())
            for body in attribute.messages(AttributeField.GRAPH)
            for name in [attribute.text(AttributeField.NAME)]
        ]


def _named(
    kind: str, ports: Sequence[ops.Port], values: list[str], further: Sequence[str] = ()
) -> dict[str, str]:
    if len(values) > len(names := [*(port.name for port in ports), *further]):
        raise ValueError(f"the node has {len(values)} {kind}; expected at most {len(names)}")
    return {name: value for name, value in zip(names, values, strict=False) if value}


def _value(attribute: Message) -> Any:
    match number := attribute.integer(AttributeField.TYPE) + 1:
        case AttributeField.FLOAT:
            return [0.0, *attribute.floats(number)][-1]
        case AttributeField.INTEGER:
            return attribute.integer(number)
        case AttributeField.TEXT:
            return attribute.text(number)
        case AttributeField.FLOATS:
            return attribute.floats(number)
        case AttributeField.INTEGERS:
            return attribute.integers(number)
        case AttributeField.TEXTS:
            return attribute.texts(number)
    return attribute


def _mapped(path: Path) -> bytes | mmap.mmap:
    """Views of a mapping linger, which must not keep the user from saving the model again."""
    with path.open("rb") as file:
        if system.locks_mapped_files or not os.fstat(file.fileno()).st_size:  # empty, or a pipe
            return file.read()
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
