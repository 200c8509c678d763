"""Weight quantization: which matrix gets what format, and how it is rounded and stored.

Only the matrices of products are quantized. An integer matrix has a scale for each row.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from recurra.base.limits import dtype_named
from recurra.graph.nodes import OpNode
from recurra.graph.operations import Op
from recurra.graph.trace import X
from recurra.stack.schedule import Array, Pass, inference
from recurra.stack.spec import Spec

MAX_INTEGER_DEPTH = 1 << 14  # columns of an integer matrix
_INTEGERS = ("int8", "int16")


def formats(one: Pass, weight_dtype: str | None) -> dict[str, str]:
    """The format of each of a pass's matrices, by its name within the step.

    Under "int8", a matrix that meets the caller's own data gets 16 bits, as do those data: raw
    features can span orders of magnitude, which 8 bits do not hold.
    """
    if weight_dtype is None:
        return {}
    raw: set[OpNode] = set()
    result: dict[str, str] = {}
    for node in one.step.nodes:
        if node.op is Op.PRODUCT:
            name = node.attr.blocks[0].name
            wide = weight_dtype == "int8" and (node.args[0] in raw or result.get(name) == "int16")
            result[name] = "int16" if wide else weight_dtype
        elif node.op is Op.INPUT:
            if node.attr.name != X or not one.layer:
                raw.add(node)
        elif not node.op.bounded and not raw.isdisjoint(node.args):
            raw.add(node)
    return result


def stored_shapes(spec: Spec) -> dict[str, tuple[tuple[int, ...], np.dtype[Any]]]:
    """The shape and dtype of each array that `stored` gives."""
    quantized, result = _all_formats(spec), {}
    for name, shape, _ in spec.parameters.values():
        dtype = dtype_named(quantized.get(name, spec.compute_dtype))
        result[name] = shape, dtype
        if dtype.kind == "i":
            result[_scale_name(name)] = shape[:1], np.dtype(np.float32)
    return result


def check(spec: Spec, weights: Mapping[str, Array]) -> None:
    """Refuses weights that `spec.weight_dtype` cannot hold."""
    for name, form in _all_formats(spec).items():
        matrix = weights[name]
        if form in _INTEGERS and matrix.shape[1] > MAX_INTEGER_DEPTH:
            raise ValueError(
                f"weights[{name!r}] has {matrix.shape[1]} columns; "
                f"the limit with weight_dtype='int8' is {MAX_INTEGER_DEPTH}"
            )
        for extreme in matrix.min(), matrix.max():
            with np.errstate(over="ignore", invalid="ignore"):
                held = extreme if form in _INTEGERS else extreme.astype(dtype_named(form))
            if not np.isfinite(float(held)):
                raise ValueError(
                    f"weights[{name!r}] holds {extreme}, which is outside the range of "
                    f"weight_dtype={spec.weight_dtype!r}"
                )


def stored(spec: Spec, weights: Mapping[str, Array]) -> dict[str, Array]:
    """The weights in their quantized types, with the scales of those that are integers."""
    check(spec, weights)
    result = dict(weights)
    for name, form in _all_formats(spec).items():
        if form in _INTEGERS:
            convert = as_int8 if form == "int8" else _as_int16
            result[name], result[_scale_name(name)] = convert(weights[name])
        else:
            result[name] = weights[name].astype(dtype_named(form))
    return result


def restored(spec: Spec, arrays: Mapping[str, Array]) -> dict[str, Array]:
    """The weights that the result of `stored` stands for."""
    result = {name: arrays[name] for name in spec.parameters}
    for name, form in _all_formats(spec).items():
        result[name] = arrays[name].astype(np.float32)
        if form in _INTEGERS:
            result[name] *= arrays[_scale_name(name)][:, None]
    return result


def rounded(spec: Spec, weights: Mapping[str, Array]) -> dict[str, Array]:
    """The nearest weights that `spec.weight_dtype` holds. Rounding them again changes nothing."""
    return restored(spec, stored(spec, weights))


def as_int8(matrix: Array) -> tuple[Array, Array]:
    """Integers within 127, of which no two neighbours add up to more than 128; and the scales.

    AVX2 adds two products of bytes in 16 bits, with saturation, and 255 * 128 just fits. This
    costs half a bit in a row of normally distributed weights, and none in a row with outliers.
    """
    wide = matrix.astype(np.float64)
    pairs = np.abs(wide[:, 1:] + wide[:, :-1]).max(axis=1, initial=0)
    limit = np.maximum(np.maximum(pairs, np.abs(wide).max(axis=1) * 128 / 127), 2.0**-110)
    fraction, exponent = np.frexp(limit / 128)  # with 16 bits, scale * integer is exact in float32
    scales = np.ldexp(np.rint(fraction * 2**16), exponent - 16)
    return np.rint(wide * 128 / limit[:, None]).astype(np.int8), scales.astype(np.float32)


def _as_int16(matrix: Array) -> tuple[Array, Array]:
    exponents = np.maximum(np.frexp(np.abs(matrix).max(axis=1))[1] - 15, -126)
    integers = np.rint(np.ldexp(matrix, -exponents[:, None])).clip(-32767, 32767)
    return integers.astype(np.int16), np.ldexp(np.float32(1), exponents)


def _all_formats(spec: Spec) -> dict[str, str]:
    schedule = inference(spec)
    return {
        name + one.suffix: form
        for one in schedule.passes
        for name, form in formats(one, schedule.weight_dtype).items()
    }


def _scale_name(name: str) -> str:
    return f"{name}.scale"
