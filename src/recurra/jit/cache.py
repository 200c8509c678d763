"""Object files on disk. A cache that is damaged, full or read-only costs only a compile."""

import contextlib
import hashlib
import logging
import os
import tempfile
from pathlib import Path

import platformdirs

logger = logging.getLogger("recurra")
_DIGEST_BYTES = 32


def directory() -> Path:
    return Path(os.environ.get("RECURRA_CACHE_DIR") or platformdirs.user_cache_dir("recurra"))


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
    return data


def write(key: str, data: bytes) -> None:
    """Readers see the whole file or none, since it gets its name only when it is complete."""
    folder, temporary = directory(), ""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        handle, temporary = tempfile.mkstemp(".partial", dir=folder)
        with os.fdopen(handle, "wb") as file:
            file.write(_checksum(key, data) + data)
        os.replace(temporary, folder / f"{key}.kernel")
    except OSError as error:
        logger.warning("cannot write to %s, so each process will compile anew: %s", folder, error)
        with contextlib.suppress(OSError):
            os.unlink(temporary)
