"""Finds a recurrent layer among arrays that carry PyTorch's names."""

import reprlib
from collections.abc import Mapping
from typing import Any

from recurra.base.checks import Weights
from recurra.graph.cell import Cell
from recurra.loading.candidates import chosen
from recurra.stack.spec import Spec
from recurra.weights.state_dict import layer_prefixes, read_state_dict


def read(
    arrays: Mapping[str, Any], prefix: str | None, cell: Cell | None, overrides: Mapping[str, Any]
) -> tuple[Spec, Weights]:
    prefixes = layer_prefixes(arrays)
    # The weights of a user's cell may have any names, which no search would find.
    if cell is not None and prefix is not None and _has_arrays_at(prefix, arrays):
        return read_state_dict(arrays, prefix, cell, overrides)
    if not prefixes:
        raise ValueError(
            "it has neither a spec nor weights with PyTorch's names, such as weight_ih_l0; "
            f"its arrays are {reprlib.repr(list(arrays))}"
        )
    return read_state_dict(arrays, chosen(prefix, dict.fromkeys(prefixes, "")), cell, overrides)


def _has_arrays_at(prefix: str, arrays: Mapping[str, Any]) -> bool:
    return any(name.startswith(prefix) and "." not in name[len(prefix) :] for name in arrays)
