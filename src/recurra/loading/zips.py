"""Opens the zip files that NumPy, PyTorch, Stable-Baselines3 and Keras use as containers."""

import contextlib
import copy
import zipfile
from collections.abc import Iterator
from typing import IO

from recurra.base.limits import require_memory
from recurra.loading.errors import Refusal, blaming

MOST_INFLATION = 1032  # deflate's own limit
_DAMAGED = "it is a truncated or damaged zip file"
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
_ENCRYPTED = 1  # a bit of a member's flags


@contextlib.contextmanager
def opened(path: str) -> Iterator[zipfile.ZipFile]:
    with open(path, "rb") as file:
        yield of(file)


def of(file: IO[bytes]) -> zipfile.ZipFile:
    with blaming(_DAMAGED):
        return zipfile.ZipFile(file)


def read(archive: zipfile.ZipFile, name: str, limit: int | None = None) -> bytes:
    """A member's content. Its declared size is checked before any of it is unpacked."""
    with blaming(_DAMAGED):
        member = copy.copy(archive.getinfo(name))
    if member.flag_bits & _ENCRYPTED or member.compress_type not in _METHODS:
        raise Refusal(f"its member {name!r} is encrypted, or compressed by an unknown method")
    if member.header_offset + member.compress_size > archive.start_dir:
        raise ValueError(f"{_DAMAGED}: its member {name!r} is longer than the file")
    if limit is not None and member.file_size > limit:
        raise Refusal(f"its member {name!r} has {member.file_size:,} bytes; the limit is {limit:,}")
    require_memory(f"its member {name!r}", member.file_size)
    if not member.CRC:  # PyTorch can be told to compute none, and then zipfile must check none
        del member.CRC
    with blaming(_DAMAGED), archive.open(member) as file:
        return file.read(member.file_size)
