"""Finds a recurrent layer among arrays that carry PyTorch's names."""

import reprlib
from collections.abc import Mapping
from typing import Any

from recurra.graph.cell import Cell
from recurra.loading.selection import Selection, chosen, listing
from recurra.weights.state_dict import layer_prefixes, read_state_dict


def read(
    arrays: Mapping[str, Any], prefix: str | None, cell: Cell | None, overrides: Mapping[str, Any]
) -> Selection:
    # The weights of a user's cell may have any names, which no search would find.
    if cell is None or prefix is None or not any(_lies_at(prefix, name) for name in arrays):
        if not (prefixes := layer_prefixes(arrays)):
            raise ValueError(
                "it has neither a spec nor weights with PyTorch's names, such as weight_ih_l0; "
                f"its arrays are {reprlib.repr(list(arrays))}"
            )
        prefix = chosen(prefix, dict.fromkeys(prefixes, ""))
    others = [name for name in arrays if not _lies_at(prefix, name)]
    others += getattr(arrays, "unread", ())  # a checkpoint has some that cannot be read safely
    left_out = [f"the arrays {listing(others)}"] if others else []
    return Selection(*read_state_dict(arrays, prefix, cell, overrides), left_out=left_out)


def _lies_at(prefix: str, name: str) -> bool:
    return name.startswith(prefix) and "." not in name[len(prefix) :]
