"""Opens PyTorch's containers: the zip file, the format before 1.6, and Stable-Baselines3's zip."""

import contextlib
import functools
import io
import mmap
import zipfile
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from recurra.loading import zips
from recurra.loading.errors import blaming
from recurra.loading.named import NamedArrays
from recurra.loading.pytorch import pickles, search
from recurra.loading.pytorch.pickles import Call
from recurra.loading.pytorch.tensors import Storage
from recurra.loading.pytorch.torchscript import Program

MAX_PICKLE_BYTES = 1 << 31  # the tensors' data are not part of it
_DAMAGED = "it is a truncated or damaged PyTorch file"


@contextlib.contextmanager
def opened(path: str) -> Iterator[NamedArrays]:
    with open(path, "rb") as file:
        if file.peek(2).startswith(b"PK"):
            yield _zipped(zips.of(file))
        else:  # unlike a file, a map allocates no more than it holds for an overlong read
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
                yield _unzipped(mapped)


@contextlib.contextmanager
def opened_policy(path: str) -> Iterator[NamedArrays]:
    """The policy of a Stable-Baselines3 agent. The rest of the zip is never looked at."""
    with zips.opened(path) as archive:
        content = zips.read(archive, "policy.pth")
    file = io.BytesIO(content)
    yield _zipped(zips.of(file)) if content.startswith(b"PK") else _unzipped(file)


def _zipped(archive: zipfile.ZipFile) -> NamedArrays:
    names = set(archive.namelist())
    if not (found := [name for name in names if name.rpartition("/")[2] == "data.pkl"]):
        raise ValueError(f"{_DAMAGED}: it has no data.pkl")
    root = min(found, key=lambda name: (len(name), name)).removesuffix("data.pkl")
    order = zips.read(archive, f"{root}byteorder", 16) if f"{root}byteorder" in names else b""

    def unpickled(part: str) -> Any:
        content = functools.cache(lambda key: zips.read(archive, f"{root}{part}/{key}"))
        file = io.BytesIO(zips.read(archive, f"{root}{part}.pkl", MAX_PICKLE_BYTES))
        with blaming(_DAMAGED):
            return pickles.read(file, lambda id_: _storage(id_, content, order == b"big"))

    if f"{root}constants.pkl" not in names:
        return search.arrays_in(unpickled("data"))
    program = Program(archive, root)
    modules = search.arrays_in(unpickled("data"), program.options_of)
    return program.with_frozen_layers(modules, unpickled("constants"))


def _unzipped(file: mmap.mmap | io.BytesIO) -> NamedArrays:
    """Three pickles of versions, the content, the storages' keys, and then each storage."""
    sizes: dict[str, int] = {}  # of an element, in each storage
    places: dict[str, tuple[int, int]] = {}

    @functools.cache
    def content(key: str) -> bytes:
        file.seek(places[key][0])
        return file.read(places[key][1])

    def persistent(id_: Any) -> Any:
        if id_[0] == "module":  # a class, and its source code
            return id_[1]
        storage = _storage(id_, content, big_endian=False)
        sizes[storage.key] = np.dtype(storage.dtype).itemsize
        return storage

    with blaming(_DAMAGED):
        *_, root, keys = (pickles.read(file, persistent) for _ in range(5))
        position = file.tell()
        file.seek(0, io.SEEK_END)
        end = file.tell()
        for key in keys:
            if not isinstance(key, str) or key not in sizes:
                raise ValueError("it lists a storage that no tensor uses")
            file.seek(position)
            places[key] = position + 8, int.from_bytes(file.read(8), "little") * sizes[key]
            if (position := sum(places[key])) > end:
                raise ValueError(f"its tensors take {position:,} bytes or more, not {end:,}")
    return search.arrays_in(root)


def _storage(id_: Any, content: Callable[[str], bytes], big_endian: bool) -> Storage:
    match id_:
        case ["storage", Call() as kind, str(key), _, _, [_, int(start), _]]:
            return Storage(key, Storage.dtype_of(kind), start, content, big_endian)
        case ["storage", Call() as kind, str(key), *_]:
            return Storage(key, Storage.dtype_of(kind), 0, content, big_endian)
    raise ValueError("its pickle refers to something other than a storage")
