"""The C interface of an exported net. The object code and the header both follow it."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from recurra.graph.step import Y
from recurra.graph.trace import X, input_port
from recurra.stack.schedule import inference
from recurra.stack.spec import Spec, fixed_inputs

_MAX_NAME = 200  # characters; it is part of file names


class Item(NamedTuple):
    """A member of the state, or an argument."""

    key: str  # the state's name, or the schedule's buffer
    name: str  # in C
    width: int
    is_fixed: bool = False  # an input that has no steps


class Scratch(NamedTuple):
    """The scratch memory that the C functions need, in bytes."""

    step: int
    sequence: int
    sequence_per_step: int  # what layers hand to each other, where `y` cannot hold it


def identifier(text: str) -> str:
    """A C name that looks like the text."""
    name = "_".join(re.findall("[A-Za-z0-9]+", text))[: _MAX_NAME - 4]
    return name if name[:1].isalpha() else f"net_{name}".rstrip("_")


def c_names(prefix: str, texts: Sequence[str]) -> list[str]:
    """C names for a user's own, with a prefix that avoids C's keywords and macros."""
    names = [identifier(f"{prefix}_{text}") for text in texts]
    return names if len(set(names)) == len(names) else [f"{prefix}_{k}" for k in range(len(names))]


def check_name(name: str) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII):
        raise ValueError(
            f"name must be an ASCII letter followed by letters, digits or _; got {name!r}"
        )
    if len(name) > _MAX_NAME:
        raise ValueError(f"name has {len(name)} characters; the limit is {_MAX_NAME}")


class Interface:
    def __init__(self, spec: Spec, name: str) -> None:
        check_name(name)
        if spec.dtype != spec.compute_dtype:
            raise ValueError(
                f"cannot export dtype={spec.dtype!r} with compute_dtype={spec.compute_dtype!r}: "
                f"exported code converts no data, so use dtype={spec.compute_dtype!r}. "
                "weight_dtype can still make the weights smaller"
            )
        self.spec, self.schedule, self.name = spec, inference(spec), name
        self.number = {"float32": "float", "float64": "double"}[spec.dtype]
        self.passes = spec.num_layers * spec.directions
        self.has_step = spec.direction == "forward"

        states, inputs = [state.name for state in spec.states], spec.inputs
        self.states = list(map(Item, states, c_names("state", states), spec.state_sizes))
        fixed = (name in fixed_inputs(spec) for name in inputs)
        ports, names = map(input_port, inputs), c_names("input", [*inputs])
        further = map(Item, ports, names, inputs.values(), fixed)
        self.inputs = [Item(X, "x", spec.input_size), *further]
        self.output = Item(Y, "y", spec.output_size)

    def state_starts(self) -> list[int]:
        """The element at which each member of the state starts, and then the state's size."""
        return list(itertools.accumulate((self.passes * s.width for s in self.states), initial=0))
