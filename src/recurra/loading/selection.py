"""Chooses one of a file's recurrent layers by name, and describes the part that was taken."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, TypeVar

from recurra.base.checks import Weights
from recurra.stack.spec import Spec

MOST_LISTED = 40
Layer = TypeVar("Layer")


class Selection(NamedTuple):
    """The part of a file that becomes a net."""

    spec: Spec
    weights: Weights
    warnings: Sequence[str] = ()  # where a plain call of the net differs from that part
    left_out: Sequence[str] = ()  # the rest of the model, in phrases


def stacks_by_name(
    names: Mapping[Layer, str], above: Mapping[Layer, Layer]
) -> dict[str, list[Layer]]:
    """The stack that starts at each layer. A name that is taken gets the layer's position."""
    by_name: dict[str, list[Layer]] = {}
    for position, (layer, name) in enumerate(names.items()):
        stack = [layer]
        while stack[-1] in above and len(stack) < len(names):  # a file may hold a cycle
            stack.append(above[stack[-1]])
        by_name[f"{name}#{position}" if name in by_name else name] = stack
    return by_name


def listing(names: Sequence[str]) -> str:
    shown = [name if name.isprintable() else ascii(name) for name in names[:MOST_LISTED]]
    rest = len(names) - len(shown)
    return ", ".join(shown) + (f" and {rest} more" if rest else "")


def summary(first: tuple[Spec, Weights] | ValueError, count: int) -> str:
    """A few words on a stack of `count` layers, given the first or the reason for refusing it."""
    if isinstance(first, ValueError):
        return "(cannot be a net)"
    spec = first[0]
    cell, layers = type(spec.cell).__name__, count * spec.num_layers
    return f"{layers} x {spec.direction} {cell} {spec.input_size} -> {spec.hidden_size}"


def chosen(prefix: str | None, listed: Mapping[str, str], unlisted: Collection[str] = ()) -> str:
    """`listed` maps names to remarks. Whole words of a name will do if they fit no other."""
    for name in () if prefix is None else (prefix, f"{prefix}."):
        if name in listed or name in unlisted:
            return name
    words = re.compile(re.sub(r"^(?=\w)|(?<=\w)$", r"\\b", re.escape(prefix or "")))
    fitting = [name for name in listed if words.search(name)]
    if len(fitting) == 1:
        return fitting[0]
    names = fitting or list(listed)
    lines = [f"\n  {name!r}  {listed[name]}".rstrip() for name in names[:MOST_LISTED]]
    if len(names) > MOST_LISTED:
        lines.append(f"\n  and {len(names) - MOST_LISTED} more")
    problem = f"{len(names)} recurrent layers" if fitting else f"no recurrent layer at {prefix!r}"
    raise ValueError(f"it holds {problem}; choose one with prefix:{''.join(lines)}")
