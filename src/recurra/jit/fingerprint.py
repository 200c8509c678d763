"""A digest of a package's code, so that no release runs what another has compiled.

It goes through the import system, and so works alike for folders, zips and frozen applications,
with source or with only bytecode.
"""

import contextlib
import hashlib
import logging
import marshal
import os
import pkgutil
from collections.abc import Container, Iterator
from types import ModuleType
from typing import Any

logger = logging.getLogger("recurra")


def fingerprint(package: ModuleType, skipped: Container[str] = ()) -> str:
    """Of all modules below `package`, but those in the subpackages `skipped`. None is imported.

    If the code cannot be read, it is random: each process then compiles for itself.
    """

    def modules(folder: str, prefix: str) -> Iterator[tuple[str, bytes]]:
        for finder, leaf, is_package in pkgutil.iter_modules([folder]):
            name, path = prefix + leaf, os.path.join(folder, leaf)
            if name not in skipped:
                stem = os.path.join(path, "__init__") if is_package else path
                code = _code(package.__loader__, finder, f"{package.__name__}.{name}", stem)
                yield name, hashlib.sha256(code).digest()
                yield from modules(path, f"{name}.") if is_package else ()

    digests = []
    with contextlib.suppress(AttributeError, ImportError, OSError, TypeError):
        digests = [digest for folder in package.__path__ for digest in modules(folder, "")]
    if not digests:
        logger.warning("cannot read Recurra's own code, so each process will compile anew")
        return os.urandom(32).hex()
    return hashlib.sha256(repr(digests).encode()).hexdigest()


def _code(loader: Any, finder: Any, name: str, stem: str) -> bytes:
    """A file's bytes where there is one, since asking a loader for code may compile it."""
    for suffix in ".py", ".pyc":
        with contextlib.suppress(AttributeError, OSError):
            return bytes(loader.get_data(stem + suffix))
    if (code := finder.find_spec(name).loader.get_code(name)) is None:
        raise ImportError(f"{name} has no Python code")
    return marshal.dumps(code, 2)  # later versions depend on reference counts
