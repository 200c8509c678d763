"""Writes a file so that readers, and whoever comes after a crash, find the old one or the new."""

import contextlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

FilePath = str | os.PathLike[str]


@contextlib.contextmanager
def replacing(path: FilePath) -> Iterator[BinaryIO]:
    """A file that takes the place of `path`, and its permissions, when the block ends well."""
    old = os.stat(path).st_mode if os.path.exists(path) else None
    if old is not None and not stat.S_ISREG(old):  # a pipe or a device must not be replaced
        with open(path, "wb") as file:
            yield file
        return
    target = Path(os.path.realpath(os.fsdecode(path)))  # a link keeps pointing at the file
    temporary = target.with_name(f".{target.name[:40]}.{os.urandom(4).hex()}.partial")
    try:
        with temporary.open("xb") as file:
            if old is not None:
                temporary.chmod(stat.S_IMODE(old))
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    except OSError as error:
        if error.filename != str(temporary):
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()
