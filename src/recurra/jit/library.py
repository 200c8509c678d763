"""Generated functions, ready to call: from the disk cache, or else generated and compiled."""

import hashlib
import logging
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import llvmlite

from recurra.jit import cache, elf, worker
from recurra.jit.flow import Module
from recurra.jit.target import Target

logger = logging.getLogger("recurra")


def _source_digest() -> str:
    """Covers all the source that has a say in generated code."""
    package, digest = Path(__file__).parents[1], hashlib.sha256()
    for pattern in ("base/*.py", "stack/*.py", "backends/cpu/**/*.py", "graph/*.py", "jit/*.py"):
        for path in sorted(package.glob(pattern)):
            digest.update(path.read_bytes())
    return digest.hexdigest()


# Taken on import: after an upgrade, a running process must not file old code under new keys.
_GENERATOR = _source_digest()


class Library:
    """Owns its code: the addresses are good only while it lives."""

    def __init__(
        self,
        label: str,
        identity: object,
        target: Target,
        generate: Callable[[], Module],
        names: Sequence[str],
    ) -> None:
        """`repr(identity)` must settle all that `generate` writes."""
        start = time.perf_counter()
        parts = _GENERATOR, llvmlite.__version__, target, identity
        key = hashlib.sha256(repr(parts).encode()).hexdigest()
        data, how = cache.read(key), "loaded"
        if data is None or not elf.can_load(target):
            with worker.lock:  # a child that is forked halfway could never finish the import
                from recurra.jit import compiler  # this takes longer than all else here
        if data is None:
            data, how = compiler.compile_object(str(generate()), target), "compiled"
            cache.write(key, data)
        if elf.can_load(target):
            self._owner, addresses = elf.load(data, names)
        else:
            self._owner, addresses = compiler.load(data, target, names)
        self.addresses = dict(zip(names, addresses, strict=True))
        logger.info("%s %s in %.0f ms", how, label, (time.perf_counter() - start) * 1e3)
