"""Generated functions, ready to call: from the disk cache, or else generated and compiled."""

import logging
import time
from collections.abc import Callable, Sequence
from typing import Any

import llvmlite

from recurra.jit import cache, elf, worker
from recurra.jit.flow import Module
from recurra.jit.target import Target

logger = logging.getLogger("recurra")


@worker.on_compiler_thread
def _compiler() -> Any:
    """Imports LLVM, which is slow. Neither a fork nor Ctrl-C may leave that half done."""
    from recurra.jit import compiler

    return compiler


class JitLibrary:
    """Loaded machine code. The addresses of its functions are good only while it lives."""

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
        key = cache.key(llvmlite.__version__, target, identity)
        data, how = cache.read(key), "loaded"
        if data is None:
            data, how = _compiler().compile_object(str(generate()), target), "compiled"
            cache.write(key, data)
        if elf.can_load(target):
            self._owner, addresses = elf.load(data, names)
        else:
            self._owner, addresses = _compiler().load(data, target, names)
        self.addresses = dict(zip(names, addresses, strict=True))
        logger.info("%s %s in %.0f ms", how, label, (time.perf_counter() - start) * 1e3)
