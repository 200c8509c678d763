"""Joins the recurrent nodes of a model's graph into stacks, whatever format it came in."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from recurra.base.checks import Weights
from recurra.base.limits import MAX_LAYERS, checked_size
from recurra.loading.axis_tracking import Axes, Move, moved
from recurra.loading.candidates import chosen
from recurra.stack.spec import Spec, moved_to

_X_AXES = {"time_major": ("t", "n", "v"), "batch_major": ("n", "t", "v")}
MODEL_INPUT = object()


@dataclass(frozen=True, eq=False)
class Layer:
    """One recurrent node, and what lies around it."""

    name: str
    key: object  # stands for its output sequence
    describe: Callable[[], tuple[Spec, Weights]]
    y_axes: str  # a letter for each; see moves.py
    origin: object  # where its input comes from: a layer's key, MODEL_INPUT or anything else
    ahead: Sequence[Move]  # between there and here
    behind: Sequence[Move]  # what is done to its output, for as long as only one thing is
    has_own_state: Callable[[], bool]  # whether it starts from constants other than zero

    @cached_property
    def described(self) -> tuple[Spec, Weights] | ValueError:
        try:
            spec, weights = self.describe()
        except (ValueError, TypeError) as error:
            return ValueError(f"its node {self.name!r} cannot be a net: {error}")
        for count in range(len(self.behind) + 1):
            axes = moved(tuple(self.y_axes), self.behind[:count])
            if spec.directions == 2 and axes and "d" not in "".join(axes):
                return replace(spec, merge="sum"), weights
        return spec, weights

    @property
    def net(self) -> tuple[Spec, Weights]:
        if isinstance(self.described, ValueError):
            raise self.described
        return self.described


def read(layers: Sequence[Layer], prefix: str | None, depth: int | None) -> tuple[Spec, Weights]:
    """The stack that starts at the chosen node, or its first `depth` layers."""
    if not layers:
        raise ValueError("it has no RNN, GRU or LSTM node")
    depth = None if depth is None else checked_size("num_layers", depth, MAX_LAYERS)
    above = _links(layers)
    by_name: dict[str, list[Layer]] = {}
    for position, layer in enumerate(layers):
        stack = [layer]
        while stack[-1] in above and len(stack) < len(layers):
            stack.append(above[stack[-1]])
        by_name[f"{layer.name}#{position}" if layer.name in by_name else layer.name] = stack
    listed: dict[str, str] = {}
    for name, stack in by_name.items():
        if stack[0] not in above.values() and not any(_same(stack, by_name[n]) for n in listed):
            listed[name] = _summary(stack)
    if not listed:
        raise ValueError("its recurrent nodes form a cycle")
    stack = by_name[chosen(prefix, listed, by_name)][:depth]
    for layer in stack:
        if layer.has_own_state():
            warnings.warn(
                f"the node {layer.name!r} starts from a constant state that is not zero, which a "
                "net does not hold: pass it as `state`",
                stacklevel=4,
            )
    return _joined(stack)


def _links(layers: Sequence[Layer]) -> dict[Layer, Layer]:
    """The next layer of each that has just one."""
    usable = {layer.key: layer for layer in layers if not isinstance(layer.described, ValueError)}
    found: dict[Layer, list[Layer]] = {}
    for upper in usable.values():
        if (lower := usable.get(upper.origin)) and _continues(lower, upper):
            found.setdefault(lower, []).append(upper)
    return {lower: uppers[0] for lower, uppers in found.items() if len(uppers) == 1}


def _continues(lower: Layer, upper: Layer) -> bool:
    below, spec = lower.net[0], upper.net[0]
    axes: Axes = tuple("" if a == "d" and below.directions == 1 else a for a in lower.y_axes)
    vector = "dv" if below.directions == 2 and below.merge == "concat" else "v"
    return (
        moved(axes, upper.ahead) == (*_X_AXES[spec.layout][:2], vector)
        and spec.input_size == below.output_size
        and replace(spec, input_size=below.input_size, layout=below.layout) == below
    )


def _joined(stack: Sequence[Layer]) -> tuple[Spec, Weights]:
    first = stack[0]
    spec = replace(first.net[0], num_layers=len(stack))
    for layout, axes in _X_AXES.items():  # a net that starts its model takes the model's input
        if first.origin is MODEL_INPUT and moved(axes, first.ahead) == _X_AXES[first.net[0].layout]:
            spec = replace(spec, layout=layout)
    return spec, {
        moved_to(k, name): array
        for k, layer in enumerate(stack)
        for name, array in layer.net[1].items()
    }


def _same(one: Sequence[Layer], other: Sequence[Layer]) -> bool:
    """An exporter repeats a layer in each branch of an If, and at each step that it unrolls."""
    if len(one) != len(other) or any(isinstance(x.described, ValueError) for x in (*one, *other)):
        return False
    return all(
        a.net[0] == b.net[0] and all(np.array_equal(w, b.net[1][n]) for n, w in a.net[1].items())
        for a, b in zip(one, other, strict=True)
    )


def _summary(stack: Sequence[Layer]) -> str:
    if isinstance(stack[0].described, ValueError):
        return "(cannot be a net)"
    spec = stack[0].net[0]
    cell = type(spec.cell).__name__
    return f"{len(stack)} x {spec.direction} {cell} {spec.input_size} -> {spec.hidden_size}"
