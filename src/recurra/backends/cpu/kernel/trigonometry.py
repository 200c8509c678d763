"""Sine and cosine on vectors, for arguments of any size, with no library call.

Both subtract the nearest multiple of pi / 2 that leaves a sine (Cody and Waite's reduction), and
sum its series. Arguments too large for that are first reduced modulo 2 pi, by a loop over the bits
of 1 / (2 pi) (Payne and Hanek's reduction). Vectors that hold no such argument skip the loop.
"""

import math
import operator
import struct

from recurra.jit.flow import Variable, loop, table, when
from recurra.jit.ir import (
    F32,
    F64,
    I32,
    I64,
    IrValue,
    at_least,
    at_most,
    const,
    elementwise,
    fma,
    select,
)

_PI_BITS = 1280  # enough for the largest float64
_DIGIT_BITS = 26  # a digit times half of a float64's significand is exact


def _arctangent_of_inverse(n: int) -> int:
    return sum((-1) ** k * (1 << _PI_BITS) // (n ** (2 * k + 1) * (2 * k + 1)) for k in range(300))


def _pi() -> int:
    """Pi times `2 ** _PI_BITS`, by Machin's formula."""
    return 16 * _arctangent_of_inverse(5) - 4 * _arctangent_of_inverse(239)


def sine(x: IrValue, quarter_turns: int = 0) -> IrValue:
    """`sin(x + quarter_turns * pi / 2)`."""
    integer, fraction_bits, terms = (I32, 23, 7) if x.type.bits == 32 else (I64, 52, 11)
    short = (fraction_bits + 1) // 2  # two numbers of so many bits have an exact product
    angle, large = Variable(x), elementwise("fabs", x) > 2.0**short
    with when(large.convert("zext", I32).reduced(operator.or_).differs(0)):
        angle.set(select(large, _within_one_turn(x), x))

    r, rounder = angle.value, 1.5 * 2**fraction_bits  # adding it rounds to an integer
    rounded = fma(r, 1 / math.pi, quarter_turns / 2) + rounder
    multiple = fma(rounded - rounder, 2.0, -quarter_turns)
    for part in _parts_of_half_pi(short):
        r = fma(multiple, -part, r)
    series, square = const(x.type, 0), r * r
    for k in reversed(range(terms)):
        series = fma(series, square, (-1) ** k / math.factorial(2 * k + 1))
    result = at_least(at_most(r * series, 1.0), -1.0)
    sign = rounded.convert("bitcast", integer) << (x.type.bits - 1)  # of an odd multiple of pi
    bits: IrValue = result.convert("bitcast", integer) ^ sign
    return bits.convert("bitcast", x.type)


def _parts_of_half_pi(bits: int) -> list[float]:
    """Three numbers of `bits` bits and one for the rest, which add up to pi / 2."""
    rest, parts = _pi(), []
    for size in (bits, bits, bits, 53):
        dropped = rest.bit_length() - size
        parts.append(math.ldexp(rest >> dropped, dropped - _PI_BITS - 1))
        rest %= 1 << dropped
    return parts


def _within_one_turn(x: IrValue) -> IrValue:
    """`x` modulo 2 pi, between -pi and pi; NaN for an infinity. It works in float64."""
    single = x.type.bits == 32
    count = ((128 if single else 1024) + 64) // _DIGIT_BITS + 1
    inverse = (1 << (_PI_BITS + count * _DIGIT_BITS)) // (2 * _pi())
    digits = [(inverse >> k * _DIGIT_BITS) % (1 << _DIGIT_BITS) for k in reversed(range(count))]
    words = table([int.from_bytes(struct.pack(">d", digit)) for digit in digits])

    wide = x.convert("fpext", F64) if single else x
    high = (wide.convert("bitcast", I64) & -(2 << _DIGIT_BITS)).convert("bitcast", F64)
    halves = [Variable(half) for half in ([wide] if single else [high, wide - high])]
    turns = Variable(const(wide.type, 0))
    with loop(0, count) as k:
        digit = words[k].convert("bitcast", F64).splat(x.type.lanes)
        for half in halves:
            half.set(half.value * 2.0**-_DIGIT_BITS)
            turns.set(_fraction(turns.value + _fraction(half.value * digit)))
    angle = turns.value * (2 * math.pi)
    return (angle.convert("fptrunc", F32) if single else angle) + (x - x)


def _fraction(x: IrValue) -> IrValue:
    """`x` minus the nearest integer, exactly."""
    rounder = select(x < 0, const(x.type, -(2.0**52)), 2.0**52)
    return select(elementwise("fabs", x) < 2.0**52, x - (x + rounder - rounder), 0.0)
