"""`accelerate` and `restore`: they walk a model, and hand each part to its library's row."""

import logging
import warnings
from collections.abc import Iterator
from typing import Any, TypeVar

from recurra.torch.execution.description import forced
from recurra.torch.libraries import LIBRARIES, Library, torch_nn
from recurra.torch.libraries.interface import Asked, CannotReplace

logger = logging.getLogger("recurra")
Model = TypeVar("Model")
_MOST_NAMED = 8  # classes, in the message that nothing was found
_blank = torch_nn.blank  # as earlier pickles name it


def accelerate(model: Model, *, backend: str | None = None, algorithm: str | None = None) -> Model:
    """Makes every recurrent layer and cell in `model` run on Recurra, in place.

    `model` is a module of torch.nn, a Keras model or layer, or an algorithm of Stable-Baselines3.
    In a model of transformers, the recurrent layers are Mamba's, the delta rules' and RWKV's.
    A `backend` or an `algorithm` is set on all of Recurra's layers in it, earlier ones included.
    """
    forced("auto" if backend is None else backend, "auto" if algorithm is None else algorithm)
    parts = _parts(model)
    found = list(_recurrences(parts))
    if not found:
        kinds = list(dict.fromkeys(type(part).__name__ for _, part in parts[1:]))
        held = ", ".join(kinds[:_MOST_NAMED] + ["..."] * (len(kinds) > _MOST_NAMED))
        logger.warning(
            "accelerate: found no recurrent layer or cell of torch.nn in %s, nor any of Keras or "
            "transformers; it holds %s. recurra.torch.enable() reaches layers that are made later, "
            "or are inside TorchScript or an exported graph, and calls of torch.lstm and its kin. "
            "A loop over a cell of your own can become a recurra.torch.Recurrent",
            type(model).__name__,
            held or "no other module",
        )
    for name, part, library in found:
        try:
            if library.accelerate(part, Asked(backend, algorithm)):
                logger.info("accelerate: replaced %s", name)
        except CannotReplace as reason:
            logger.warning("accelerate: left %s, as %s", name, reason)
    return model


def restore(model: Model) -> Model:
    """Undoes `accelerate` in place, and turns Recurra's layers and cells into torch.nn's."""
    for name, part, library in _recurrences(_parts(model)):
        try:
            if library.restore(part):
                logger.info("restore: replaced %s", name)
        except CannotReplace as reason:
            warnings.warn(f"restore: left {name}, as {reason}", stacklevel=2)
    return model


def _parts(model: object) -> list[tuple[str, Any]]:
    """The model and all that it holds, each once, with its dotted path."""
    if not any(library.owns(model) for library in LIBRARIES):
        raise TypeError(
            "model must be a torch.nn.Module, a Keras model or a Stable-Baselines3 algorithm, "
            f"got {type(model).__name__}. For an object that makes or hides its module, call "
            "recurra.torch.enable() instead"
        )
    parts: dict[int, tuple[str, Any]] = {}

    def visit(path: str, part: object) -> None:
        if id(part) in parts:
            return
        parts[id(part)] = path, part
        for library in LIBRARIES:
            for name, child in library.children(part) if library.owns(part) else ():
                visit(f"{path}.{name}" if path else name, child)

    visit("", model)
    return list(parts.values())


def _recurrences(parts: list[tuple[str, Any]]) -> Iterator[tuple[str, Any, Library]]:
    for path, part in parts:
        for library in LIBRARIES:
            if library.is_recurrent(part):
                yield f"{path or 'the model'} ({type(part).__name__})", part, library
