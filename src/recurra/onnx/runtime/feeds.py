"""Makes a model's input from the shapes and values given to `recurra inspect`."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from recurra.base.memory import allocate
from recurra.loading import archive
from recurra.loading.onnx.whole import states
from recurra.stack.schedule import Array

_NUMPY_NAMES = {"float": "float32", "double": "float64"}


def made(
    inputs: Sequence[Any],
    shapes: Mapping[str, str],
    values: Mapping[str, str],
    lengths: Collection[str],
) -> dict[str, Array]:
    """`inputs` is from `get_inputs`. Those in `lengths` decide the work, so they get no default."""
    names = [one.name for one in inputs]
    named = sorted(
        {size for one in inputs for size in one.shape or () if size and isinstance(size, str)}
    )
    if unknown := [name for name in shapes if name not in (*names, *named)]:
        raise ValueError(f"--shape names {unknown[0]!r}; the inputs are {names}, the sizes {named}")
    if unknown := [name for name in values if name not in names]:
        raise ValueError(f"--value names {unknown[0]!r}; the inputs are {names}")
    if missing := [name for name in names if name in lengths and name not in values]:
        raise ValueError(f"{missing[0]!r} holds the rows' lengths: give --value {missing[0]}=STEPS")
    sizes = {name: _sizes(name, text) for name, text in shapes.items()}
    sizes = {name: [n] for name, n in named_sizes(inputs, sizes).items()} | sizes
    random, feed = np.random.default_rng(0), {}
    for one in inputs:
        if (text := values.get(one.name, "")).endswith(".npy"):
            feed[one.name] = archive.read_npy(text).astype(dtype_of(one))
        elif not one.type.startswith("optional"):
            feed[one.name] = array = allocate(repr(one.name), _shape(one, sizes), dtype_of(one))
            default = random.standard_normal(array.shape) if array.dtype.kind == "f" else 1
            try:
                array[...] = array.dtype.type(text) if text else default
            except (ValueError, OverflowError):
                problem = f"must be a .npy file or a number that {array.dtype} holds"
                raise ValueError(f"--value for {one.name!r} {problem}, got {text!r}") from None
    return feed


def named_sizes(inputs: Sequence[Any], shapes: Mapping[str, Sequence[int]]) -> dict[str, int]:
    """The sizes that the model leaves open by name, as far as some inputs' shapes tell."""
    pairs = (zip(one.shape or (), shapes.get(one.name, ()), strict=False) for one in inputs)
    return {name: size for pair in pairs for name, size in pair if name and isinstance(name, str)}


def _sizes(name: str, text: str) -> list[int]:
    parts = text.replace("x", ",").strip("[]()").split(",")
    if not all(part.strip().isdecimal() and int(part) for part in parts):
        raise ValueError(f"--shape for {name!r} takes sizes above 0, as in 100,1,40; got {text!r}")
    return [int(part) for part in parts]


def _shape(one: Any, sizes: Mapping[str, list[int]]) -> tuple[int, ...]:
    if one.name in sizes:
        return tuple(sizes[one.name])
    shape = [n for size in one.shape for n in sizes.get(size, [size])]
    if not all(isinstance(size, int) for size in shape):
        example = ",".join(str(size) if isinstance(size, int) else "N" for size in shape)
        raise ValueError(
            f"the model leaves the shape of {one.name!r} open, as {states.text(shape)}: "
            f"give --shape {one.name}={example}"
        )
    return tuple(shape)


def dtype_of(one: Any) -> np.dtype[Any]:
    name = one.type.removeprefix("optional(").removeprefix("tensor(").rstrip(")")
    if not name.startswith(("int", "uint", "float", "bool")) and name not in _NUMPY_NAMES:
        raise TypeError(f"cannot make up a {one.type} for the input {one.name!r}")
    return np.dtype(_NUMPY_NAMES.get(name, name))
