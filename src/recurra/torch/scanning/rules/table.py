"""The table of rules. A rule takes an operator's arguments, with `Value`s for its tensors.

A Python number may arrive as a `Value` too. A rule need not broadcast its result, or drop its
reduced axes. It raises NotImplementedError for an option that it lacks, with a text that goes on
from "calls <operator>".
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch

from recurra.graph.nodes import Shape
from recurra.torch.scanning.values import Value

Function = TypeVar("Function", bound=Callable[..., Any])


class Context(NamedTuple):
    shape: Shape  # of the first result
    dtype: torch.dtype | None
    training: bool
    require: Callable[[Value], None]  # the Python loop takes over if a condition is ever false

    @property
    def is_float(self) -> bool:
        return bool(self.dtype and (self.dtype.is_floating_point or self.dtype.is_complex))


class Rule(NamedTuple):
    function: Callable[..., Any]
    takes_context: bool  # as its first argument
    may_overflow: bool  # an integer result may exceed the tensors, or come from a number


RULES: dict[str, Rule] = {}


def rule(names: str, context: bool = False, grows: bool = False) -> Callable[[Function], Function]:
    """Registers a function for the operators in `names`. A name may have an overload."""

    def register(function: Function) -> Function:
        RULES.update(dict.fromkeys(names.split(), Rule(function, context, grows)))
        return function

    return register


def functional_name(name: str) -> str:
    """The name of an operator that does not work in place."""
    if name.endswith("__"):
        return name.replace("__i", "__", 1)
    return name.removesuffix("_")


def rule_for(operator: str) -> Rule | None:
    name, _, overload = operator.rpartition(".")
    name = functional_name(name)
    return RULES.get(f"{name}.{overload}") or RULES.get(name)
