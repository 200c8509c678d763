"""An HDF5 file's datasets and attributes, through h5py. Nothing outside the file is followed."""

import contextlib
import functools
import itertools
import math
import mmap
import struct
from collections.abc import Callable, Iterator
from typing import IO, Any

import h5py
import numpy as np

from recurra.base.checks import Array
from recurra.base.limits import dtype_named, require_memory
from recurra.loading.errors import Refusal, blaming
from recurra.loading.zips import MOST_INFLATION

MAX_OBJECTS = 1 << 16  # groups and datasets
_DAMAGED = "it is a truncated or damaged HDF5 file"
_HEAP = b"GCOL\x01\0\0\0"  # starts a global heap, which holds strings. Its size follows
_HEAP_OBJECT = struct.Struct("<H6xQ")  # an index, and a size. The heap's own header is as long


class Hdf5File:
    def __init__(self, file: Any, size: int) -> None:
        self._size = size
        self._groups = {"": file}
        self.datasets: dict[str, Callable[[], Array]] = {}
        names: list[str | bytes] = []

        def note(name: str | bytes) -> bool | None:
            names.append(name)
            return len(names) > MAX_OBJECTS or None

        with blaming(_DAMAGED):
            if file.visit(note):  # it takes no soft or external link
                raise Refusal(f"it has over {MAX_OBJECTS:,} groups and datasets")
            for name in names:
                # On Windows, some versions of Keras joined names with backslashes.
                path = _text(name).replace("\\", "/")
                if isinstance(found := file[name], h5py.Group):
                    self._groups[path] = found
                elif isinstance(found, h5py.Dataset):
                    self.datasets[path] = functools.partial(self._array, path, found)

    def text(self, group: str, attribute: str) -> str | None:
        value = self._attribute(group, attribute)
        return _text(value) if isinstance(value, str | bytes) else None

    def names(self, group: str, attribute: str) -> list[str]:
        """A list of strings. Keras parts a long one among attributes that it numbers."""
        numbered = (self._attribute(group, f"{attribute}{k}") for k in itertools.count())
        parts = itertools.takewhile(lambda part: part is not None, numbered)
        return [
            _text(name)
            for part in (self._attribute(group, attribute), *parts)
            for name in np.ravel(part)
            if isinstance(name, str | bytes)
        ]

    def _attribute(self, group: str, attribute: str) -> Any:
        with blaming(_DAMAGED):
            return self._groups[group].attrs.get(attribute) if group in self._groups else None

    def _array(self, name: str, dataset: Any) -> Array:
        with blaming(f"its dataset {name!r} is truncated or damaged"):
            if dataset.external or dataset.is_virtual:
                raise Refusal(f"its dataset {name!r} lies in other files, which are not opened")
            dtype = dataset.dtype
            is_bfloat16 = dtype == np.dtype("V2")  # HDF5 has no such type, so Keras stores bytes
            if dtype.kind != "f" and not is_bfloat16:
                raise Refusal(
                    f"its dataset {name!r} has type {dtype}; expected floating-point data"
                )
            size = math.prod(dataset.shape) * dtype.itemsize
            if size > self._size * (MOST_INFLATION if dataset.compression else 1):
                raise ValueError(f"it declares {size:,} bytes, more than the file can hold")
            require_memory(f"the dataset {name!r}", size)
            array = np.asarray(dataset[()])
        if is_bfloat16:
            return array.view(dtype_named("bfloat16")).astype(np.float32)
        return np.asarray(array, dtype.newbyteorder("="))


@contextlib.contextmanager
def opened(file: IO[bytes], content: bytes | mmap.mmap) -> Iterator[Hdf5File]:
    with blaming(_DAMAGED):
        _check_heaps(content)
        handle = h5py.File(file, "r")
    with handle:
        yield Hdf5File(handle, len(content))


def _check_heaps(content: bytes | mmap.mmap) -> None:
    """With one wrong size in a heap, HDF5 steps through it for ever, and ignores Ctrl-C."""
    header, end = _HEAP_OBJECT.size, 0
    while (start := content.find(_HEAP, end)) >= 0:
        position = start + header
        end = max(position, start + _HEAP_OBJECT.unpack_from(content, start)[1])
        if end > len(content):  # HDF5 refuses this itself, if it is a heap at all
            end = position
        while position + header <= end:
            index, size = _HEAP_OBJECT.unpack_from(content, position)
            step = header + (size + 7) // 8 * 8 if index else size  # index 0 is the free space
            if not header <= step <= end - position:
                raise ValueError(f"its heap has an impossible size at byte {position:,}")
            position += step


def _text(value: str | bytes) -> str:
    return value if isinstance(value, str) else value.decode(errors="replace")
