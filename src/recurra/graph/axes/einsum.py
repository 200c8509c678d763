"""Each kind of product as an einsum, with a label for each axis. Every front end uses these."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeVar

from recurra.graph.nodes import Shape

Labels = Sequence[Hashable]
Operand = TypeVar("Operand")


class Subscripts(NamedTuple):
    left: Labels
    right: Labels
    result: Labels


def of_matmul(a: Shape, b: Shape) -> Subscripts:
    """NumPy's `a @ b`. The batch axes are numbered from the last, as broadcasting pairs them."""
    if not a or not b or a[-1] != b[-2:][0]:
        raise ValueError(f"cannot multiply values of shapes {a} and {b}")
    rows, columns = ["row"][: len(a) - 1], ["column"][: len(b) - 1]
    left, right = range(-len(a[:-2]), 0), range(-len(b[:-2]), 0)
    batch = max(left, right, key=len)
    return Subscripts([*left, *rows, "k"], [*right, "k", *columns], [*batch, *rows, *columns])


def of_convolution(rank: int) -> Subscripts:
    """Windows `[batch, group, in, *positions, *taps]`, times filters `[group, out, in, *taps]`."""
    positions, taps = range(rank), range(-rank, 0)
    return Subscripts([*"bgi", *positions, *taps], [*"goi", *taps], [*"bgo", *positions])


def pairwise(
    contract: Callable[[Operand, Operand, Subscripts], Operand],
    operands: Sequence[Operand],
    terms: Sequence[Labels],
    result: Labels,
) -> Operand:
    """Multiplies two or more operands from left to right, and sums as early as it can."""
    (product, own), *rest = zip(operands, terms, strict=True)
    for k, (operand, labels) in enumerate(rest, 1):
        later = {*result}.union(*(term for _, term in rest[k:]))
        kept = [label for label in dict.fromkeys([*own, *labels]) if label in later]
        subscripts = Subscripts(own, labels, result if k == len(rest) else kept)
        product, own = contract(product, operand, subscripts), subscripts.result
    return product
