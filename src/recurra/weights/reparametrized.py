"""Computes the weights that PyTorch's pruning, weight norm and spectral norm store in parts."""

import re
from collections.abc import Callable

import numpy as np

from recurra.base.checks import Array, Weights

_WEIGHT = r"\w+?_l\d+(?:_reverse)?|(?:weight|bias)_(?:ih|hh)"
SUFFIXES = r"(?:_(?:orig|mask|g|v|u|raw)){1,4}"
_HOOKED = re.compile(rf"({_WEIGHT})({SUFFIXES})")
_PARAMETRIZED = re.compile(r"parametrizations\.(\w+)\.(.*)")
_ALIGNED = 0.99  # the cosine between a vector and the next of its power iteration


def computed(arrays: Weights) -> Weights:
    """One module's arrays, with each weight as the module would use it in `eval()` mode."""
    plain: Weights = {}
    parted: dict[str, Weights] = {}
    for name, array in arrays.items():
        if match := _PARAMETRIZED.fullmatch(name) or _HOOKED.fullmatch(name):
            parted.setdefault(match[1], {})[match[2]] = array
        else:
            plain[name] = array
    with np.errstate(all="ignore"):  # a row of zeros gives NaN, as it does in PyTorch
        for name, parts in parted.items():
            if (weight := _weight(_pruned(parts))) is not None:
                plain[name] = weight
            elif any("original" in part for part in parts) or "_l" in name:
                raise ValueError(
                    f"{name} is parametrized, with the parts {sorted(parts)[:8]}, and a state dict "
                    "does not say how: load it into the module and use from_torch"
                )
            else:  # they may be weights of a user's cell
                plain |= {name + part: array for part, array in parts.items()}
    return plain


def _pruned(parts: Weights) -> Weights:
    """Pruning may act on the weight, or on one of the parts of another method."""
    parts = dict(parts)
    for stem in [part.removesuffix("_mask") for part in parts if part.endswith("_mask")]:
        original, mask = parts.get(f"{stem}_orig"), parts[f"{stem}_mask"]
        if original is not None and original.shape == mask.shape:
            del parts[f"{stem}_orig"], parts[f"{stem}_mask"]
            parts[stem] = original * mask.astype(original.dtype)
    return parts


def _weight_norm(g: Array, v: Array) -> Array | None:
    """The norm is over all axes but the one, if any, along which `g` lies."""
    kept = [axis for axis, size in enumerate(g.shape) if size != 1]
    if g.ndim not in (0, v.ndim) or len(kept) > 1 or any(g.shape[k] != v.shape[k] for k in kept):
        return None
    axes = tuple(axis for axis in range(v.ndim) if axis not in kept)
    norm = np.sqrt(np.square(v, dtype=np.float64).sum(axes, keepdims=True))
    return np.asarray(v * (g / norm), np.result_type(v, np.float32))


def _spectral_norm(weight: Array, u: Array, v: Array) -> Array | None:
    """`u` lies along the rows, unless the shapes or, in a square, the vectors show `dim=1`."""
    if not weight.ndim or not weight.size or u.ndim != 1 or v.ndim != 1:
        return None
    matrix = weight.reshape(len(weight), -1).astype(np.float64)
    fitting = [one for one in (matrix, matrix.T) if one.shape == (len(u), len(v))]
    if not fitting:
        return None
    cosines = [u @ one @ v / np.linalg.norm(one @ v) for one in fitting]
    chosen = fitting[-1] if cosines[-1] > max(cosines[0], _ALIGNED) else fitting[0]
    return np.asarray(weight / (u @ chosen @ v), np.result_type(weight, np.float32))


# The names of a method's parts, after the weight's own name, and what they make.
_METHODS: dict[tuple[str, ...], Callable[..., Array | None]] = {
    ("",): np.asarray,  # pruned, and nothing else
    ("_raw",): np.asarray,  # AWD-LSTM's weight drop, which acts only in training
    ("_g", "_v"): _weight_norm,
    ("original0", "original1"): _weight_norm,
    ("_orig", "_u", "_v"): _spectral_norm,
    ("original", "0._u", "0._v"): _spectral_norm,
}


def _weight(parts: Weights) -> Array | None:
    for names, method in _METHODS.items():
        if parts.keys() == set(names):
            return method(*(parts[name] for name in names))
    return None
