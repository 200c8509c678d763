"""Dot products of integers, in each architecture's instructions.

Each adds to a lane of `total` the products of that lane's 32-bit words, of four bytes or of two
16-bit numbers. No sum of two products of bytes overflows 16 bits: see `weight_dtypes.as_int8`.
"""

from collections.abc import Callable
from typing import NamedTuple

from recurra.backends.cpu.hardware import Isa
from recurra.jit.ir import (
    F32,
    I8,
    I16,
    I32,
    IrValue,
    Type,
    const,
    elementwise,
    intrinsic,
    joined,
    shuffle,
)

Dot = Callable[[Isa, IrValue, IrValue, IrValue], IrValue]  # of (level, operand, weights, total)
_BYTE_PAIRS = {16: "ssse3.pmadd.ub.sw.128", 32: "avx2.pmadd.ub.sw", 64: "avx512.pmaddubs.w.512"}
_SHORT_PAIRS = {16: "sse2.pmadd.wd", 32: "avx2.pmadd.wd", 64: "avx512.pmaddw.d.512"}


class Dots(NamedTuple):
    of_bytes: Dot
    of_shorts: Dot


def _pair_sums(vector: IrValue) -> IrValue:
    lanes = vector.type.lanes
    return shuffle(vector, range(0, lanes, 2)) + shuffle(vector, range(1, lanes, 2))


def _plain_bytes(level: Isa, operand: IrValue, weights: IrValue, total: IrValue) -> IrValue:
    left, right = (words.viewed(I8).convert("sext", I16) for words in (operand, weights))
    return total + _pair_sums(_pair_sums(left * right).convert("sext", I32))


def _plain_shorts(level: Isa, operand: IrValue, weights: IrValue, total: IrValue) -> IrValue:
    left, right = (words.viewed(I16).convert("sext", I32) for words in (operand, weights))
    return total + _pair_sums(left * right)


def _x86_bytes(level: Isa, operand: IrValue, weights: IrValue, total: IrValue) -> IrValue:
    size, shorts = 4 * total.type.lanes, I16.times(2 * total.type.lanes)
    if level.byte_dot == "vnni":
        return intrinsic(total.type, f"x86.avx512.vpdpbusd.{8 * size}", total, operand, weights)
    if level.byte_dot == "pairs":
        name = f"x86.{_BYTE_PAIRS[size]}"
        pairs = intrinsic(shorts, name, operand.viewed(I8), weights.viewed(I8))
        return _x86_shorts(level, pairs, const(shorts, 1), total)
    return _plain_bytes(level, operand, weights, total)


def _x86_shorts(level: Isa, operand: IrValue, weights: IrValue, total: IrValue) -> IrValue:
    if level.byte_dot == "vnni":
        name = f"x86.avx512.vpdpwssd.{32 * total.type.lanes}"
        return intrinsic(total.type, name, total, operand, weights)
    name = f"x86.{_SHORT_PAIRS[4 * total.type.lanes]}"
    return _fenced(total + intrinsic(total.type, name, operand.viewed(I16), weights.viewed(I16)))


def _fenced(total: IrValue) -> IrValue:
    """Unfenced, LLVM regroups the sums of an unrolled loop, and runs out of registers."""
    return elementwise("arithmetic.fence", total.viewed(F32)).viewed(I32)


def _sdot_bytes(level: Isa, operand: IrValue, weights: IrValue, total: IrValue) -> IrValue:
    if level.byte_dot != "sdot":
        return _plain_bytes(level, operand, weights, total)
    name = "aarch64.neon.sdot.v4i32.v16i8"
    return intrinsic(total.type, name, total, operand.viewed(I8), weights.viewed(I8))


def _half_products(operand: IrValue, weights: IrValue, narrow: Type, wide: Type) -> list[IrValue]:
    """The products with each half of a halved vector. The lanes of `operand` are all alike."""
    word, right, products = operand.lane(0), weights.viewed(narrow), []
    size = right.type.lanes // 2
    for start, half in (0, word), (size, word >> 16):
        left = half.convert("trunc", I16).splat(2 * operand.type.lanes).viewed(narrow)
        first, second = (v.part(start, size).convert("sext", wide) for v in (left, right))
        products.append(first * second)
    return products


def _halved_bytes(level: Isa, operand: IrValue, weights: IrValue, total: IrValue) -> IrValue:
    low, high = _half_products(operand, weights, I8, I16)
    if level.architecture == "armv7":
        return intrinsic(total.type, "arm.neon.vpadals.v4i32.v8i16", total, low + high)
    if level.architecture == "aarch64":
        return total + intrinsic(total.type, "aarch64.neon.saddlp.v4i32.v8i16", low + high)
    return total + _pair_sums((low + high).convert("sext", I32))


def _halved_shorts(level: Isa, operand: IrValue, weights: IrValue, total: IrValue) -> IrValue:
    low, high = _half_products(operand, weights, I16, I32)
    return total + low + high


def _signed_halves(lanes: IrValue) -> list[IrValue]:
    """The low half of each lane and its high half, sign-extended where they lie."""
    bits = lanes.type.bits // 2
    return [(lanes << bits).signed_shift(bits), lanes.signed_shift(bits)]


def _wasm_bytes(level: Isa, operand: IrValue, weights: IrValue, total: IrValue) -> IrValue:
    halves = (_signed_halves(words.viewed(I16)) for words in (operand, weights))
    for left, right in zip(*halves, strict=True):
        total = _wasm_shorts(level, left, right, total)
    return total


def _wasm_shorts(level: Isa, operand: IrValue, weights: IrValue, total: IrValue) -> IrValue:
    return total + intrinsic(total.type, "wasm.dot", operand.viewed(I16), weights.viewed(I16))


def _by_lane(scalar: Callable[[IrValue, IrValue, IrValue], IrValue]) -> Dot:
    def dot(level: Isa, operand: IrValue, weights: IrValue, total: IrValue) -> IrValue:
        lanes = range(total.type.lanes)
        return joined(
            [scalar(*(v.lane(k) for v in (operand, weights, total))).splat(1) for k in lanes]
        )

    return dot


def _dual_bytes(operand: IrValue, weights: IrValue, total: IrValue) -> IrValue:
    """With the DSP extension, which widens the even bytes of a word, and multiplies two pairs."""
    for pair in (operand, weights), [word >> 8 | word << 24 for word in (operand, weights)]:
        left, right = (intrinsic(I32, "arm.sxtb16", word) for word in pair)
        total = _dual_shorts(left, right, total)
    return total


def _dual_shorts(operand: IrValue, weights: IrValue, total: IrValue) -> IrValue:
    return intrinsic(I32, "arm.smlad", operand, weights, total)


def _helium_products(left: IrValue, right: IrValue) -> IrValue:
    """The sums of the products of neighbouring lanes, in lanes of twice the width."""
    wide = {8: I16, 16: I32}[left.type.bits].times(left.type.lanes // 2)
    name, signed = f"arm.mve.vmull.{wide.mangled}.{left.type.mangled}", const(I32, 0)
    even, odd = (intrinsic(wide, name, left, right, signed, const(I32, k)) for k in (0, 1))
    return even + odd


def _helium_bytes(level: Isa, operand: IrValue, weights: IrValue, total: IrValue) -> IrValue:
    low, high = _signed_halves(_helium_products(operand.viewed(I8), weights.viewed(I8)).viewed(I32))
    return total + low + high


def _helium_shorts(level: Isa, operand: IrValue, weights: IrValue, total: IrValue) -> IrValue:
    return total + _helium_products(operand.viewed(I16), weights.viewed(I16))


_BY_ARCHITECTURE = {
    "x86_64": Dots(_x86_bytes, _x86_shorts),
    "aarch64": Dots(_sdot_bytes, _plain_shorts),
    "wasm32": Dots(_wasm_bytes, _wasm_shorts),
    "thumbv7em": Dots(_by_lane(_dual_bytes), _by_lane(_dual_shorts)),
    "thumbv8.1m.main": Dots(_helium_bytes, _helium_shorts),
}


def dots(level: Isa, halved: bool) -> Dots:
    """`halved` is as in `WeightFormat`."""
    if halved:
        return Dots(_halved_bytes, _halved_shorts)
    return _BY_ARCHITECTURE.get(level.architecture, Dots(_plain_bytes, _plain_shorts))
