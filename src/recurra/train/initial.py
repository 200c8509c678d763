"""The weights that training starts from."""

import math

import numpy as np

from recurra.base.checks import check_type
from recurra.base.limits import require_memory
from recurra.stack.schedule import Array
from recurra.stack.spec import Spec


def initial_weights(spec: Spec, seed: int | np.random.Generator | None = None) -> dict[str, Array]:
    """Each weight at its declared value, or else uniform within `1 / sqrt(hidden_size)`."""
    check_type("spec", spec, Spec)
    count = sum(math.prod(parameter.shape) for parameter in spec.parameters.values())
    require_memory("drawing the weights", count * np.dtype(np.float64).itemsize)
    random, bound = np.random.default_rng(seed), spec.hidden_size**-0.5
    return {
        name: np.full(shape, initial, spec.compute_dtype)
        if initial is not None
        else random.uniform(-bound, bound, shape).astype(spec.compute_dtype)
        for name, shape, initial in spec.parameters.values()
    }
