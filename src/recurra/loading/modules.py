"""Nets made from other systems' layers and weights."""

from collections.abc import Mapping
from typing import Any

from recurra.graph.cell import Cell
from recurra.net.net import Net
from recurra.stack.spec import check_overrides
from recurra.weights.module import read_module
from recurra.weights.state_dict import read_state_dict


def from_torch(
    module: Any, *, backend: str = "auto", algorithm: str = "auto", **spec_overrides: Any
) -> Net:
    """A net with a copy of the weights that a PyTorch recurrent layer or Cell module has now."""
    check_overrides(spec_overrides)
    return Net(*read_module(module, spec_overrides), backend=backend, algorithm=algorithm)


def from_state_dict(
    arrays: Mapping[str, Any],
    prefix: str = "",
    cell: Cell | None = None,
    *,
    backend: str = "auto",
    algorithm: str = "auto",
    **spec_overrides: Any,
) -> Net:
    """A net from the arrays whose names are `prefix` followed by PyTorch's names for them.

    Sizes, layers, directions, biases and dtype are read off the arrays. Without `cell`, they must
    be an LSTM's or a GRU's.
    """
    check_overrides(spec_overrides)
    return Net(
        *read_state_dict(arrays, prefix, cell, spec_overrides), backend=backend, algorithm=algorithm
    )
