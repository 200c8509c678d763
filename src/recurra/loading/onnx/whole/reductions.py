"""The operators that reduce or normalise along axes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from recurra.graph.axes import formulas, functions
from recurra.graph.operations import Op
from recurra.loading.onnx.whole import movement
from recurra.loading.onnx.whole.table import OPERATORS, NodeCall, operator
from recurra.loading.onnx.whole.tensor import FLOAT, INTEGER, Tensor, integers

Axes = Sequence[int]
_MOST_TERMS = 64  # of a product or a running sum, which are written out term by term


def total(x: Tensor, axes: Axes) -> Tensor:
    """Like the other reductions here, it keeps the axes, at length 1."""
    return x.reduce(Op.AXIS_SUM, axes, True)


def largest(x: Tensor, axes: Axes) -> Tensor:
    return x.reduce(Op.AXIS_MAX, axes, True)


def _order_reversed(x: Tensor) -> Tensor:
    """Maps the smallest value to the largest, for any dtype. It undoes itself."""
    if x.dtype.kind == "b":
        return x.apply("equal", 0)
    return x.like(~x.constant) if x.dtype.kind == "u" and x.constant is not None else -x


def mean(x: Tensor, axes: Axes) -> Tensor:
    if x.dtype.kind != "f":
        raise ValueError(f"it takes a mean of {x.dtype}")
    return total(x, axes) / math.prod(x.shape[axis] for axis in axes)


def _terms(x: Tensor, axis: int) -> tuple[Tensor, ...]:
    if x.shape[axis] > _MOST_TERMS:
        raise ValueError(f"it has {x.shape[axis]} terms; the limit is {_MOST_TERMS}")
    return movement.pieces(x, [1] * x.shape[axis], axis)


def _product(x: Tensor, axes: Axes) -> Tensor:
    if x.constant is not None:
        return x.like(x.constant.prod(tuple(axes), keepdims=True))
    for axis in axes:
        x = functools.reduce(Tensor.__mul__, _terms(x, axis))
    return x


def _reduction(function: Callable[[Tensor, Axes], Tensor]) -> Callable[..., Tensor]:
    def reduce(
        x: Tensor,
        axes: movement.Integers | None = None,
        *,
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Tensor:
        chosen = {*map(x.axis, integers(axes or (), "axes"))}
        chosen = chosen if chosen or noop_with_empty_axes else {*range(x.rank)}
        result = function(x, sorted(chosen))
        return result if keepdims else result.moved(lambda a: a.squeeze(tuple(chosen)))

    return reduce


_REDUCTIONS: dict[str, Callable[[Tensor, Axes], Tensor]] = {
    "Sum": total,
    "Mean": mean,
    "Max": largest,
    "Min": lambda x, axes: _order_reversed(largest(_order_reversed(x), axes)),
    "Prod": _product,
    "SumSquare": lambda x, axes: total(x * x, axes),
    "L1": lambda x, axes: total(x.apply("abs"), axes),
    "L2": lambda x, axes: total(x * x, axes).cast(FLOAT).apply("sqrt").cast(x.dtype),
    "LogSum": lambda x, axes: total(x, axes).apply("log"),
    "LogSumExp": formulas.logsumexp,
}
OPERATORS |= {f"Reduce{name}": _reduction(function) for name, function in _REDUCTIONS.items()}
OPERATORS["GlobalAveragePool"] = lambda x: mean(x, range(2, x.rank))
OPERATORS["GlobalMaxPool"] = lambda x: largest(x, range(2, x.rank))


@operator("ArgMax", "ArgMin")
def arg_extreme(
    x: Tensor, *, node: NodeCall, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Tensor:
    x = _order_reversed(x) if node.source.op_type == "ArgMin" else x
    x = x.moved(lambda a: np.flip(a, axis)) if select_last_index else x
    if x.constant is None:
        index = x.trace.computed(functions.argmax(x.value, axis, bool(keepdims)), INTEGER)
    else:
        index = x.trace.constant(x.constant.argmax(axis, keepdims=bool(keepdims)), INTEGER)
    return x.shape[axis] - 1 - index if select_last_index else index


@operator("CumSum")
def running_sum(x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    along, order = x.axis(integers(axis, "axis")[0]), -1 if reverse else 1
    terms = _terms(x, along)[::order]
    sums = [x.like(np.zeros(terms[0].shape))]
    for term in terms:
        sums.append(sums[-1] + term)
    return movement.concat(*(sums[:-1] if exclusive else sums[1:])[::order], axis=along)


@operator("Softmax", "LogSoftmax")
def softmax(x: Tensor, *, node: NodeCall, axis: int | None = None) -> Tensor:
    if node.opset < 13:  # it took all the axes from this one on
        axes: Axes = range(x.axis(1 if axis is None else axis), x.rank)
    else:
        axes = [-1 if axis is None else axis]
    return (formulas.softmax if node.source.op_type == "Softmax" else formulas.log_softmax)(x, axes)


def _standardised(x: Tensor, axes: Axes, epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    return formulas.standardised(x, lambda value: mean(value, axes), epsilon)


def per_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.reshape(-1, *(1,) * (x.rank - 2))


@operator("LayerNormalization")
def layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Tensor, ...]:
    y, *statistics = _standardised(x, range(x.axis(axis), x.rank), epsilon)
    return y * scale + (bias or 0), *statistics


@operator("RMSNormalization")
def rms_norm(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    return x * (1 / (mean(x * x, range(x.axis(axis), x.rank)) + epsilon).apply("sqrt")) * scale


@operator("InstanceNormalization")
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    y = _standardised(x, range(2, x.rank), epsilon)[0]
    return y * per_channel(scale, x) + per_channel(bias, x)


@operator("GroupNormalization")
def group_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    y = _standardised(x.reshape(x.shape[0], num_groups, -1), [2], epsilon)[0]
    y = y.reshape(x.shape[0], scale.size, -1)  # before opset 21, there is a scale for each group
    return (y * per_channel(scale, y) + per_channel(bias, y)).reshape(*x.shape)


@operator("BatchNormalization")
def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    centre: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Tensor:
    if training_mode or not spatial:
        raise ValueError("it is in training mode" if training_mode else "it is not spatial")
    factor = scale / (variance + epsilon).apply("sqrt")
    return x * per_channel(factor, x) + per_channel(bias - centre * factor, x)


@operator("LpNormalization")
def lp_norm(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    norm = _REDUCTIONS[f"L{p}"](x, [axis])
    return norm.apply("equal", 0).where(0, x / norm)
