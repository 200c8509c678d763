"""NumPy's two notations for axes, square brackets and `einsum`'s subscripts, on a cell's values."""

import operator
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from recurra.graph.axes import functions
from recurra.graph.axes.einsum import pairwise
from recurra.graph.axes.index_maps import row_major
from recurra.graph.axes.shaped import Shaped


def indexed(value: Shaped, items: Sequence[Any]) -> Shaped:
    """`value[*items]`. The axes of an item that is a value stand where that item does."""
    spare = len(value.shape) - sum(item is not None and item is not ... for item in items)
    if spare < 0:
        raise IndexError(f"there are too many indices for a value of shape {value.shape}")
    dots = [k for k, item in enumerate(items) if item is ...] or [len(items)]
    if len(dots) > 1 or sum(isinstance(item, Shaped) for item in items) > 1:
        raise IndexError("square brackets may hold at most one `...` and one of the cell's values")
    axes = zip(value.shape, row_major(value.shape), strict=True)
    shape: list[int] = []
    strides, offset, lookup = [], 0, None
    for item in [*items[: dots[0]], *[slice(None)] * spare, *items[dots[0] + 1 :]]:
        length, stride = (1, 0) if item is None else next(axes)
        if isinstance(item, Shaped):
            lookup = item, len(shape)
        picked = (
            range(length) if item is None or isinstance(item, Shaped) else _picked(length, item)
        )
        if isinstance(picked, range):
            shape.append(len(picked))
            strides.append(picked.step * stride)
        offset += (picked.start if isinstance(picked, range) else picked) * stride
    result = value.strided(tuple(shape), strides, offset)
    return functions.take(result, *lookup) if lookup else result


def _picked(length: int, item: Any) -> range | int:
    if isinstance(item, slice):
        if not (picked := range(length)[item]):
            raise IndexError(f"{item} of an axis of length {length} is empty")
        return picked
    if isinstance(item, bool) or not hasattr(item, "__index__") or np.ndim(item):
        raise TypeError(
            "an index must be an integer, a slice, None, `...` or one of the cell's values; "
            f"got {type(item).__name__}"
        )
    if not -length <= (index := operator.index(item)) < length:
        raise IndexError(f"index {index} is outside an axis of length {length}")
    return index % length


def einsum(subscripts: str, values: Sequence[Shaped]) -> Shaped:
    form = r"([a-zA-Z,]*)->([a-zA-Z]*)"
    if not isinstance(subscripts, str) or not (
        found := re.fullmatch(form, subscripts.replace(" ", ""))
    ):
        raise ValueError(f'einsum takes letters and a result, as in "ij,j->i"; got {subscripts!r}')
    terms, result = found[1].split(","), found[2]
    if [len(term) for term in terms] != [len(value.shape) for value in values]:
        shapes = ", ".join(str(value.shape) for value in values)
        raise ValueError(f"{subscripts!r} does not fit values of shapes {shapes}")
    if len(set(result)) < len(result) or not set(result) <= set(found[1]):
        raise ValueError(f"the result of {subscripts!r} must have distinct letters of its operands")
    if len(values) == 1:
        terms, values = [*terms, ""], [*values, Shaped.full((), 1)]
    return pairwise(functions.contract, values, terms, result)
