"""Converts weights between Recurra's arrays and another system's layout."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from recurra.base.checks import Weights, as_weight, check_names, check_type
from recurra.base.limits import checked_choice
from recurra.cells import LSTM
from recurra.stack.spec import Spec, traced_cells
from recurra.stack.weight_dtypes import rounded
from recurra.stack.weights import checked_weights
from recurra.weights.features import cells_of, require_same_maths
from recurra.weights.layout import WeightLayout
from recurra.weights.slots import GateBlock, LayerDirection, LayoutArray, entries
from recurra.weights.table import LAYOUTS

Arrays = Mapping[str, ArrayLike] | Sequence[ArrayLike] | NDArray[Any]

SYSTEMS = tuple(LAYOUTS)


def exported(spec: Spec, weights: Mapping[str, ArrayLike], system: str) -> Weights:
    """Fresh arrays with the system's names, shapes and order.

    Raises ValueError, with the reason, if the system cannot compute what the spec describes.
    """
    layout = _layout(spec, system)
    ours = dict(rounded(spec, checked_weights(spec, weights, copy=False)))
    if "forget_bias" not in layout.features and (plain := without_forget_bias(spec)) is not spec:
        spec, ours = plain, _with_forget_bias_added(spec, plain, ours)
    require_same_maths(layout, spec)
    wanted = [entry for entry in entries(layout, spec) if entry.exists]
    dtype = spec.compute_dtype
    arrays = {name: np.zeros(shape, dtype) for name, shape in _shapes(layout, wanted).items()}
    for _, slot in _slots(layout, wanted, arrays):
        if blocks := [ours[name][rows] for name, rows in slot.terms]:
            slot.view[...] = sum(blocks[1:], blocks[0])
    return arrays


def imported(spec: Spec, arrays: Arrays, system: str) -> Weights:
    """The weights for `spec`, from a system's arrays: by name, or as a list in its own order.

    Where the system has one bias and the spec two, the input's gets it and the other is zero.
    """
    layout = _layout(spec, system)
    require_same_maths(layout, spec)
    return read(layout, spec, arrays)


def views(
    spec: Spec, flat: NDArray[Any], system: str
) -> dict[tuple[int, int], tuple[NDArray[Any] | None, NDArray[Any] | None]]:
    """The matrix and the bias within a flat buffer, by pseudo-layer and id, as cuDNN counts them.

    Nothing is copied. A piece that the spec leaves out is None.
    """
    layout = _layout(spec, system)
    checked_choice("system", system, tuple(name for name in LAYOUTS if LAYOUTS[name].flat))
    if not isinstance(flat, np.ndarray) or flat.ndim != 1 or not flat.flags.c_contiguous:
        raise TypeError("flat must be a contiguous NumPy array with one axis")
    require_same_maths(layout, spec)
    wanted = entries(layout, spec)
    gates = layout.gates(wanted[0].passes[0].kind)
    ids = range(2 * len(gates) + isinstance(spec.cell, LSTM))
    pieces: dict[tuple[int, int], list[NDArray[Any] | None]] = {
        (index, k): [None, None] for index in range(spec.num_layers * spec.directions) for k in ids
    }
    for entry, slot in _slots(layout, wanted, _checked(layout, wanted, flat)):
        index = slot.owner.layer * spec.directions + slot.owner.direction
        side = ("ih", "hh", "hr").index(slot.stem[-2:])
        k = side * len(gates) + (0 if slot.stem == "weight_hr" else gates.index(slot.gate))
        pieces[index, k][0 if entry.is_matrix else 1] = slot.view
    return {key: (matrix, bias) for key, (matrix, bias) in pieces.items()}


def read(layout: WeightLayout, spec: Spec, given: Arrays) -> Weights:
    """As `imported`, without the check that the system computes the same maths."""
    wanted = entries(layout, spec)
    arrays = _checked(layout, wanted, given)
    ours = _zeros(spec)
    for entry, slot in _slots(layout, wanted, arrays):
        if slot.terms:
            name, rows = slot.terms[0]
            ours[name][rows] = slot.view
        elif slot.view.any():
            raise ValueError(
                f"{layout.flat or entry.name} holds a {slot.stem} for gate {slot.gate!r} that is "
                "not zero, and the spec has no such weight: see its bias=, and its cell's options"
            )
    return ours


def _layout(spec: Spec, system: str) -> WeightLayout:
    check_type("spec", spec, Spec)
    checked_choice("system", system, SYSTEMS)
    return LAYOUTS[system]


def _shapes(layout: WeightLayout, wanted: list[LayoutArray]) -> dict[str, tuple[int, ...]]:
    if layout.flat:
        return {layout.flat: (sum(entry.size for entry in wanted),)}
    return {entry.name: entry.shape for entry in wanted}


def _slots(
    layout: WeightLayout, wanted: list[LayoutArray], arrays: Weights
) -> Iterator[tuple[LayoutArray, GateBlock]]:
    start = 0
    for entry in wanted:
        stretch, start = slice(start, start + entry.size), start + entry.size
        array = arrays[layout.flat][stretch] if layout.flat else arrays.get(entry.name)
        if array is not None:
            yield from ((entry, slot) for slot in entry.slots(array))


def _checked(layout: WeightLayout, wanted: list[LayoutArray], given: Arrays) -> Weights:
    shapes = _shapes(layout, wanted)
    usual = list(_shapes(layout, [entry for entry in wanted if entry.exists]))
    if layout.flat and hasattr(given, "__array__"):
        given = [as_weight(layout.flat, given)]
    if isinstance(given, list | tuple):
        if len(given) != len(usual):
            raise ValueError(f"got {len(given)} arrays; for this spec {layout.title} has {usual}")
        given = dict(zip(usual, given, strict=True))
    if not isinstance(given, Mapping):
        raise TypeError(f"arrays must be a dict or a list of arrays, got {type(given).__name__}")
    needed = _shapes(layout, [entry for entry in wanted if entry.holds or layout.flat])
    check_names(f"for this spec {layout.title} has {usual}", given, needed, shapes)
    arrays = {name: as_weight(name, given[name]) for name in given}
    for name, array in arrays.items():
        if array.shape != shapes[name]:
            raise ValueError(
                f"{name} has shape {array.shape}; for this spec {layout.title}'s is {shapes[name]}"
            )
    return arrays


def without_forget_bias(spec: Spec) -> Spec:
    """The spec that has the same maths once `forget_bias` is added to the forget gate's bias."""
    cells = cells_of(spec)
    plain = [replace(cell, forget_bias=0) if type(cell) is LSTM else cell for cell in cells]
    if not all(one.shipped for one in traced_cells(spec)) or tuple(plain) == cells:
        return spec
    return replace(
        spec,
        cell=plain[0],
        reverse_cell=plain[1] if spec.reverse_cell else None,
        bias="input" if spec.bias == "none" else spec.bias,
    )


def _with_forget_bias_added(spec: Spec, plain: Spec, weights: Weights) -> Weights:
    weights = _zeros(plain) | weights
    for layer in range(spec.num_layers):
        for direction, cell in enumerate(cells_of(spec)):
            if isinstance(cell, LSTM):
                owner = LayerDirection(plain, layer, direction)
                ((name, rows),) = owner.terms("bias_ih", "f") or owner.terms("bias_hh", "f")
                weights[name] = weights[name].copy()
                weights[name][rows] += cell.forget_bias
    return weights


def _zeros(spec: Spec) -> Weights:
    return {name: np.zeros(one.shape, spec.compute_dtype) for name, one in spec.parameters.items()}
