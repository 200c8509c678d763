"""Saves a spec and its weights, and reads them back once the two are seen to agree."""

import math
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from recurra.base.checks import check_names
from recurra.base.limits import require_memory
from recurra.stack import weight_dtypes
from recurra.stack.spec import Spec, plain_trace
from recurra.storage.atomic import FilePath, replacing
from recurra.storage.description import describe, parse
from recurra.storage.tensors import Tensors

KEY = "recurra"  # the only entry of the metadata, which would otherwise come in a random order
MAX_ARRAYS = 1 << 16


def save(path: FilePath, spec: Spec, weights: Mapping[str, NDArray[Any]]) -> None:
    if os.fsdecode(path).lower().endswith(".onnx"):
        raise ValueError(
            "save writes a safetensors file; for ONNX use recurra.onnx.save(net, path)"
        )
    _check_count(spec)
    arrays = {
        name: np.ascontiguousarray(a) for name, a in weight_dtypes.stored(spec, weights).items()
    }
    content = safetensors.numpy.save(arrays, {KEY: describe(spec)})
    with replacing(path) as file:
        file.write(content)


def read(tensors: Tensors) -> tuple[Spec, dict[str, NDArray[Any]]]:
    """No array is read until every name, shape and dtype has been checked."""
    spec = parse(tensors.metadata[KEY])
    _check_count(spec)
    expected = weight_dtypes.stored_shapes(spec)
    check_names("its arrays contradict its spec", tensors, expected, expected)
    for name, (shape, dtype) in expected.items():
        if (found := tensors.declared(name)) != (tuple(shape), np.dtype(dtype)):
            raise ValueError(
                f"its arrays contradict its spec: {name} is {found[1]} of shape {found[0]}; "
                f"expected {np.dtype(dtype)} of shape {shape}"
            )
    count = sum(math.prod(parameter.shape) for parameter in spec.parameters.values())
    require_memory("the weights, with their copies,", 3 * count * np.dtype(np.float32).itemsize)
    return spec, weight_dtypes.restored(spec, {name: tensors[name] for name in expected})


def _check_count(spec: Spec) -> None:
    """Asks only the last layer, as listing every weight is the work that has to be bounded."""
    each = len(plain_trace(spec, spec.num_layers - 1).parameters)
    if (count := each * spec.num_layers * spec.directions) > MAX_ARRAYS:
        raise ValueError(f"the spec has {count:,} weights, and a file's limit is {MAX_ARRAYS:,}")
