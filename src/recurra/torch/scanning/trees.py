"""Takes apart and rebuilds the tuples, lists and dicts of tensors that a step is given."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from recurra.torch.execution.errors import ArgumentError

TENSOR = "tensor"


class Branch(NamedTuple):
    kind: Any  # a type
    keys: tuple[Any, ...]
    children: tuple[Any, ...]


Structure = Branch | str | None  # a container, TENSOR, or an absent value


def flatten(tree: Any, name: str) -> tuple[Structure, list[Tensor]]:
    structure = _structure(tree, name)
    return structure, leaves(structure, tree, name)


def _structure(tree: Any, name: str) -> Structure:
    if isinstance(tree, Tensor | float | int):
        return TENSOR
    if tree is None:
        return None
    if not isinstance(tree, tuple | list | dict):
        got = type(tree).__name__ + " (use torch.as_tensor)" * hasattr(tree, "__array__")
        raise TypeError(f"{name} must be a tensor, or a tuple, list or dict of them; got {got}")
    keys = tuple(tree if isinstance(tree, dict) else range(len(tree)))
    children = [
        TENSOR if isinstance(tree[k], Tensor) else _structure(tree[k], f"{name}[{k!r}]")
        for k in keys
    ]
    return Branch(type(tree), keys, tuple(children))


def leaves(
    structure: Structure, tree: Any, name: str, real: torch.dtype | None = None
) -> list[Tensor]:
    """The tensors of a tree that must have the given structure.

    A number becomes a tensor, whose dtype is `real` if it is a float.
    """
    if isinstance(structure, Branch):
        keys = structure.keys
        if issubclass(structure.kind, dict):
            fits = isinstance(tree, Mapping) and tree.keys() == set(keys)
        else:
            fits = isinstance(tree, tuple | list) and len(tree) == len(keys)
        if fits:
            found = []
            for key, child in zip(keys, structure.children, strict=True):
                if child is TENSOR and isinstance(tree[key], Tensor):
                    found.append(tree[key])
                else:
                    found += leaves(child, tree[key], f"{name}[{key!r}]", real)
            return found
    elif structure is None:
        if tree is None:
            return []
    elif isinstance(tree, Tensor):
        return [tree]
    elif isinstance(tree, float | int):
        return [torch.tensor(tree, dtype=real if isinstance(tree, float) else None)]
    got = _described(_structure(tree, name))
    raise ArgumentError(f"{name} must be {_described(structure)} at every step; got {got}")


def _described(structure: Structure) -> str:
    if not isinstance(structure, Branch):
        return "a tensor" if structure else "None"
    if issubclass(structure.kind, dict):
        return f"a dict with the keys {list(structure.keys)}"
    return f"a {structure.kind.__name__} of {len(structure.keys)}"


def rebuild(structure: Structure, tensors: Iterator[Tensor]) -> Any:
    if not isinstance(structure, Branch):
        return next(tensors) if structure else None
    kind, children = structure.kind, [rebuild(child, tensors) for child in structure.children]
    if issubclass(kind, dict):
        return dict(zip(structure.keys, children, strict=True))
    return kind(*children) if hasattr(kind, "_fields") else kind(children)


def names(structure: Structure, name: str) -> list[str]:
    """How a user would spell each leaf."""
    if not isinstance(structure, Branch):
        return [name] if structure else []
    pairs = zip(structure.keys, structure.children, strict=True)
    return [leaf for key, child in pairs for leaf in names(child, f"{name}[{key!r}]")]
