"""Finds a recurrent layer among arrays that carry PyTorch's names."""

import reprlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from recurra.base.checks import Array
from recurra.graph.cell import Cell
from recurra.loading.selection import Selection, chosen, listing
from recurra.weights.state_dict import layer_prefixes, read_state_dict

_MOST_COPIES = 4


@dataclass(eq=False, repr=False)
class NamedArrays(Mapping[str, Array]):
    """A file's arrays, each read when it is asked for, and what else the file tells of them."""

    readers: dict[str, Callable[[], Array]] = field(default_factory=dict)
    options: dict[str, dict[str, Any]] = field(default_factory=dict)  # of a Spec, by prefix
    own_classes: dict[str, str] = field(default_factory=dict)  # of modules not from torch.nn
    unread: list[str] = field(default_factory=list)  # the names of further arrays
    left_out: list[str] = field(default_factory=list)  # other parts of the model, in phrases

    def __getitem__(self, name: str) -> Array:
        return self.readers[name]()

    def __iter__(self) -> Iterator[str]:
        return iter(self.readers)

    def __len__(self) -> int:
        return len(self.readers)


def prefixes(arrays: Mapping[str, Any]) -> list[str]:
    """Where the layers lie. There is at least one."""
    if found := layer_prefixes(arrays):
        return found
    if any("_all_weight_values." in name or "_packed_params." in name for name in arrays):
        raise ValueError(
            "its layers were quantized by PyTorch: load the original model with weight_dtype='int8'"
        )
    if layer_prefixes(getattr(arrays, "unread", ())):
        raise ValueError(
            "its weights are pickled NumPy arrays, which are not read: save them as tensors, "
            "or with numpy.savez"
        )
    raise ValueError(
        "it has neither a spec nor weights with PyTorch's names, such as weight_ih_l0; "
        f"its arrays are {reprlib.repr(list(arrays))}"
    )


def read(
    arrays: Mapping[str, Any], prefix: str | None, cell: Cell | None, overrides: Mapping[str, Any]
) -> Selection:
    told = arrays if isinstance(arrays, NamedArrays) else NamedArrays()
    # The weights of a user's cell may have any names, which no search would find.
    if cell is None or prefix is None or not any(_lies_at(prefix, name) for name in arrays):
        found = prefixes(arrays)
        if prefix is None and _is_one_module(told, found):
            prefix = next(one for one in found if one in told.options)
        prefix = chosen(prefix, dict.fromkeys(found, ""))
    others = [name for name in arrays if not _lies_at(prefix, name)] + told.unread
    left_out = [f"the arrays {listing(others)}"] if others else []
    options = {**told.options.get(prefix, {}), **overrides}
    own_cell = options.pop("cell", None)
    spec, weights = read_state_dict(arrays, prefix, own_cell if cell is None else cell, options)
    warnings = []
    if cell is None and (kind := told.own_classes.get(prefix)):
        warnings.append(
            f"the module at {prefix!r} is a {kind!r}, whose equations are not read. By its weights "
            f"it is taken for {spec.cell!r}: pass cell=, and any other options of its own"
        )
    return Selection(spec, weights, warnings, left_out + told.left_out)


def _lies_at(prefix: str, name: str) -> bool:
    rest = name[len(prefix) :]
    return name.startswith(prefix) and ("." not in rest or rest.startswith("parametrizations."))


def _is_one_module(arrays: NamedArrays, found: Sequence[str]) -> bool:
    """Whether these are a module and its state dict, as where Lightning saves its arguments."""
    modules = [arrays.options[prefix] for prefix in found if prefix in arrays.options]
    if not (1 < len(found) <= _MOST_COPIES and len(modules) == 1):
        return False
    first, *others = (
        {name.removeprefix(prefix): name for name in arrays if _lies_at(prefix, name)}
        for prefix in found
    )
    return all(
        other.keys() == first.keys()
        and all(np.array_equal(arrays[other[key]], arrays[name]) for key, name in first.items())
        for other in others
    )
