"""Checks a caller's weights against the parameters that a Spec declares."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from recurra.base.checks import Weights, as_weight, check_names
from recurra.base.limits import require_memory
from recurra.stack.spec import Spec


def checked_weights(spec: Spec, weights: Any, copy: bool) -> Weights:
    """The weights as C-contiguous arrays of the spec's compute type."""
    if not isinstance(weights, Mapping):
        raise TypeError(f"weights must map names to arrays, got {type(weights).__name__}")
    check_names("weights do not fit the spec", weights, spec.parameters, spec.parameters)
    arrays = {name: as_weight(f"weights[{name!r}]", weights[name]) for name in spec.parameters}
    dtype = np.dtype(spec.compute_dtype)
    for name, array in arrays.items():
        if array.shape != (shape := spec.parameters[name].shape):
            raise ValueError(f"weights[{name!r}] has shape {array.shape}; expected {shape}")
    size = sum(array.size for array in arrays.values()) * dtype.itemsize
    require_memory("the weights, with their packed copy,", 2 * size)
    return {n: np.array(a, dtype, order="C", copy=copy or None) for n, a in arrays.items()}
