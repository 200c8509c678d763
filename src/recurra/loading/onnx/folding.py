"""Runs a model that has no inputs, with the `onnx` package's own operators."""

import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from recurra.base.limits import require_memory
from recurra.stack.schedule import Array

_LARGEST_SHAPE = 64  # elements of an input whose values may decide a result's shape


def parsed_tensor(data: bytes) -> Array:
    return numpy_helper.to_array(onnx.load_tensor_from_string(data))


def folded(data: bytes, folder: Path | None, known: Mapping[str, Array]) -> dict[str, Array]:
    """Every value in the model. A few bytes can declare a huge one, so sizes are checked first."""
    model = onnx.load_from_string(data)
    onnx.load_external_data_for_model(model, str(folder or "."))
    values = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    values |= known
    opsets = {
        "" if one.domain == "ai.onnx" else one.domain: one.version for one in model.opset_import
    }
    for node in model.graph.node:
        from onnx.reference import ReferenceEvaluator  # slow to import, and seldom needed

        inputs = {name: values[name] for name in node.input if name}
        held = sum(array.nbytes for array in values.values())
        require_memory(f"its {node.op_type} node", held + _result_bytes(node, inputs, opsets))
        results = ReferenceEvaluator(node, opsets).run(None, inputs)
        values.update(zip(node.output, map(np.asarray, results), strict=True))
    return values


def _result_bytes(node: onnx.NodeProto, inputs: dict[str, Array], opsets: dict[str, int]) -> int:
    types = {
        name: helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
        for name, a in inputs.items()
    }
    small = {n: numpy_helper.from_array(a) for n, a in inputs.items() if a.size <= _LARGEST_SHAPE}
    definition = onnx.defs.get_schema(node.op_type, opsets[node.domain], node.domain)
    inferred = onnx.shape_inference.infer_node_outputs(definition, node, types, small)
    return sum(
        math.prod(max(size.dim_value, 1) for size in tensor.shape.dim)
        * helper.tensor_dtype_to_np_dtype(tensor.elem_type).itemsize
        for tensor in (one.tensor_type for one in inferred.values())
        if tensor.elem_type
    )
