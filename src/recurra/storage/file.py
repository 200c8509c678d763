"""Writes a saved net: its weights, with its spec and a checksum in the metadata."""

import json
import os
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from recurra.stack import weight_dtypes
from recurra.stack.spec import Spec, plain_trace
from recurra.storage.atomic import FilePath, write_files
from recurra.storage.description import describe

KEY = "recurra"  # the only entry of the metadata, which would otherwise come in a random order
CHECKSUM = "crc32"  # a key of that entry; absent from early files, and ignored by early readers
MAX_ARRAYS = 1 << 16


def save(path: FilePath, spec: Spec, weights: Mapping[str, NDArray[Any]]) -> None:
    if os.fsdecode(path).lower().endswith(".onnx"):
        raise ValueError(
            "save writes a safetensors file; for ONNX use recurra.onnx.save(net, path)"
        )
    check_count(spec)
    arrays = {
        name: np.ascontiguousarray(a) for name, a in weight_dtypes.stored(spec, weights).items()
    }
    description = json.loads(describe(spec))
    description[CHECKSUM] = checksum(description, arrays)
    metadata = {KEY: json.dumps(description, separators=(",", ":"))}
    write_files([(path, safetensors.numpy.save(arrays, metadata))])


def checksum(description: Mapping[str, Any], arrays: Mapping[str, NDArray[Any]]) -> str:
    """CRC-32 of the description, without its own checksum, and of the arrays in order of name."""
    described = {key: value for key, value in description.items() if key != CHECKSUM}
    crc = zlib.crc32(json.dumps(described, sort_keys=True, separators=(",", ":")).encode())
    for name in sorted(arrays):
        crc = zlib.crc32(arrays[name].reshape(-1).view(np.uint8).data, crc)
    return f"{crc:08x}"


def check_count(spec: Spec) -> None:
    """Bounds the number of weights. It counts from the last layer, so as not to list them all."""
    each = len(plain_trace(spec, spec.num_layers - 1).parameters)
    if (count := each * spec.num_layers * spec.directions) > MAX_ARRAYS:
        raise ValueError(f"the spec has {count:,} weights, and a file's limit is {MAX_ARRAYS:,}")
