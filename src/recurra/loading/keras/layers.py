"""A Keras model's recurrent layers as its file lists them, and the net that a run of them makes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from recurra.base.caching import cached_property
from recurra.base.checks import Array, Weights
from recurra.base.limits import MAX_LAYERS, checked_size
from recurra.graph.cell import Cell
from recurra.loading.errors import blaming
from recurra.loading.keras import cells
from recurra.loading.selection import Selection, chosen, listing, stacks_by_name, summary
from recurra.stack.spec import Spec, moved_to
from recurra.weights import imported

MAX_RECURRENT_LAYERS = 1024


class StoredCell(NamedTuple):
    weights: Sequence[Callable[[], Array]]  # kernel, recurrent kernel and any bias
    kind: str | None = None  # its layer's class, such as "LSTM"; None if the file does not tell
    config: Mapping[str, Any] = {}


@dataclass(eq=False, repr=False)
class Layer:
    name: str
    cells: Sequence[Sequence[StoredCell]]  # for each direction, from the lowest up
    options: dict[str, Any] = field(default_factory=dict)  # of its Spec
    below: Layer | None = None  # the layer whose output sequence is its only input
    warnings: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    refusal: str | None = None  # why it cannot be a net

    @cached_property
    def described(self) -> tuple[Spec, Weights] | ValueError:
        try:
            with blaming(f"its layer {self.name!r} cannot be a net"):
                return self._net()
        except ValueError as error:
            return error

    @property
    def net(self) -> tuple[Spec, Weights]:
        if isinstance(self.described, ValueError):
            raise self.described
        return self.described

    def continues(self, lower: Layer) -> bool:
        """Whether one Spec describes both this layer and the one below it."""
        if isinstance(self.described, ValueError) or isinstance(lower.described, ValueError):
            return False
        spec, below = self.net[0], lower.net[0]
        return (
            spec.input_size == below.output_size
            and spec.merge_at == "each_layer"
            and replace(spec, input_size=below.input_size) == below
        )

    def _net(self) -> tuple[Spec, Weights]:
        if self.refusal:
            raise ValueError(self.refusal)
        passes = [[_single(cell) for cell in direction] for direction in self.cells]
        first, reverse = passes[0][0][0], passes[-1][0][0]
        weights: Weights = {}
        for direction, ending in zip(passes, ("", "_reverse"), strict=False):
            for k, (spec, arrays) in enumerate(direction):
                if len(direction) != len(passes[0]) or spec.cell != direction[0][0].cell:
                    raise ValueError("it stacks cells that differ")
                if (spec.hidden_size, spec.bias) != (first.hidden_size, first.bias):
                    raise ValueError("its cells differ in their units or biases")
                weights |= {moved_to(k, name) + ending: array for name, array in arrays.items()}
        options: dict[str, Any] = {"layout": "batch_major", "num_layers": len(passes[0])}
        if reverse.cell != first.cell:
            options["reverse_cell"] = reverse.cell
        if len(passes[0]) > 1:
            options["merge_at"] = "end"
        return replace(first, **options | self.options), weights


@dataclass
class Model:
    layers: list[Layer] = field(default_factory=list)
    others: list[str] = field(default_factory=list)  # the names of those that are not recurrent


def _single(stored: StoredCell) -> tuple[Spec, Weights]:
    """One cell, as a net of one layer."""
    arrays = [read() for read in stored.weights]
    shapes = [array.shape for array in arrays]
    if len(arrays) not in (2, 3) or any(len(shape) != 2 or 0 in shape for shape in shapes[:2]):
        raise ValueError(f"expected two kernels and perhaps a bias, got the shapes {shapes[:4]}")
    units, columns = shapes[1]
    kind = stored.kind or cells.kind_with(columns / units)
    if shapes[2:] == [(2 * columns,)] and kind != "SimpleRNN":
        arrays = _from_cudnn(kind, *arrays)
    if len(arrays) == 3:
        reset_after = arrays[2].ndim == 2
    else:  # it came with Keras 2.1.5, and is the default since 3
        reset_after = bool(stored.config.get("reset_after", stored.kind is None))
    bias = "none" if len(arrays) == 2 else "both" if reset_after and kind == "GRU" else "input"
    dtype = "float64" if arrays[0].dtype == np.float64 else "float32"
    usual: Cell = cells.cell_of(kind, {}, reset_after)
    spec = Spec(usual, shapes[0][0], units, bias=bias, dtype=dtype)
    cell = cells.cell_of(kind, stored.config, reset_after)
    return replace(spec, cell=cell), imported(spec, arrays, "keras")


def _from_cudnn(kind: str, kernel: Array, recurrent: Array, bias: Array) -> list[Array]:
    """`CuDNNLSTM` and `CuDNNGRU` have two biases, and each gate's matrix in cuDNN's order."""
    plain = [
        np.hstack([gate.reshape(gate.shape[::-1]).T for gate in np.hsplit(one, cells.GATES[kind])])
        for one in (kernel, recurrent)
    ]
    biases = bias.reshape(2, -1)
    return [*plain, biases if kind == "GRU" else biases.sum(0)]


def stacks(model: Model) -> tuple[dict[str, list[Layer]], dict[str, str]]:
    """The stack that starts at each layer; and a summary of those that are no part of another."""
    if not model.layers:
        others = f"; its layers are {listing(model.others)}" if model.others else ""
        raise ValueError(f"it has no LSTM, GRU or SimpleRNN layer{others}")
    if len(model.layers) > MAX_RECURRENT_LAYERS:
        raise ValueError(f"it has over {MAX_RECURRENT_LAYERS:,} recurrent layers")
    links = [(one.below, one) for one in model.layers if one.below and one.continues(one.below)]
    users = Counter(lower for lower, _ in links)
    above = {lower: upper for lower, upper in links if users[lower] == 1}
    by_name = stacks_by_name({layer: layer.name for layer in model.layers}, above)
    uppers = set(above.values())
    return by_name, {
        name: summary(stack[0].described, len(stack))
        for name, stack in by_name.items()
        if stack[0] not in uppers
    }


def read(model: Model, prefix: str | None, depth: int | None) -> Selection:
    """The stack that starts at the chosen layer, or its first `depth` layers."""
    depth = None if depth is None else checked_size("num_layers", depth, MAX_LAYERS)
    by_name, listed = stacks(model)
    stack = by_name[chosen(prefix, listed, by_name)][:depth]
    spec = replace(stack[0].net[0], num_layers=sum(one.net[0].num_layers for one in stack))
    weights = dict(stack[0].net[1])
    for k, layer in enumerate(stack[1:], 1):
        weights |= {moved_to(k, name): array for name, array in layer.net[1].items()}
    warnings: dict[str, str] = {}
    for layer in stack:
        for warning in layer.warnings:
            warnings.setdefault(warning, f"the layer {layer.name!r} {warning}")
    others = [layer.name for layer in model.layers if layer not in stack] + model.others
    left_out = [f"the layers {listing(others)}"] if others else []
    return Selection(spec, weights, list(warnings.values()), left_out + stack[-1].left_out)
