"""An operator's inputs and outputs, and the sizes that their shapes imply."""

from __future__ import annotations

import functools
import math
import numbers
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from recurra.base.limits import checked_choice

Shape = tuple[int | str | None, ...]  # a name is a symbolic size, None an unknown one

ROLES = ("sequence", "state", "lengths", "weight")
_TERM = re.compile(r"(\d*)([A-Z]*)")


@dataclass(frozen=True)
class Port:
    """One tensor. `shape` spells its axes, such as "T N I", or for a weight "D 4H I+H".

    T is steps, N rows and D directions; other capitals are widths. The first sequence among the
    inputs is x, and the rest are the cell's further inputs. States come in the cell's order.
    """

    name: str
    role: str
    shape: str
    optional: bool = False

    def __post_init__(self) -> None:
        checked_choice("role", self.role, ROLES)
        axis = r"(\d+[A-Z]*|[A-Z]+)(\+(\d+[A-Z]*|[A-Z]+))*" if self.role == "weight" else "[A-Z]"
        if not all(re.fullmatch(axis, one) for one in self.shape.split()):
            raise ValueError(f'the shape of {self.name} must be like "T N I"; got {self.shape!r}')

    @property
    def axes(self) -> str:
        """The letters of a port that is not a weight."""
        return self.shape.replace(" ", "")


class Size(NamedTuple):
    """The size of an axis letter, and the parameter or the tensor that determines it."""

    value: int | str
    source: str


@dataclass(frozen=True)
class Ports:
    """An operator's inputs and outputs, in order, with the sizes that its parameters fix.

    With `kept`, outputs have that letter for their steps, and x must have at least as many.
    """

    inputs: Sequence[Port]
    outputs: Sequence[Port]
    sizes: Mapping[str, Size] = field(default_factory=dict)
    kept: str | None = None


def named_inputs(ports: Ports, given: Any) -> dict[str, Any]:
    """The inputs that are not None, in the ports' order."""
    if not isinstance(given, Mapping):
        raise TypeError(f"expected a dict by the inputs' names, got {type(given).__name__}")
    names = [port.name for port in ports.inputs]
    if extra := [key for key, value in given.items() if value is not None and key not in names]:
        raise ValueError(f"{extra} are not inputs; with these parameters they are {names}")
    return {name: given[name] for name in names if given.get(name) is not None}


def solved_sizes(ports: Ports, shapes: Mapping[str, Shape]) -> dict[str, Size]:
    """Solves the shapes for the axis letters' sizes. Sizes that disagree are refused."""
    sizes = dict(ports.sizes)
    axes = []
    for port in ports.inputs:
        if (shape := shapes.get(port.name)) is not None:
            if len(shape) != len(spelled := port.shape.split()):
                raise _misfit(port, shape, sizes)
            axes += [(port, *pair) for pair in zip(spelled, shape, strict=True)]
    for port, axis, size in sorted(axes, key=lambda one: len(one[1])):  # plain letters first
        if isinstance(size, int) and not _bind(axis, Size(size, port.name), sizes):
            raise _misfit(port, shapes[port.name], sizes)
    for port, axis, size in axes:
        if isinstance(size, str) and len(axis) == 1:
            sizes.setdefault(axis, Size(size, port.name))
    _check_kept(ports, sizes)
    return sizes


def _check_kept(ports: Ports, sizes: Mapping[str, Size]) -> None:
    if ports.kept and "T" in sizes:
        (steps, tensor), (kept, parameter) = sizes["T"], sizes[ports.kept]
        if isinstance(steps, int) and steps < int(kept):
            raise ValueError(f"{parameter} is {kept}, but {tensor} has only {steps} steps")


def checked_shape(name: str, shape: Any) -> Shape:
    """Validates a shape. -1, which runtimes write for an unknown size, is accepted."""

    def checked(size: Any) -> int | str | None:
        if size is None or isinstance(size, str):
            return size
        if not isinstance(size, numbers.Integral) or int(size) < -1:
            raise TypeError(f"the shape of {name} must hold sizes, names or None; got {shape!r}")
        return None if size == -1 else int(size)

    if not isinstance(shape, tuple | list):
        raise TypeError(f"the shape of {name} must be a tuple, got {type(shape).__name__}")
    return tuple(map(checked, shape))


@functools.cache
def _terms(axis: str) -> list[tuple[int, str]]:
    found = [_TERM.findall(term)[0] for term in axis.split("+")]
    return [(int(factor or 1), letters) for factor, letters in found]


def _value(axis: str, known: Mapping[str, int]) -> int:
    return sum(factor * math.prod(known[k] for k in letters) for factor, letters in _terms(axis))


def _bind(axis: str, size: Size, sizes: dict[str, Size]) -> bool:
    """Whether the axis can have that size. If so, it solves for its one unknown letter."""
    if len(axis) == 1 and axis.isalpha():
        return sizes.setdefault(axis, size).value == size.value
    known = {letter: one.value for letter, one in sizes.items() if isinstance(one.value, int)}
    unknown = [letter for letter in dict.fromkeys(axis) if letter.isalpha() and letter not in known]
    if not unknown:
        return _value(axis, known) == size.value
    if len(unknown) > 1:
        return True
    offset, at_one = (_value(axis, known | {unknown[0]: k}) for k in (0, 1))
    if at_one == offset:
        return offset == size.value
    value = (int(size.value) - offset) // (at_one - offset)
    if value < 0 or _value(axis, known | {unknown[0]: value}) != size.value:
        return False
    sizes[unknown[0]] = Size(value, size.source)
    return True


def _misfit(port: Port, shape: Shape, sizes: Mapping[str, Size]) -> ValueError:
    told = [f"{k} = {one.value} (from {one.source})" for k, one in sizes.items() if k in port.shape]
    expected = ", ".join(port.shape.split())
    cause = f" with {', '.join(told)}" if told else ""
    return ValueError(f"{port.name} has shape {tuple(shape)}; expected ({expected}){cause}")
