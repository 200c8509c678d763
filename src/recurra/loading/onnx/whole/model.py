"""`WholeModel`: a small ONNX model with all its data in memory, and the limits on its size."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from recurra.base.checks import Array
from recurra.base.limits import dtype_named
from recurra.loading.onnx import schema
from recurra.loading.onnx.graphs import OnnxModel
from recurra.loading.onnx.schema import TensorField
from recurra.loading.onnx.whole.tensor import MAX_NODES, NotCompilable
from recurra.loading.onnx.wire import Message

MAX_BYTES = 16 << 20  # of the file and its external data
_FIRST_OPSET = 7  # before it, broadcasting was an attribute


class Declared(NamedTuple):
    """An input as the file declares it."""

    dtype: np.dtype[Any] | None  # None: it is not a tensor of numbers
    shape: list[int | str] | None  # an open size is given by its name, which may be ""


class WholeModel:
    """It copies what it needs, so the model's files may change. It may raise NotCompilable."""

    def __init__(self, source: OnnxModel) -> None:
        _check_bytes(size := len(source.message.data))
        self._folder = source.path.parent if source.path else None
        data = source.message.data.obj
        data = data if isinstance(data, bytes) else bytes(source.message)
        if source.message.messages(schema.ModelField.FUNCTION):
            from onnx import inliner, load_from_string

            data = inliner.inline_local_functions(load_from_string(data)).SerializeToString()
        self.source = model = OnnxModel(data)
        self.graph, self.opset = model.graph, model.opset or 0
        if self.opset < _FIRST_OPSET:
            raise NotCompilable(f"its opset is {self.opset}, and the first known is {_FIRST_OPSET}")
        if sum(node.op_type != "Constant" for node in self.graph.nodes) > MAX_NODES:
            raise NotCompilable(f"it has more than {MAX_NODES:,} nodes")
        self._external: dict[int, bytes] = {}  # by where the tensor starts in the model
        for tensor in self.initializers() if source.has_external_data else ():
            if tensor.integer(TensorField.LOCATION):
                _check_bytes(size := size + _byte_count(tensor))
                self._external[tensor.start] = self._read(tensor)

    def initializers(self) -> list[Message]:
        """Those of all its graphs."""
        graphs = [self.graph, *(graph for node in self.graph.walk() for graph in node.subgraphs)]
        return [tensor for graph in graphs for tensor in graph.initializers.values()]

    def inputs(self) -> dict[str, Declared]:
        """Those that a call must give."""
        result = {}
        for info in self.graph.message.messages(schema.GraphField.INPUT):
            name, path = info.text(schema.ValueInfoField.NAME), schema.ValueInfoField.DIMENSIONS
            types = [inner for outer in info.messages(path[0]) for inner in outer.messages(path[1])]
            kind = schema.DTYPES.get(types[0].integer(schema.ELEMENT_TYPE_FIELD)) if types else None
            shape = (
                self.graph.shapes.get(name, []) if types and types[0].messages(path[2]) else None
            )
            if name not in self.graph.initializers:
                result[name] = Declared(dtype_named(kind) if kind else None, shape)
        return result

    def array(self, tensor: Message) -> Array:
        dtype, shape = _dtype(tensor), tensor.integers(TensorField.DIMENSIONS)
        if tensor.integer(TensorField.LOCATION):
            if tensor.start not in self._external:
                raise ValueError("an attribute has external data")
            return np.frombuffer(self._external[tensor.start], dtype).reshape(shape)
        packed = {"float32": TensorField.FLOATS, "float64": TensorField.DOUBLES}.get(dtype.name)
        if parts := tensor.messages(TensorField.RAW) or tensor.messages(packed or TensorField.RAW):
            return np.frombuffer(b"".join(map(bytes, parts)), dtype).reshape(shape)
        numbers = [*tensor.integers(TensorField.INT32S), *tensor.integers(TensorField.INT64S)]
        return np.array(numbers, np.int64).astype(f"u{dtype.itemsize}").view(dtype).reshape(shape)

    def _read(self, tensor: Message) -> bytes:
        entries = {
            entry.text(schema.EntryField.KEY): entry.text(schema.EntryField.VALUE)
            for entry in tensor.messages(TensorField.EXTERNAL_DATA)
        }
        location = Path(entries.get("location", ""))
        if not self._folder or location.is_absolute() or ".." in location.parts:
            raise NotCompilable("its external data is not in a folder with the model's file")
        try:
            with (self._folder / location).open("rb") as file:
                file.seek(int(entries.get("offset", 0)))
                return file.read(_byte_count(tensor))
        except (OSError, ValueError) as error:
            raise NotCompilable(f"its external data cannot be read: {error}") from None


def _check_bytes(size: int) -> None:
    if size > MAX_BYTES:
        raise NotCompilable(f"it is larger than {MAX_BYTES >> 20} MiB")


def _dtype(tensor: Message) -> np.dtype[Any]:
    if (number := tensor.integer(TensorField.TYPE)) not in schema.DTYPES:
        raise NotCompilable(f"it has a tensor of the ONNX type {number}")
    return dtype_named(schema.DTYPES[number])


def _byte_count(tensor: Message) -> int:
    return abs(math.prod(tensor.integers(TensorField.DIMENSIONS))) * _dtype(tensor).itemsize
