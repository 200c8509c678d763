"""Object files on disk. A cache that is damaged, full or read-only costs only a compile.

Processes share it with no lock: a file appears whole, and one that vanishes is compiled again.
A file's modification time is that of its last use.
"""

import contextlib
import functools
import hashlib
import logging
import os
import re
import sys
import tempfile
from pathlib import Path

import platformdirs

from recurra.jit.fingerprint import fingerprint

logger = logging.getLogger("recurra")
_DIGEST_BYTES = 32
_USUAL_MIB = 256
_OURS = re.compile(r"[0-9a-f]{64}\.(kernel|\w+\.partial)")  # the folder may hold others' files
_PACKAGE = sys.modules[__name__.partition(".")[0]]
_GENERATE_NOTHING = ("cli", "loading", "net", "ops", "storage", "torch", "train", "weights")
# Taken on import: after an upgrade, a running process must not file old code under new keys.
_CODE = fingerprint(_PACKAGE, _GENERATE_NOTHING)


def key(*identity: object) -> str:
    """The name of what this release of Recurra generates from `identity`."""
    return hashlib.sha256(repr((_PACKAGE.__version__, _CODE, identity)).encode()).hexdigest()


def directory() -> Path:
    chosen = os.path.expanduser(os.environ.get("RECURRA_CACHE_DIR", ""))
    return Path(chosen or platformdirs.user_cache_dir("recurra"))


def capacity() -> int:
    """In bytes."""
    text = os.environ.get("RECURRA_CACHE_MIB", "").strip() or str(_USUAL_MIB)
    if not text.isdecimal():
        raise ValueError(f"RECURRA_CACHE_MIB is {text!r}; expected a whole number of MiB")
    return int(text) << 20


def _checksum(key: str, data: bytes) -> bytes:
    return hashlib.sha256(key.encode() + data).digest()


def read(key: str) -> bytes | None:
    path = directory() / f"{key}.kernel"
    try:
        content = path.read_bytes()
    except OSError:
        return None
    if content[:_DIGEST_BYTES] != _checksum(key, data := content[_DIGEST_BYTES:]):
        logger.warning("%s is damaged; compiling it again", path)
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return data


def write(key: str, data: bytes) -> None:
    """The file gets its name only when it is complete."""
    folder, temporary, content = directory(), "", _checksum(key, data) + data
    if (room := capacity() - len(content)) < 0:
        return
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        _evict(folder, room)
        handle, temporary = tempfile.mkstemp(".partial", f"{key}.", folder)
        with os.fdopen(handle, "wb") as file:
            file.write(content)
        with contextlib.suppress(FileNotFoundError):  # another process has evicted it already
            os.replace(temporary, folder / f"{key}.kernel")
    except OSError as error:
        _warn_once(folder, error.strerror)
        with contextlib.suppress(OSError):
            os.unlink(temporary)


@functools.cache
def _warn_once(folder: Path, cause: str | None) -> None:
    logger.warning("cannot write to %s, so each process will compile anew: %s", folder, cause)


def _evict(folder: Path, room: int) -> None:
    """Keeps the most recently used files that fit in `room` bytes."""
    files = []
    for entry in os.scandir(folder):
        if _OURS.fullmatch(entry.name):
            with contextlib.suppress(OSError):
                files.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
    for _, size, path in sorted(files, reverse=True):
        if (room := room - size) < 0:
            with contextlib.suppress(OSError):
                os.unlink(path)
