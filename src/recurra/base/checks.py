"""Validates single arguments: arrays, lengths and names. Each error names its argument."""

from __future__ import annotations

from collections.abc import Collection, Container, Iterable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from recurra.base.limits import dtype_named, require_memory

Array = NDArray[Any]
Weights = dict[str, Array]
States = tuple[Array, ...]
MAX_COUNT = (1 << 63) - 1  # steps or rows
HALVES = ("float16", "bfloat16")
_MOST_LISTED = 16  # names in a message


def as_array(name: str, value: Any) -> Array:
    if isinstance(value, np.ndarray):
        if hasattr(value, "mask"):
            raise TypeError(f"{name} is a masked array; use lengths to leave steps out")
    elif str(getattr(value, "dtype", "")) == "torch.bfloat16":  # which PyTorch will not hand over
        return np.asarray(value.float()).astype(dtype_named("bfloat16"))
    try:
        return np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is not a regular array of numbers: {error}") from None


def as_weight(name: str, value: Any) -> Array:
    """An array of real numbers, also from a tensor on a GPU, with a gradient or in bfloat16."""
    if hasattr(value, "detach"):
        half = value.is_floating_point() and value.element_size() < 4
        value = (value.float() if half else value).numpy(force=True)
    if not np.can_cast((array := as_array(name, value)).dtype, np.float64, "same_kind"):
        raise TypeError(f"{name} has dtype {array.dtype}; expected real numbers")
    return array


def check_type(name: str, value: Any, kind: type) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be a recurra.{kind.__name__}, got {type(value).__name__}")


def check_names(
    problem: str, given: Collection[str], needed: Iterable[str], allowed: Container[str]
) -> None:
    missing = [name for name in needed if name not in given]
    extra = [name for name in given if name not in allowed]
    if missing or extra:
        raise ValueError(f"{problem}: missing {_listed(missing)}, unexpected {_listed(extra)}")


def checked_array(
    name: str,
    value: Any,
    dtype: np.dtype[Any],
    shape: tuple[int, ...] | None = None,
    also: Collection[str] = (),
) -> Array:
    """An array of `dtype`, or of a type in `also`.

    Lists are converted. Arrays are not, as a silent cast would cost time or precision.
    """
    is_list = isinstance(value, list | tuple)
    if not is_list and not hasattr(value, "__array__"):
        raise TypeError(f"{name} must be an array, got {type(value).__name__}")
    array = as_array(name, value)
    if is_list:
        kind = np.float32 if dtype.name in HALVES else dtype
        if not array.size or np.can_cast(array.dtype, kind, "same_kind"):
            array = array.astype(dtype)
    if array.dtype != dtype and not (array.dtype.isnative and array.dtype.name in also):
        raise TypeError(f"{name} has dtype {array.dtype}; expected {dtype}")
    if shape is not None and array.shape != shape:
        raise ValueError(f"{name} has shape {array.shape}; expected {shape}")
    return array


def checked_out(name: str, out: Any, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
    if not isinstance(out, np.ndarray):
        raise TypeError(f"{name} must be a NumPy array, got {type(out).__name__}")
    array = checked_array(name, out, dtype, shape)
    if not array.flags.writeable:
        raise ValueError(f"{name} is read-only")
    if not array.flags.forc and _overlaps_itself(array):
        raise ValueError(f"{name} is a broadcast or overlapping view: its elements share memory")
    return array


def checked_target(name: str, value: Any, dtype: DTypeLike, shape: tuple[int, ...]) -> Array:
    """A writable, C-contiguous and aligned array, for native code to fill."""
    array = checked_out(name, value, np.dtype(dtype), shape)
    if not (array.flags.c_contiguous and array.flags.aligned):
        raise ValueError(f"{name} must be C-contiguous and aligned")
    return array


def checked_flat(name: str, value: Any, dtype: DTypeLike, needed: int, source: str) -> Array:
    """A buffer of at least `needed` elements, a size that the function `source` gives."""
    array = checked_target(name, value, dtype, getattr(value, "shape", ()))
    if array.ndim != 1 or len(array) < needed:
        raise ValueError(
            f"{name} has shape {array.shape}; expected ({needed},) or longer, from {source}"
        )
    return array


def checked_lengths(lengths: Any, batch: int | None, steps: int) -> Array:
    array = as_array("lengths", lengths)
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"lengths has dtype {array.dtype}; expected integers")
    if array.ndim != 1 or batch not in (None, len(array)):
        raise ValueError(f"lengths has shape {array.shape}; expected ({batch or 'batch'},)")
    require_memory("lengths, with their order,", 24 * len(array))  # they may be a broadcast view
    checked = array.astype(np.int64)
    unsigned = checked.view(np.uint64)  # a negative length is now a huge one
    if len(array) and unsigned[unsigned.argmax()] > steps:
        row = int((unsigned > steps).argmax())
        raise ValueError(f"lengths[{row}] is {array[row]}; expected 0 to {steps}, the steps in x")
    return checked


def checked_packed_lengths(lengths: Any, name: str, total: int) -> tuple[Array, Array]:
    """The lengths of the packed array `name`, which has `total` rows, and each step's live rows."""
    lengths = checked_lengths(lengths, None, total)
    if (lengths[1:] > lengths[:-1]).any():
        raise ValueError("lengths must not increase from row to row in packed data")
    if lengths.sum() != total:
        raise ValueError(f"lengths add up to {lengths.sum()}; expected {total}, the rows of {name}")
    require_memory("the offsets of the packed steps", 32 * int(lengths[:1].sum()))
    return lengths, conjugate(lengths)


def conjugate(counts: Array) -> Array:
    """From packed rows' lengths, the live rows of each step; and from those, the lengths."""
    return np.asarray(len(counts) - np.bincount(counts).cumsum()[:-1])


def _listed(names: list[str]) -> str:
    rest = f" and {len(names) - _MOST_LISTED:,} more" if len(names) > _MOST_LISTED else ""
    return f"{names[:_MOST_LISTED]}{rest}"


def _overlaps_itself(array: Array) -> bool:
    covered = array.itemsize
    for stride, size in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if size > 1 and stride < covered:
            return True
        covered += stride * (size - 1)
    return False
