"""What one run of a step did, as plain values: equal recordings are one computation.

A tensor is *tracked* if it is derived from the carry, from x or from random numbers. Any other is
an *operand*, which is the same at every step. So is a Python number in an arithmetic position.
"""

from typing import Any, NamedTuple

import torch

Site = tuple[str, int]  # a file and a line of the user's


class Unsupported(Exception):
    """The step does something that is not compiled. The text goes on from "the step"."""

    def __init__(self, reason: str, site: Site | None = None) -> None:
        super().__init__(reason)
        self.reason, self.site = reason, site

    def __str__(self) -> str:
        where = " at {}:{}".format(*self.site) if self.site else ""
        return f"the step {self.reason}{where}"


class Tracked(NamedTuple):
    """A tensor, as a view of a numbered storage."""

    storage: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: Any  # an int
    dtype: torch.dtype
    detached: bool = False
    conjugated: bool = False  # PyTorch does these two lazily
    negated: bool = False


class Operand(NamedTuple):
    number: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    counts: bool = False  # it is an index that holds 0, 1, 2, ...


class Number(NamedTuple):
    number: int
    is_complex: bool = False  # the next number is its imaginary part


class Call(NamedTuple):
    """One of PyTorch's operators. Its results are new storages, unless it `writes`."""

    operator: str  # as in "add.Tensor"
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]
    results: tuple[Tracked | None, ...]
    writes: bool
    detached: bool  # autograd was off
    site: Site | None


class Draw(NamedTuple):
    """Random numbers, which become one more x."""

    result: Tracked
    writes: bool


class Check(NamedTuple):
    """PyTorch read this boolean to check an argument, and the check passed."""

    condition: Tracked
    outcome: bool


class Custom(NamedTuple):
    """An `autograd.Function`, after the events of its forward."""

    outputs: tuple[Tracked, ...]
    renamed: tuple[int, ...]  # for each output, the storage under which it is read from here on
    inputs: tuple[Tracked | Operand, ...]
    cotangents: tuple[Tracked, ...]  # what its backward was given,
    events: tuple["Event", ...]  # what that did,
    gradients: tuple[Tracked | Operand, ...]  # and what it returned for each input
    site: Site | None


Event = Call | Draw | Check | Custom


class Recording(NamedTuple):
    carry: tuple[Tracked, ...]
    x: tuple[Tracked, ...]
    events: tuple[Event, ...]
    new_carry: tuple[Tracked | Operand, ...]
    y: tuple[Tracked | Operand, ...]
    numbers: int
    training: bool
