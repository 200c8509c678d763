"""Keeps the module paths that old pickles name importable.

A pickle finds its classes and functions by module and name. Each row maps a module of an earlier
release to the one that holds its members today.
"""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any

MOVED = {
    "recurra.backend": "recurra.backends.interface",
    "recurra.convert": "recurra.loading.modules",
    "recurra.rnn": "recurra.net.net",
    "recurra.seqdata": "recurra.net.seqdata",
    "recurra.spec": "recurra.stack.spec",
    "recurra.storage.graphs": "recurra.graph.stored",
    "recurra.stream": "recurra.net.stream",
    "recurra.threads": "recurra.base.threads",
    "recurra.torch.checks": "recurra.torch.execution.errors",
}


class _Alias(ModuleType):
    """Stands in for a moved module, and imports it only when a member is asked for."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # tools that walk sys.modules must not trigger an import
            raise AttributeError(name)
        return getattr(import_module(MOVED[self.__name__]), name)


def register() -> None:
    sys.modules.update({name: _Alias(name) for name in MOVED})
