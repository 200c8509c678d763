"""The matrix products."""

from __future__ import annotations

import re

from recurra.graph.axes import einsum
from recurra.loading.onnx.whole.table import operator
from recurra.loading.onnx.whole.tensor import Tensor, contracted


@operator("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    return contracted(a, b, einsum.of_matmul(a.shape, b.shape))


@operator("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    y = matmul(a.transpose(1, 0) if transA else a, b.transpose(1, 0) if transB else b) * alpha
    return y + c * beta if c and beta else y


@operator("Einsum")
def einsum_(*operands: Tensor, equation: str) -> Tensor:
    def axes(term: str, rank: int) -> einsum.Labels:
        """Those of `...` are numbered from the last, as broadcasting pairs them."""
        before, dots, after = term.partition("...")
        return [*before, *range(len(before + after) - rank if dots else 0, 0), *after]

    given, arrow, wanted = equation.replace(" ", "").partition("->")
    terms = [axes(term, x.rank) for term, x in zip(given.split(","), operands, strict=True)]
    if not arrow:
        once = sorted(name for name in re.findall("[A-Za-z]", given) if given.count(name) == 1)
        wanted = "..." + "".join(once)
    broadcast = len({label for term in terms for label in term if isinstance(label, int)})
    result = axes(wanted, broadcast + len(wanted.replace("...", "")))
    if len(operands) == 1:
        operands, terms = (*operands, operands[0].like(1)), [*terms, ""]
    return einsum.pairwise(contracted, operands, terms, result)
