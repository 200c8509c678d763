"""Finds out whether a session's options replace an initializer. They have no way to ask."""

from typing import Any

import onnxruntime

from recurra.loading.onnx import schema
from recurra.loading.onnx.schema import GraphField, ModelField, TensorField
from recurra.loading.onnx.whole.model import WholeModel
from recurra.loading.onnx.wire import field

_MARK = b"Recurra!"
_IR_VERSION, _OPSET = 7, 13


def replaced(model: WholeModel, options: Any) -> str | None:
    """Runs a model whose outputs are stand-ins with the initializers' names, under the options."""
    names = list(dict.fromkeys(tensor.text(TensorField.NAME) for tensor in model.initializers()))
    if not names:
        return None
    mark = field(TensorField.TYPE, schema.ELEMENT_TYPES["int64"]) + field(TensorField.RAW, _MARK)
    graph = [field(GraphField.NAME, "probe")]
    for name in names:
        graph.append(field(GraphField.INITIALIZER, field(TensorField.NAME, name) + mark))
        graph.append(field(GraphField.OUTPUT, field(schema.ValueInfoField.NAME, name)))
    probe = field(ModelField.IR_VERSION, _IR_VERSION) + field(ModelField.GRAPH, b"".join(graph))
    probe += field(ModelField.OPSET, field(schema.OpsetField.VERSION, _OPSET))
    try:
        values = onnxruntime.InferenceSession(probe, options, ["CPUExecutionProvider"]).run(
            None, {}
        )
    except Exception:  # the replacement does not fit its stand-in
        return "an initializer"
    changed = (name for name, value in zip(names, values, strict=True) if value.tobytes() != _MARK)
    return next((f"the initializer {name!r}" for name in changed), None)
