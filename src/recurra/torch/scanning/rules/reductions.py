"""Operators along axes: sums, extremes, norms, running totals and sorting."""

import itertools
import math
import operator
from typing import Any

from recurra.graph.axes import formulas, functions
from recurra.torch.scanning.rules.arithmetic import logaddexp, power
from recurra.torch.scanning.rules.table import Context, rule
from recurra.torch.scanning.values import Axes, Operand, Value, concat, lifted, where

MOST_UNROLLED = 64  # elements of an axis that a rule may take one by one

rule("mean")(lambda x, dim=None, keepdim=False, dtype=None: x.mean(dim))
rule("amax max")(lambda x, dim=None, keepdim=False: x.max(dim))
rule("amin min")(lambda x, dim=None, keepdim=False: -(-x).max(dim))
rule("aminmax")(lambda x, dim=None, keepdim=False: (-(-x).max(dim), x.max(dim)))
rule("any _is_any_true")(lambda x, dim=None, keepdim=False: x.truth().max(dim))
rule("all _is_all_true")(lambda x, dim=None, keepdim=False: ~(~x.truth()).max(dim))
rule("count_nonzero")(lambda x, dim=None: x.truth().sum(dim))
rule("logsumexp")(lambda x, dim, keepdim=False: formulas.logsumexp(x, x.axes(dim)))
rule("_assert_async", context=True)(lambda at, condition, *_: at.require(condition))


def unrolled(x: Value, axis: int) -> list[Value]:
    if x.shape[axis] > MOST_UNROLLED:
        raise NotImplementedError(f"along more than {MOST_UNROLLED} elements")
    return x.slices(axis)


@rule("sum", context=True, grows=True)
def _sum(
    at: Context, x: Value, dim: Axes = None, keepdim: bool = False, dtype: Any = None
) -> Value:
    return (x if at.is_float else x.trunc()).sum(dim)


@rule("argmax")
def _argmax(x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    return x.reshape([x.size]).argmax(0) if dim is None or not x.ndim else x.argmax(dim)


rule("argmin")(lambda x, dim=None, keepdim=False: _argmax(-x, dim))


@rule("max.dim", context=True)
def first_max(at: Context, x: Value, dim: int, keepdim: bool = False) -> tuple[Value, Value]:
    """Unlike `amax`, it passes the whole gradient to the first of equal elements."""
    x = x if x.ndim else x.reshape([1])
    index = x.argmax(dim)
    return where(x.positions(dim).eq(index), x, 0).sum(dim) if at.training else x.max(dim), index


@rule("min.dim", context=True)
def _min(at: Context, x: Value, dim: int, keepdim: bool = False) -> tuple[Value, Value]:
    value, index = first_max(at, -x, dim)
    return -value, index


@rule("var")
def _variance(x: Value, dim: Axes = None, correction: Any = None, keepdim: bool = False) -> Value:
    centred, count = x - x.mean(dim), x.count(dim) - (1 if correction is None else correction)
    return (centred * centred).sum(dim) / max(count, 0)


def root(x: Value, degree: float = 2) -> Value:
    """A norm from its sum of powers. Its gradient at 0 is 0."""
    return where(x.eq(0), 0, power(where(x.eq(0), 1, x), 1 / degree))


rule("std")(lambda *args, **options: root(_variance(*args, **options)))
rule("var_mean")(lambda x, dim=None, **options: (_variance(x, dim, **options), x.mean(dim)))
rule("std_mean")(lambda x, dim=None, **options: (root(_variance(x, dim, **options)), x.mean(dim)))


@rule("linalg_vector_norm norm")
def _norm(
    x: Value, ord: Any = 2, dim: Axes = None, keepdim: bool = False, dtype: Any = None
) -> Value:
    ord = 2 if ord is None else ord
    if ord == 0:
        return x.truth().sum(dim)
    if math.isinf(ord):
        return abs(x).max(dim) if ord > 0 else -(-abs(x)).max(dim)
    if ord == 1:
        return abs(x).sum(dim)
    if ord > 1:
        return root(power(abs(x) if ord % 2 else x, ord).sum(dim), ord)
    is_zero = x.eq(0)  # the slope there is infinite, and PyTorch gives 0
    size = root(where(is_zero, 0, power(where(is_zero, 1, abs(x)), ord)).sum(dim), ord)
    return size if ord > 0 else where(is_zero.max(dim), 0, size)


@rule("prod", grows=True)
def _product(x: Value, dim: int | None = None, keepdim: bool = False, dtype: Any = None) -> Value:
    """Multiplies halves, so it takes any length and has exact gradients at zeros."""
    if dim is None or not x.ndim:
        x, dim = x.reshape([x.size]), 0
    odd = []
    while (length := x.shape[dim]) > 1:
        odd += [x.at(dim, length - 1)] * (length % 2)
        x = x.slice(dim, 0, length // 2) * x.slice(dim, length // 2, length // 2 * 2)
    return math.prod(odd, start=x)


def _running(x: Value, dim: int, combine: Any) -> Value:
    """Each round doubles the number of elements that a total covers."""
    if x.ndim and x.shape[dim] <= 4:
        return concat(list(itertools.accumulate(x.slices(dim), combine)), dim)
    reach = 1
    while x.ndim and reach < (length := x.shape[dim]):
        joined = combine(x.slice(dim, 0, length - reach), x.slice(dim, reach, length))
        x, reach = concat([x.slice(dim, 0, reach), joined], dim), 2 * reach
    return x


rule("cumsum", grows=True)(lambda x, dim, dtype=None: _running(x, dim, operator.add))
rule("cumprod", grows=True)(lambda x, dim, dtype=None: _running(x, dim, operator.mul))


rule("logcumsumexp _logcumsumexp")(lambda x, dim: _running(x, dim, logaddexp))


@rule("cummax")
def _running_max(x: Value, dim: int) -> Value:
    """Of equal elements the last one counts."""
    return _running(x, dim, lambda a, b: where((b >= a) | ~b.eq(b), b, a))


rule("cummin")(lambda x, dim: -_running_max(-x, dim))


@rule("_cdist_forward")
def _distances(a: Value, b: Value, p: float, compute_mode: Any) -> Value:
    return _norm(a.unsqueeze(-2) - b.unsqueeze(-3), p, -1)


@rule("searchsorted")
def _search(
    edges: Value, x: Operand, right: bool = False, side: Any = None, **options: Any
) -> Value:
    if options.get("sorter") is not None:
        raise NotImplementedError("with a sorter")
    x, length = lifted(x), edges.shape[-1]

    def is_past(edge: Value, x: Value) -> Value:
        return ~(edge > x) if right or side == "right" else ~(edge >= x)

    if length <= MOST_UNROLLED:
        return is_past(edges.unsqueeze(-2) if edges.ndim > 1 else edges, x.unsqueeze(-1)).sum(-1)
    look_up = functions.take_along if edges.ndim > 1 else functions.take
    count = lifted(0).expand(x.shape)
    for bit in reversed(range(length.bit_length())):  # a binary search
        more = (count + 2**bit).apply("min", length)
        count = where(is_past(Value(look_up(edges.shaped, (more - 1).shaped, -1)), x), more, count)
    return count


rule("bucketize")(lambda x, edges, **options: _search(edges, x, **options))


@rule("sort")
def _sort(
    x: Value, dim: int = -1, descending: bool = False, stable: bool | None = None
) -> tuple[Value, Value]:
    return _ranked(x, dim, descending, x.shape[dim])


@rule("median.dim")
def _median(x: Value, dim: int, keepdim: bool = False) -> Value:
    """A NaN, which sorts last, wins."""
    ordered, length = _sort(x, dim)[0].reshape(x.shape), x.shape[dim]
    last = ordered.at(dim, length - 1)
    return where(last.eq(last), ordered.at(dim, (length - 1) // 2), last)


@rule("topk", context=True)
def _topk(
    at: Context, x: Value, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Value, Value]:
    if not sorted:
        raise NotImplementedError("with sorted=False")
    if k > 8:
        return _ranked(x, dim, largest, k)
    rest, values, indices = (x if largest else -x).detach(), [], []
    for _ in range(k):
        indices.append(rest.argmax(dim))
        is_best = x.positions(dim).eq(indices[-1])
        values.append(where(is_best, x, 0).sum(dim))
        at.require(rest.max(dim) > -math.inf)  # or one that is taken could be taken again
        rest = where(is_best, -math.inf, rest)
    return concat(values, dim), concat(indices, dim)


def _ranked(x: Value, dim: int, descending: bool, count: int) -> tuple[Value, Value]:
    """An element's rank is the number of those before it. NaN is largest, and ties keep order."""
    if x.shape[dim := x.shaped.axis(dim)] > 4 * MOST_UNROLLED:
        raise NotImplementedError(f"along more than {4 * MOST_UNROLLED} elements")
    own, other = x.detach().unsqueeze(dim + 1), x.detach().unsqueeze(dim)
    a, b = (own, other) if descending else (other, own)
    is_less, both_nan = (a < b) | (a.eq(a) & ~b.eq(b)), ~(a.eq(a) | b.eq(b))
    is_earlier = other.positions(dim + 1) < own.positions(dim)
    rank = (is_less | ((a.eq(b) | both_nan) & is_earlier)).sum(dim + 1)
    hit = rank.eq(other.slice(dim + 1, 0, count).positions(dim + 1))
    return where(hit, x.unsqueeze(dim + 1), 0).sum(dim), where(hit, own.positions(dim), 0).sum(dim)
