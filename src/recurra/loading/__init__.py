"""`recurra.load`: a net from a file of ours, or from another system's."""

import logging
import os
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from recurra.graph.cell import Cell
from recurra.loading import formats, named, stacks
from recurra.loading.dataflow import Dataflow
from recurra.loading.keras import layers as keras_layers
from recurra.loading.safetensors_file import SafetensorsFile
from recurra.loading.selection import MOST_LISTED, Selection
from recurra.net.net import Net
from recurra.stack.spec import check_overrides
from recurra.stack.weights import checked_weights
from recurra.storage.atomic import FilePath

logger = logging.getLogger("recurra")


def load(
    path: FilePath,
    prefix: str | None = None,
    cell: Cell | None = None,
    *,
    backend: str = "auto",
    algorithm: str = "auto",
    **spec_overrides: Any,
) -> Net:
    """The net in a saved file, or in one from PyTorch, Keras, RTNeural, ONNX or OpenVINO.

    `prefix` chooses among several layers, by the start of their weights' names or by a node's name.
    Nothing in the file is run as code. A file that cannot be read raises ValueError with the cause.
    """
    spec, weights, caveats, _ = select(path, prefix, cell, spec_overrides)
    for caveat in caveats:
        warnings.warn(caveat, stacklevel=2)
    return Net(spec, weights, backend=backend, algorithm=algorithm)


def select(
    path: FilePath, prefix: str | None, cell: Cell | None, overrides: Mapping[str, Any]
) -> Selection:
    """What `load` makes a net of, with its warnings and an account of the rest of the file."""
    name = os.fsdecode(path)
    if not isinstance(prefix, str | None):
        raise TypeError(f"prefix must be a string, got {prefix!r}")
    check_overrides(overrides)
    try:
        with formats.opened(name) as content:
            found = _read(content, prefix, cell, overrides)
    except ValueError as error:
        raise ValueError(f"cannot load {name}: {error}") from None
    logger.info("loaded %s from %s", found.spec, name)
    for part in found.left_out:
        logger.info("of %s, only the recurrent layers are loaded; left out: %s", name, part)
    return found


def layers_in(path: str, overrides: Mapping[str, Any]) -> dict[str, Selection | ValueError | None]:
    """By prefix, what `load` would give or raise for each layer. None for those past a limit."""
    check_overrides(overrides)
    found: dict[str, Selection | ValueError | None] = {}
    with formats.opened(path) as content:
        if isinstance(content, SafetensorsFile) and content.is_saved_net:
            return {"": _read(content, None, None, overrides)}
        for prefix in _prefixes(content):
            try:
                is_read = len(found) < MOST_LISTED
                found[prefix] = _read(content, prefix, None, overrides) if is_read else None
            except ValueError as error:
                found[prefix] = error
    return found


def _prefixes(content: formats.Content) -> Iterable[str]:
    if isinstance(content, Mapping):
        return named.prefixes(content)
    return (
        stacks.stacks(content) if isinstance(content, Dataflow) else keras_layers.stacks(content)
    )[1]


def _read(
    content: formats.Content, prefix: str | None, cell: Cell | None, overrides: Mapping[str, Any]
) -> Selection:
    changes = overrides if cell is None else {"cell": cell, **overrides}
    if isinstance(content, SafetensorsFile) and content.is_saved_net:
        if prefix:
            raise ValueError(f"it holds one saved net, and so nothing at prefix {prefix!r}")
        found = Selection(*content.saved_net())
    elif isinstance(content, Mapping):
        found, changes = named.read(content, prefix, cell, overrides), {}
    elif isinstance(content, Dataflow):
        found = stacks.read(content, prefix, overrides.get("num_layers"))
    else:
        found = keras_layers.read(content, prefix, overrides.get("num_layers"))
    spec = replace(found.spec, **changes) if changes else found.spec
    return found._replace(spec=spec, weights=checked_weights(spec, found.weights, copy=False))
