"""`recurra.load`: a net from a file of ours, or from another system's."""

import logging
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from recurra.base.checks import Weights
from recurra.graph.cell import Cell
from recurra.loading import formats, named, stacks
from recurra.net.net import Net
from recurra.stack.spec import Spec, check_overrides
from recurra.stack.weights import checked_weights
from recurra.storage import file
from recurra.storage.atomic import FilePath
from recurra.storage.tensors import Tensors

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
    name = os.fsdecode(path)
    if not isinstance(prefix, str | None):
        raise TypeError(f"prefix must be a string, got {prefix!r}")
    check_overrides(spec_overrides)
    try:
        spec, weights = _read(name, prefix, cell, spec_overrides)
        weights = checked_weights(spec, weights, copy=False)
    except ValueError as error:
        raise ValueError(f"cannot load {name}: {error}") from None
    logger.info("loaded %s from %s", spec, name)
    return Net(spec, weights, backend=backend, algorithm=algorithm)


def _read(
    path: str, prefix: str | None, cell: Cell | None, overrides: Mapping[str, Any]
) -> tuple[Spec, Weights]:
    with formats.opened(path) as content:
        if isinstance(content, Tensors) and file.KEY in content.metadata:
            if prefix:
                raise ValueError(f"it holds one saved net, and so nothing at prefix {prefix!r}")
            spec, weights = file.read(content)
        elif isinstance(content, Mapping):
            return named.read(content, prefix, cell, overrides)
        else:
            spec, weights = stacks.read(content, prefix, overrides.get("num_layers"))
    return replace(spec, cell=spec.cell if cell is None else cell, **overrides), weights
