"""`recurra.load`: a net from a file of ours, or from another system's."""

import logging
import os
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from recurra.graph.cell import Cell
from recurra.loading import formats, named, stacks
from recurra.loading.safetensors_file import SafetensorsFile
from recurra.loading.selection import Selection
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
    """The net in a saved file, a PyTorch-named .safetensors, .npz or .pt, ONNX or an OpenVINO IR.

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
        found = _read(name, prefix, cell, overrides)
        weights = checked_weights(found.spec, found.weights, copy=False)
    except ValueError as error:
        raise ValueError(f"cannot load {name}: {error}") from None
    logger.info("loaded %s from %s", found.spec, name)
    for part in found.left_out:
        logger.info("of %s, only the recurrent layers are loaded; left out: %s", name, part)
    return found._replace(weights=weights)


def _read(
    path: str, prefix: str | None, cell: Cell | None, overrides: Mapping[str, Any]
) -> Selection:
    with formats.opened(path) as content:
        if isinstance(content, SafetensorsFile) and content.is_saved_net:
            if prefix:
                raise ValueError(f"it holds one saved net, and so nothing at prefix {prefix!r}")
            found = Selection(*content.saved_net())
        elif isinstance(content, Mapping):
            return named.read(content, prefix, cell, overrides)
        else:
            found = stacks.read(content, prefix, overrides.get("num_layers"))
    changes = overrides if cell is None else {"cell": cell, **overrides}
    return found._replace(spec=replace(found.spec, **changes))
