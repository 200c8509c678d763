"""Reads safetensors files: arrays by name, each when it is asked for, or a saved net."""

import contextlib
import json
import math
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from recurra.base.checks import Weights, check_names
from recurra.base.limits import dtype_named, require_memory
from recurra.stack import weight_dtypes
from recurra.stack.spec import Spec
from recurra.storage import parse
from recurra.storage.atomic import FilePath
from recurra.storage.file import CHECKSUM, KEY, check_count, checksum

_DTYPES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "I8": "int8",
    "I16": "int16",
}


class SafetensorsFile(Mapping[str, NDArray[Any]]):
    """An open file. The library has checked that the declared arrays cover it exactly."""

    def __init__(self, path: FilePath) -> None:
        reader: Any = safe_open  # it has no annotations
        try:
            self._file = reader(os.fspath(path), "numpy")
        except SafetensorError as error:
            raise ValueError(_diagnosis(path, error)) from None
        self._names = dict.fromkeys(self._file.keys())
        self.metadata: Mapping[str, str] = self._file.metadata() or {}

    @property
    def is_saved_net(self) -> bool:
        return KEY in self.metadata

    def saved_net(self) -> tuple[Spec, Weights]:
        """What `Net.save` wrote. No array is read until every name, shape and dtype is checked."""
        spec = parse(self.metadata[KEY])
        check_count(spec)
        expected = weight_dtypes.stored_shapes(spec)
        check_names("its arrays contradict its spec", self, expected, expected)
        for name, (shape, dtype) in expected.items():
            if (found := self.declared(name)) != (tuple(shape), np.dtype(dtype)):
                raise ValueError(
                    f"its arrays contradict its spec: {name} is {found[1]} of shape {found[0]}; "
                    f"expected {np.dtype(dtype)} of shape {shape}"
                )
        count = sum(math.prod(parameter.shape) for parameter in spec.parameters.values())
        require_memory("the weights, with their copies,", 3 * count * np.dtype(np.float32).itemsize)
        arrays = {name: self[name] for name in expected}
        description = json.loads(self.metadata[KEY])
        if CHECKSUM in description and description[CHECKSUM] != checksum(description, arrays):
            raise ValueError("it is damaged: its weights and spec do not match its checksum")
        return spec, weight_dtypes.restored(spec, arrays)

    def declared(self, name: str) -> tuple[tuple[int, ...], np.dtype[Any]]:
        entry = self._file.get_slice(name)
        if (code := entry.get_dtype()) not in _DTYPES:
            raise ValueError(f"the array {name!r} has type {code}, which is no type for weights")
        return tuple(entry.get_shape()), dtype_named(_DTYPES[code])

    def __getitem__(self, name: str) -> NDArray[Any]:
        if name not in self._names:
            raise KeyError(name)
        shape, dtype = self.declared(name)
        require_memory(f"the array {name!r}", math.prod(shape) * dtype.itemsize)
        array: NDArray[Any] = self._file.get_tensor(name)
        return array

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


@contextlib.contextmanager
def opened(path: FilePath) -> Iterator[SafetensorsFile]:
    with (tensors := SafetensorsFile(path))._file:
        yield tensors


def _diagnosis(path: FilePath, error: SafetensorError) -> str:
    size = os.path.getsize(path)
    with open(path, "rb") as file:
        header = 8 + int.from_bytes(file.read(8), "little")
    if header > size:
        return f"it is truncated: its header alone takes {header:,} bytes, and it has {size:,}"
    if "incomplete" in str(error).lower():
        return f"it is truncated, or has bytes added: its header does not declare {size:,} bytes"
    return f"its safetensors header is damaged ({error})"
