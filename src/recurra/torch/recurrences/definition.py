"""`Definition`: a step function with named axes, against which a call's tensors are checked."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from recurra.graph.nodes import Shape
from recurra.graph.operations import Op
from recurra.torch.execution.errors import ArgumentError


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


def checked_shapes(
    definition: Definition, tensors: Sequence[Any], fixed: tuple[tuple[str, int], ...] = ()
) -> Shapes:
    """`fixed` has the lengths of the axes that no tensor may give."""
    for argument, tensor in zip(definition.arguments, tensors, strict=True):
        if isinstance(tensor, Tensor):
            if not tensor.is_floating_point():
                raise TypeError(f"{argument.name} must be floating-point, got {tensor.dtype}")
        elif tensor is not None or not argument.is_optional:
            raise TypeError(f"{argument.name} must be a tensor, got {type(tensor).__name__}")
    shapes = tuple([None if tensor is None else tensor.shape for tensor in tensors])
    try:
        return _shapes(definition, shapes, fixed)
    except TypeError:  # a tracer's symbols cannot be hashed
        return _shapes.__wrapped__(definition, shapes, fixed)


@functools.lru_cache(maxsize=1024)
def _shapes(
    definition: Definition, given: tuple[Shape | None, ...], fixed: tuple[tuple[str, int], ...]
) -> Shapes:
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
    present = [a.axes if shape is not None or a.op is Op.STATE else None for a, shape in pairs]
    whole = tuple(axes and tuple(sizes[a] for a in axes) for axes in present)
    in_step = tuple(
        axes and tuple(n for a in axes for n in cuts.get(a, (sizes[a],))) for axes in present
    )
    return Shapes(sizes["batch"], sizes["steps"], whole, in_step, whole[definition.like] or ())
