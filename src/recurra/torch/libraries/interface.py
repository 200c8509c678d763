"""What a library's module provides, and what those modules share."""

import inspect
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol

from recurra.torch.execution.description import Forced


class CannotReplace(Exception):
    """A part stays as it is. The message is the reason, and follows "left ..., as"."""


class Asked(NamedTuple):
    """The keywords of `accelerate`. None keeps what an earlier call chose."""

    backend: str | None
    algorithm: str | None

    def over(self, earlier: Forced) -> Forced:
        return self.backend or earlier[0], self.algorithm or earlier[1]


class Library(Protocol):
    """It never imports its library, and changes no object but the part that it is given."""

    def owns(self, part: object) -> bool:
        """Whether this is one of the library's models, or a piece of one."""

    def children(self, part: Any) -> Iterable[tuple[str, object]]:
        """What a part that it owns holds directly, by name."""

    def is_recurrent(self, part: object) -> bool:
        """Whether this is a part to accelerate, or to give a reason for leaving."""

    def accelerate(self, part: Any, asked: Asked) -> bool:
        """False if the part ran on Recurra already. May raise `CannotReplace`."""

    def restore(self, part: Any) -> bool:
        """False if the part was the library's own already. May raise `CannotReplace`."""


def loaded_class(path: str) -> Any:
    """The class of that dotted name, with no import. If it is not loaded, `()`: no instances."""
    module, _, name = path.rpartition(".")
    return getattr(sys.modules.get(module), name, ())


def function_of(method: object) -> object:
    """What a bound method was in its class; None for any other callable."""
    return getattr(method, "__func__", None)


def check_hook(kind: type, hook: str, parameters: str) -> None:
    """Refuses a version of a library in which the method that we replace has other parameters."""
    method = getattr(kind, hook, None)
    if not callable(method) or list(inspect.signature(method).parameters) != parameters.split(", "):
        raise CannotReplace(f"this version of its library has no {hook}({parameters})")
