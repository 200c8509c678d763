"""`Definition`: a step function with named axes, against which a call's tensors are checked."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from recurra.graph.nodes import Shape
from recurra.graph.operations import Op
from recurra.torch.execution.errors import ArgumentError

Signature = tuple[tuple[Shape, torch.dtype, bool, torch.layout] | None, ...]  # bool: is_cpu
Sizes = tuple[tuple[str, int], ...]


class Argument(NamedTuple):
    name: str
    op: Op  # STATE, INPUT or VECTOR
    axes: tuple[str, ...]  # with "batch" and "steps", if it has them
    is_optional: bool


class Shapes(NamedTuple):
    batch: int
    steps: int
    whole: tuple[Shape | None, ...]  # of each argument; None for an input or a parameter left out
    in_step: tuple[Shape | None, ...]  # the same for one step and row, with heads cut into groups
    y: Shape
    dtype: torch.dtype  # of the work: float32, or float64 if any tensor is


@dataclass(frozen=True, eq=False)
class Definition:
    step: Callable[..., tuple[Tensor, ...]]
    arguments: tuple[Argument, ...]  # the states, then the inputs, then the parameters
    initial: tuple[float, ...]  # what each state is filled with at the start of a sequence
    like: int  # the input whose shape and dtype the output has


def defined(
    initial: tuple[float, ...] = (0.0,), **axes: str
) -> Callable[[Callable[..., Any]], Definition]:
    """Names the axes of a step's tensors, in the order of its arguments.

    The states come first, one for each of `initial`. An input's axes begin with "steps", and the
    rest are parameters. A last "?" allows None. The output is like `v`, or else the first input.

    Where there are "groups" as well as "heads", each group serves a run of heads. The step then
    sees the heads as `[groups, heads in a group]`, and the groups as `[groups, 1]`.
    """
    arguments = []
    for k, (name, text) in enumerate(axes.items()):
        own = tuple(text.removesuffix("?").split())
        if k < len(initial):
            label = "state" if len(initial) == 1 else f"state[{k}]"
            arguments.append(Argument(label, Op.STATE, ("batch", *own), True))
        elif own[0] == "steps":
            arguments.append(Argument(name, Op.INPUT, ("batch", *own), text.endswith("?")))
        else:
            arguments.append(Argument(name, Op.VECTOR, own, text.endswith("?")))
    like = list(axes).index("v") if "v" in axes else len(initial)
    return lambda step: Definition(step, tuple(arguments), initial, like)


def signature_of(definition: Definition, tensors: Sequence[Any]) -> Signature:
    """All that a call's checks and its plan depend on."""
    try:
        return tuple([t if t is None else (t.shape, t.dtype, t.is_cpu, t.layout) for t in tensors])
    except AttributeError:
        pairs = zip(definition.arguments, tensors, strict=True)
        name, odd = next((a.name, t) for a, t in pairs if not isinstance(t, Tensor | None))
        raise TypeError(f"{name} must be a tensor, got {type(odd).__name__}") from None


def checked_shapes(definition: Definition, signature: Signature, fixed: Sizes) -> Shapes:
    """`fixed` has the lengths of the axes that no tensor may give."""
    for argument, facts in zip(definition.arguments, signature, strict=True):
        if facts is None and not argument.is_optional:
            raise TypeError(f"{argument.name} must be a tensor, got None")
        if facts and not facts[1].is_floating_point:
            raise TypeError(f"{argument.name} must be floating-point, got {facts[1]}")
        if facts and facts[3] is not torch.strided:
            raise TypeError(f"{argument.name} has layout {facts[3]}; expected a dense tensor")
    given = [facts and facts[0] for facts in signature]
    sizes, pairs = dict(fixed), list(zip(definition.arguments, given, strict=True))
    for (name, _, axes, _), shape in sorted(pairs, key=lambda pair: pair[0].op is Op.STATE):
        if shape is None:
            continue
        known = dict(zip(axes, shape, strict=False)) | sizes
        if len(shape) != len(axes) or shape != tuple(known[axis] for axis in axes):
            expected = ", ".join(f"{a}={sizes[a]}" if a in sizes else a for a in axes)
            raise ArgumentError(f"{name} has shape {tuple(shape)}; expected ({expected})")
        sizes = known
    cuts: dict[str, Shape] = {"batch": (), "steps": ()}
    if "groups" in sizes:
        heads, groups = sizes["heads"], sizes["groups"]
        if not groups or heads % groups:
            raise ArgumentError(f"{heads} heads cannot be divided among {groups} groups")
        cuts |= {"heads": (groups, heads // groups), "groups": (groups, 1)}

    def each_shape(cuts: dict[str, Shape]) -> tuple[Shape | None, ...]:
        return tuple(
            tuple(n for axis in argument.axes for n in cuts.get(axis, (sizes[axis],)))
            if shape is not None or argument.op is Op.STATE
            else None
            for argument, shape in pairs
        )

    whole, in_step = each_shape({}), each_shape(cuts)
    is_double = any(facts and facts[1] is torch.float64 for facts in signature)
    y, dtype = whole[definition.like] or (), torch.float64 if is_double else torch.float32
    return Shapes(sizes["batch"], sizes["steps"], whole, in_step, y, dtype)
