"""Inverses, solutions and factors of small matrices, unrolled a column at a time."""

from typing import Any, NamedTuple

import torch

from recurra.graph.axes.shaped import broadcast_shape
from recurra.torch.scanning.rules.table import Context, rule
from recurra.torch.scanning.values import Value, concat, lifted, where

MOST_ROWS = 16
_MOST_SQUARINGS = 8


def _order(a: Value) -> int:
    if a.shape[-1] > MOST_ROWS:
        raise NotImplementedError(f"on a matrix of more than {MOST_ROWS} rows")
    return a.shape[-1]


def _identity(a: Value) -> Value:
    return a.positions(-2).eq(a.positions(-1))


class _Elimination(NamedTuple):
    solution: Value
    pivots: list[Value]
    sign: Value  # of the permutation of the rows


def _eliminated(at: Context, a: Value, b: Value) -> _Elimination:
    """Gauss-Jordan elimination with partial pivoting. A singular matrix goes to the loop."""
    order, batch = _order(a), broadcast_shape(a.shape[:-2], b.shape[:-2])
    rest = concat([v.expand((*batch, *v.shape[-2:])) for v in (a, b)], -1)
    rows, pivots, sign = rest.positions(-2), [], lifted(1)
    for k in range(order):
        row = rest.at(-2, k)
        if k < order - 1:
            best = where(rows >= k, abs(rest.at(-1, 0)), -1).argmax(-2)
            row, swapped = where(rows.eq(best), rest, 0).sum(-2), row
            rest, sign = where(rows.eq(best), swapped, rest), where(best.eq(k), sign, -sign)
        pivots.append(row.at(-1, 0))
        at.require(abs(pivots[-1]) > 0)
        width = rest.shape[-1]
        row = row.slice(-1, 1, width) / pivots[-1]
        rest = where(rows.eq(k), row, rest.slice(-1, 1, width) - rest.at(-1, 0) * row)
    return _Elimination(rest, pivots, sign)


@rule("linalg_inv_ex", context=True)
def _inverse(at: Context, a: Value, check_errors: bool = False) -> Any:
    return _eliminated(at, a, _identity(a)).solution, 0


@rule("_linalg_solve_ex", context=True)
def _solve(at: Context, a: Value, b: Value, left: bool = True, check_errors: bool = False) -> Any:
    if b.ndim == 1 or b.shape == a.shape[:-1]:
        x = _eliminated(at, a, b.unsqueeze(-1)).solution
    else:
        x = _eliminated(at, a, b).solution if left else _eliminated(at, a.mT, b.mT).solution.mT
    return x, None, None, 0


@rule("_linalg_det", context=True)
def _determinant(at: Context, a: Value) -> Value:
    _, pivots, product = _eliminated(at, a, a.at(-1, 0))
    for pivot in pivots:
        product = product * pivot
    return product


@rule("_linalg_slogdet", context=True)
def _log_determinant(at: Context, a: Value) -> tuple[Value, Value]:
    _, pivots, sign = _eliminated(at, a, a.at(-1, 0))
    for pivot in pivots:
        sign = where(pivot < 0, -sign, sign)
    return sign, sum((abs(pivot).log() for pivot in pivots), lifted(0))


@rule("linalg_cholesky_ex", context=True)
def _cholesky(at: Context, a: Value, upper: bool = False, check_errors: bool = False) -> Any:
    """As in PyTorch, one triangle gives the value, and the gradient is symmetric."""
    rows, columns = a.positions(-2), list[Value]()
    a = a.mT if upper else a
    if at.training:
        even = (a + a.mT) * 0.5
        a = a.detach() + (even - even.detach())
    for k in range(_order(a)):
        column = where(rows >= k, a.at(-1, k), 0)
        for earlier in columns:
            column = column - where(rows >= k, earlier * earlier.at(-2, k), 0)
        at.require(column.at(-2, k) > 0)
        columns.append(column / column.at(-2, k).sqrt())
    lower = concat(columns, -1)
    return lower.mT if upper else lower, 0


@rule("linalg_solve_triangular")
def _substituted(
    a: Value, b: Value, upper: bool, left: bool = True, unitriangular: bool = False
) -> Value:
    if not left:
        return _substituted(a.mT, b.mT, not upper, True, unitriangular).mT
    found: dict[int, Value] = {}
    for k in range(_order(a))[:: -1 if upper else 1]:
        row = b.at(-2, k)
        for j, known in found.items():
            row = row - a.at(-2, k).at(-1, j) * known
        found[k] = row if unitriangular else row / a.at(-2, k).at(-1, k)
    shape = broadcast_shape(*(row.shape for row in found.values()))
    return concat([found[k].expand(shape) for k in sorted(found)], -2)


@rule("cholesky_solve", context=True)
def _cholesky_solve(at: Context, b: Value, factor: Value, upper: bool = False) -> Value:
    lower = factor.mT if upper else factor
    x = _substituted(lower.mT, _substituted(lower, b, False), True)
    if not at.training:
        return x
    # PyTorch gives the other triangle a gradient too, as if it were read. This zero carries it.
    is_read = lower.positions(-1) <= lower.positions(-2)
    unread, lower = where(is_read, 0, lower - lower.detach()), where(is_read, lower, 0)
    change = unread @ (lower.mT @ x) + lower @ (unread.mT @ x)
    return x - _substituted(lower.mT, _substituted(lower, change, False), True)


@rule("cholesky_inverse", context=True)
def _cholesky_inverse(at: Context, factor: Value, upper: bool = False) -> Value:
    return _cholesky_solve(at, _identity(factor), factor, upper)


rule("cholesky", context=True)(lambda at, a, upper=False: _cholesky(at, a, upper)[0])


@rule("linalg_matrix_exp", context=True)
def _exponential(at: Context, a: Value) -> Value:
    """Halves the matrix as often as its norm asks, sums Taylor's series, and squares it back.

    The identity is added last, so that it does not swamp a small matrix's digits.
    """
    _order(a)
    norm = abs(a.detach()).sum(-2).max(-1)
    at.require(norm <= 2**_MOST_SQUARINGS / 2)
    halvings = [norm > 2**k / 2 for k in range(_MOST_SQUARINGS)]
    for halving in halvings:
        a = a * where(halving, 0.5, 1)
    rest = a / (terms := 14 if at.dtype is torch.float64 else 8)
    for k in range(terms - 1, 0, -1):
        rest = (a + a @ rest) / k
    for halving in halvings:
        rest = where(halving, 2 * rest + rest @ rest, rest)
    return rest + _identity(a)


rule("_linalg_check_errors")(lambda *_, **__: None)  # the guards above have done that
