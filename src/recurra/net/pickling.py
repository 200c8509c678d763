"""Specs that another process can unpickle, whatever their cells."""

import pickle
from typing import Any

from recurra import storage
from recurra.stack.spec import Spec


def portable(spec: Spec) -> Any:
    """What to pickle in place of `spec`. A cell that cannot be imported travels as its graph."""
    try:
        importable = b"_main__" not in pickle.dumps(spec)  # __main__, or a worker's __mp_main__
    except (pickle.PicklingError, AttributeError, TypeError):
        importable = False
    return spec if importable else _Described(storage.describe(spec))


class _Described(str):
    def __reduce__(self) -> tuple[Any, ...]:
        return storage.parse, (str(self),)
