"""Reads .npy and .npz files, with no pickle, after checking their declared sizes."""

import contextlib
import math
import os
import zipfile
from collections.abc import Iterator, Mapping
from typing import IO

import numpy as np
from numpy.lib import format as npy

from recurra.base.limits import require_memory
from recurra.loading import zips
from recurra.loading.errors import blaming
from recurra.stack.schedule import Array
from recurra.storage.atomic import FilePath


def read_npy(path: FilePath) -> Array:
    with open(path, "rb") as file, blaming(f"cannot read {os.fspath(path)} as a .npy file"):
        if file.peek(1)[:1] != npy.MAGIC_PREFIX[:1]:
            raise ValueError(
                "it is in another format. Arrays are taken only as NumPy .npy files, "
                "which numpy.save writes; a CSV can be read with numpy.loadtxt and saved so"
            )
        return _array(file, os.fstat(file.fileno()).st_size)


@contextlib.contextmanager
def opened(path: FilePath) -> Iterator[Mapping[str, Array]]:
    with open(path, "rb") as file:
        if file.read(2) != b"PK":
            raise ValueError("it is not a NumPy .npz file, such as numpy.savez writes")
    with zips.opened(os.fspath(path)) as archive:
        yield _Members(archive)


class _Members(Mapping[str, Array]):
    def __init__(self, archive: zipfile.ZipFile) -> None:
        members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
        if not members:
            raise ValueError(
                f"it is a zip file with no arrays: it holds {archive.namelist()[:4]}. "
                "If a model is among those, unpack it first"
            )
        self._archive, self._members = archive, {m.filename[:-4]: m for m in members}
        self._room = zips.MOST_INFLATION * os.path.getsize(archive.filename or "")

    def __getitem__(self, name: str) -> Array:
        member = self._members[name]
        with blaming(f"its array {name!r} cannot be read"), self._archive.open(member) as file:
            return _array(file, min(member.file_size, self._room))

    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    def __len__(self) -> int:
        return len(self._members)


def _array(file: IO[bytes], size: int) -> Array:
    first = npy.read_magic(file) == (1, 0)
    shape, _, dtype = (npy.read_array_header_1_0 if first else npy.read_array_header_2_0)(file)
    if dtype.kind not in "biuf":
        raise ValueError(f"it has dtype {dtype}; expected real numbers")
    if (declared := math.prod(shape) * dtype.itemsize) > (held := size - file.tell()):
        raise ValueError(f"it is truncated: shape {shape} takes {declared:,} bytes, not {held:,}")
    require_memory(f"an array of shape {shape}", declared)
    file.seek(0)
    return np.asarray(npy.read_array(file, allow_pickle=False), dtype.newbyteorder("="))
