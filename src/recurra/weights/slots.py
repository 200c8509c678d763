"""Lists a layout's arrays for one spec, and where each gate's block lies within them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from numpy.typing import NDArray

from recurra.cells import AUGRU, GRU, LSTM
from recurra.cells.classic import BIASED_GATES
from recurra.stack.spec import Spec, suffix
from recurra.weights.features import cells_of, kind_of, one_input_width
from recurra.weights.layout import OWN_GATES, Part, WeightLayout, WeightTensor


class Term(NamedTuple):
    """One gate's rows of one of our weights."""

    name: str
    rows: slice


class GateBlock(NamedTuple):
    """A view of one gate in a system's array, oriented as ours. It is the sum of its terms."""

    owner: LayerDirection
    stem: str
    gate: str
    view: NDArray[Any]
    terms: list[Term]


class LayerDirection:
    """One direction of one layer."""

    def __init__(self, spec: Spec, layer: int, direction: int) -> None:
        self.spec, self.layer, self.direction = spec, layer, direction
        self.cell = cells_of(spec)[direction]
        self.kind = kind_of(self.cell)
        self._suffix = suffix(layer, direction)

    def shape(self, stem: str) -> tuple[int, ...] | None:
        parameter = self.spec.parameters.get(stem + self._suffix)
        return parameter.shape if parameter else None

    def height(self, stem: str) -> int:
        projects = stem == "weight_hr" and isinstance(self.cell, LSTM)
        return self.spec.state_sizes[0] if projects else self.spec.hidden_size

    def terms(self, stem: str, gate: str) -> list[Term]:
        """The gate's block, or nothing if the spec leaves it out."""
        gates = OWN_GATES[self.kind]
        if stem == "peephole":
            stem, gates = f"peephole_{gate}", gate
        elif stem == "weight_hr":
            gates = gate
        elif stem.startswith("bias") and isinstance(self.cell, GRU | AUGRU):
            gates = BIASED_GATES[self.cell.biases]
        if gate not in gates or self.shape(stem) is None:
            return []
        start = gates.index(gate) * self.height(stem)
        return [Term(stem + self._suffix, slice(start, start + self.height(stem)))]


class LayoutArray:
    """One array of a layout, or one stretch of its flat vector."""

    def __init__(
        self, layout: WeightLayout, tensor: WeightTensor, passes: list[LayerDirection], name: str
    ) -> None:
        self.tensor, self.passes, self.name, self._layout = tensor, passes, name, layout
        first, stems = passes[0], tensor.parts[0].stems
        self.is_matrix = stems[0].startswith("weight")
        self._blocks: list[tuple[Part, str]] = [
            (part, gate) for part in tensor.parts for gate in part.gates or layout.gates(first.kind)
        ]
        self._height = first.height(stems[0])
        self._widths = {s: shape[-1] for s in stems if self.is_matrix and (shape := first.shape(s))}
        self.holds = any(first.terms(s, gate) for part, gate in self._blocks for s in part.stems)
        self.exists = {
            "holds": self.holds,
            "any bias": bool(first.shape("bias_ih") or first.shape("bias_hh")),
            "always": True,
        }[tensor.exists]
        self.shape = (*self._leading_axes(), *self._own_axes())
        self.size = math.prod(self.shape)

    def slots(self, array: NDArray[Any]) -> Iterator[GateBlock]:
        """The gate blocks of an array, as views that are writable if it is C-contiguous."""
        rows, columns = len(self._blocks) * self._height, sum(self._widths.values())
        each: NDArray[Any]
        if not self.is_matrix:
            each = array.reshape(len(self.passes), rows)
        elif self._layout.transposed:
            each = array.reshape(len(self.passes), columns, rows).swapaxes(1, 2)
        else:
            each = array.reshape(len(self.passes), rows, columns)
        for owner, whole in zip(self.passes, each, strict=True):
            for k, (part, gate) in enumerate(self._blocks):
                block, start = whole[k * self._height : (k + 1) * self._height], 0
                if not self.is_matrix:
                    terms = [term for stem in part.stems for term in owner.terms(stem, gate)]
                    yield GateBlock(owner, part.stems[0], gate, block, terms)
                for stem, width in self._widths.items():
                    view, start = block[:, start : start + width], start + width
                    yield GateBlock(owner, stem, gate, view, owner.terms(stem, gate))

    def _leading_axes(self) -> tuple[int, ...]:
        directions = self.passes[0].spec.directions
        return {
            "pass": (),
            "layer": (directions,),
            "stack": (len(self.passes) // directions, directions),
        }[self._layout.scope]

    def _own_axes(self) -> tuple[int, ...]:
        units: tuple[int, ...] = (len(self._blocks) * self._height,)
        if self.tensor.by_part:
            units = (len(self.tensor.parts), units[0] // len(self.tensor.parts))
        elif self._layout.by_gate and "weight_hr" not in self.tensor.parts[0].stems:
            units = (len(self._blocks), self._height)
        if not self.is_matrix:
            return units
        columns = sum(self._widths.values())
        return (columns, *units) if self._layout.transposed else (*units, columns)


def entries(layout: WeightLayout, spec: Spec) -> list[LayoutArray]:
    """A layout's arrays in the system's order, with optional vectors that the spec lacks."""
    groups = _groups(layout, spec)
    found = [
        LayoutArray(layout, tensor, group, _name(layout, tensor.name, group[0], groups))
        for group in groups
        for tensor in layout.tensors
        if group[0].kind in tensor.kinds
    ]
    if layout.flat:
        return sorted((one for one in found if one.exists), key=lambda one: not one.is_matrix)
    return [one for one in found if one.exists or not one.is_matrix]


def _groups(layout: WeightLayout, spec: Spec) -> list[list[LayerDirection]]:
    """The passes that share each set of arrays."""
    layers = [
        [LayerDirection(spec, k, d) for d in range(spec.directions)] for k in range(spec.num_layers)
    ]
    passes = [one for layer in layers for one in layer]
    apart = spec.directions == 1 or spec.merge_at == "end"
    if layout.scope == "pass":
        if apart:  # one whole stack, then the other
            passes.sort(key=lambda one: one.direction)
        return [[one] for one in passes]
    stacks = apart and one_input_width(spec) and not spec.inputs
    return [passes] if layout.scope == "stack" and stacks else layers


def _name(
    layout: WeightLayout, name: str, first: LayerDirection, groups: list[list[LayerDirection]]
) -> str:
    """A system that has no names for a stack's layers gets our suffixes, where they are needed."""
    if layout.names:
        return layout.names[first.direction].format(name=name, layer=first.layer)
    layer = f"_l{first.layer}" if groups[-1][0].layer else ""
    return name + layer + ("_reverse" if first.direction else "")
