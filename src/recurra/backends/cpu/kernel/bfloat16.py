"""Rounds float32 vectors to bfloat16, and multiplies pairs of those into float32 sums.

A word is 32 bits that hold two bfloat16 numbers. Each instruction has a twin in plain IR, which is
emitted where the target lacks it: so any machine runs and tests the same packing and loops.
"""

import math

from recurra.backends.cpu.hardware import Isa
from recurra.jit.ir import (
    BF16,
    F32,
    I16,
    I32,
    IrValue,
    at_least,
    at_most,
    const,
    elementwise,
    fma,
    intrinsic,
    select,
)

_LARGEST = (2 - 2**-7) * 2.0**127


def widened(halves: IrValue) -> IrValue:
    return (halves.convert("zext", I32) << 16).convert("bitcast", F32)


def unpaired(words: IrValue) -> list[IrValue]:
    """The low halves and the high halves, as float32."""
    return [half.convert("bitcast", F32) for half in (words << 16, words & -(1 << 16))]


def words_along(level: Isa, values: IrValue, parts: int) -> list[IrValue]:
    """For each part, words that hold two neighbouring lanes."""
    return [part.viewed(I32) for part in _split(level, values, parts)]


def words_across(level: Isa, first: IrValue, second: IrValue, parts: int) -> list[IrValue]:
    """For each part, words that hold the same lane of two vectors."""
    pairs = zip(_split(level, first, parts), _split(level, second, parts), strict=True)
    return [low.convert("zext", I32) | high.convert("zext", I32) << 16 for low, high in pairs]


def partial_products(parts: int) -> list[tuple[int, int]]:
    """The pairs of parts whose products count, smallest first: 1, 3 or 6 of them."""
    return [(i, order - i) for order in reversed(range(parts)) for i in range(order + 1)]


def dot(level: Isa, left: IrValue, right: IrValue, total: IrValue) -> IrValue:
    """Adds to each lane of `total` the two products of that lane's words."""
    if not level.bfloat16_dot:
        (a, b), (c, d) = unpaired(left), unpaired(right)
        return fma(a, c, fma(b, d, total))
    name = f"x86.avx512bf16.dpbf16ps.{32 * total.type.lanes}"
    if level.bfloat16_dot == "bfdot":
        name = "aarch64.neon.bfdot.v4f32.v8bf16"
    return intrinsic(total.type, name, total, left.viewed(BF16), right.viewed(BF16))


def _split(level: Isa, values: IrValue, parts: int) -> list[IrValue]:
    """Numbers that add up to `values`, each of which holds the next 8 bits.

    An infinity goes into the last part, and only its sign into the first. It then meets only the
    other factor's first part, and never a remainder, which may be zero or of the opposite sign.
    """
    if parts == 1:
        return [_rounded(level, values)]
    finite = elementwise("fabs", values) < math.inf
    sign = select(values < 0.0, -1.0, const(values.type, 1.0))
    result = [_rounded(level, select(finite, at_most(at_least(values, -_LARGEST), _LARGEST), sign))]
    while len(result) < parts:
        values -= widened(result[-1])
        is_last = len(result) == parts - 1
        result.append(_rounded(level, values if is_last else select(finite, values, 0.0)))
    return result


def _rounded(level: Isa, values: IrValue) -> IrValue:
    """To nearest, with ties to even. Without the instruction, LLVM would call a library."""
    if level.bfloat16_dot:
        return values.convert("fptrunc", BF16).convert("bitcast", I16)
    bits = values.convert("bitcast", I32)
    nearest = select(values.differs(values), bits | 0x400000, bits + 0x7FFF + (bits >> 16 & 1))
    return (nearest >> 16).convert("trunc", I16)
