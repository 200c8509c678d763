"""Resize, one axis at a time: each element is one of the input's, or lies between two."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from recurra.base.checks import Array
from recurra.loading.onnx.whole import movement
from recurra.loading.onnx.whole.table import NodeCall, operator
from recurra.loading.onnx.whole.tensor import Tensor, check_size, integers

# (the new positions, the scale, the old length, the new length) -> where they lie in the input
_COORDINATES: dict[str, Callable[[Array, float, int, int], Array]] = {
    "half_pixel": lambda k, scale, old, new: (k + 0.5) / scale - 0.5,
    "pytorch_half_pixel": lambda k, scale, old, new: ((k + 0.5) / scale - 0.5) * (new > 1),
    "align_corners": lambda k, scale, old, new: k * (old - 1) / max(new - 1, 1),
    "asymmetric": lambda k, scale, old, new: k / scale,
}
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda places: np.ceil(places - 0.5),
    "round_prefer_ceil": lambda places: np.floor(places + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


@operator("Resize")
def resize(
    x: Tensor,
    region: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    node: NodeCall,
    antialias: int = 0,
    axes: Sequence[int] = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    """The attributes that it ignores concern only the modes that it refuses."""
    plain = node.opset >= 11 and not antialias and keep_aspect_ratio_policy == "stretch"
    coordinates = _COORDINATES.get(coordinate_transformation_mode)
    modes = ("nearest", "linear") if x.dtype.kind == "f" else ("nearest",)
    if not plain or not coordinates or mode not in modes:
        raise ValueError("Recurra compiles only its plain nearest and linear modes")
    given = x
    for k, axis in enumerate(map(x.axis, axes or range(x.rank))):
        old = x.shape[axis]
        if scales and scales.size:
            new = math.floor(np.float32(old) * (scale := scales.known("scale")[k]))
        else:
            scale = np.float32((new := integers(sizes or (), "size")[k]) / old)
        if scale == 1:
            continue
        check_size([x.size // old, new])
        places = coordinates(np.arange(new, dtype=np.float32), scale, old, new).clip(0, old - 1)
        below = np.floor(places) if mode == "linear" else _ROUNDINGS[nearest_mode](places)
        result = _picked(x, below, axis)
        if mode == "linear":
            share = x.like((places - below).reshape(-1, *(1,) * (x.rank - 1 - axis)))
            result = result * (1 - share) + _picked(x, np.ceil(places), axis) * share
        x = result
    return given if x.shape == given.shape else x  # as ONNX Runtime, whatever the scales


def _picked(x: Tensor, places: Array, axis: int) -> Tensor:
    return movement.gather(x, x.trace.constant(places, np.int64), axis=axis)
