"""The graph's element-wise operations on vectors. None calls a library, and none drops a NaN.

`exp`, `sigmoid` and `tanh` write `e**x` as `2**n * e**r` with a small `r`. The last two take
`e**r` as `(Q + P) / (Q - P)`, with `Q` even and `P` odd, which merges with their own quotient:
each costs one division, stays within its range, and reaches its limits exactly.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from recurra.backends.cpu.kernel.trigonometry import sine
from recurra.graph.operations import Op
from recurra.jit.ir import (
    I32,
    I64,
    IrValue,
    Type,
    at_least,
    at_most,
    const,
    elementwise,
    fma,
    select,
)

LN2, LOG2E = math.log(2), 1 / math.log(2)
_LN2_HIGH, _LN2_LOW = (
    0.693359375,
    -2.1219444005469058e-4,
)  # the first has few bits, so n * it is exact


class FloatFormat(NamedTuple):
    integer: Type
    fraction_bits: int
    bias: int
    series_terms: int  # of e**r, for |r| <= ln(2) / 2
    log_terms: int
    # Q and P / r, in powers of r * r from the constant up, for e**r
    even: tuple[float, ...]
    odd: tuple[float, ...]


# float32: a minimax fit of P / Q to tanh(r / 2), with a relative error of 1e-9.
_SINGLE = FloatFormat(I32, 23, 127, 7, 5, (10.00215141, 1.0), (5.001075703, 0.08324409312))
# float64: the Padé approximant of order 6.
_DOUBLE = FloatFormat(I64, 52, 1023, 13, 11, (665280, 75600, 840, 1), (332640, 10080, 42))


def _format(x: IrValue) -> FloatFormat:
    return _SINGLE if x.type.bits == 32 else _DOUBLE


def _polynomial(x: IrValue, coefficients: Sequence[float]) -> IrValue:
    *rest, second, first = coefficients
    result = x + second if first == 1 else fma(x, first, second)
    for coefficient in reversed(rest):
        result = fma(result, x, coefficient)
    return result


def _nearest(x: IrValue, scale: float, shift: int = 0) -> tuple[IrValue, IrValue]:
    """`n`, the integer nearest to `scale * x`, and `2**(n + shift)`.

    Adding a large number rounds, and leaves the biased exponent in the sum's lowest bits. An
    exponent of all zeros or all ones then gives 0 or infinity.
    """
    form = _format(x)
    rounder = 1.5 * 2**form.fraction_bits + form.bias + shift
    rounded = fma(x, scale, rounder)
    power = rounded.convert("bitcast", form.integer) << form.fraction_bits
    return rounded - rounder, power.convert("bitcast", x.type)


def _remainder(x: IrValue, n: IrValue) -> IrValue:
    return fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, x))


def _even_and_odd(r: IrValue, scale: float) -> tuple[IrValue, IrValue]:
    """`Q` and `P` for `e**(scale * r)`, with `Q` monic."""
    form, square = _format(r), r * r
    lead = scale ** (2 * len(form.even) - 2)
    even = [c * scale ** (2 * k) / lead for k, c in enumerate(form.even)]
    odd = [c * scale ** (2 * k + 1) / lead for k, c in enumerate(form.odd)]
    return _polynomial(square, even), _polynomial(square, odd) * r


def sigmoid(x: IrValue) -> IrValue:
    form = _format(x)
    x = at_least(at_most(x, form.bias * LN2), -(form.bias + 1) * LN2)
    n, power = _nearest(x, -LOG2E)
    even, odd = _even_and_odd(fma(n, LN2, x) if form is _SINGLE else _remainder(x, -n), 1)
    above, below = even + odd, even - odd
    if form is _DOUBLE:  # Q is near 2**20: the denominator must overflow no sooner than e**-x
        above, below = above * 2.0**-20, below * 2.0**-20
    return above / fma(power, below, above)


def tanh(x: IrValue) -> IrValue:
    form = _format(x)
    size = at_most(elementwise("fabs", x), 20.0)
    n, half_power = _nearest(size, 2 * LOG2E, shift=-1)
    r = fma(n, -LN2 / 2, size) if form is _SINGLE else _remainder(size + size, n) * 0.5
    even, odd = _even_and_odd(r, 2)
    weight, total = half_power - 0.5, even + odd  # the weight is exactly 0 near x = 0
    return _with_sign(fma(weight, total, odd) / fma(weight, total, even), x)


def _exponential(x: IrValue) -> tuple[IrValue, IrValue]:
    """`(s, m)` such that `e**x` is `2 * s * (1 + m)`."""
    form = _format(x)
    x = at_least(at_most(x, (form.bias + 1.25) * LN2), (1 - form.bias) * LN2)
    n, half_power = _nearest(x, LOG2E, shift=-1)
    r = _remainder(x, n)
    series = [1 / math.factorial(k) for k in range(2, form.series_terms + 1)]
    return half_power, fma(_polynomial(r, series), r * r, r)


def exp(x: IrValue) -> IrValue:
    half_power, m = _exponential(x)
    return half_power * fma(m, 2.0, 2.0)


def expm1(x: IrValue) -> IrValue:
    half_power, m = _exponential(x)
    return fma(half_power, m, half_power - 0.5) * 2.0


def log(x: IrValue) -> IrValue:
    form = _format(x)
    # x is 2**n * m, with m within a factor of sqrt(2) of 1
    root = const(x.type, math.sqrt(0.5)).convert("bitcast", form.integer)
    shifted = x.convert("bitcast", form.integer) - root + (form.bias << form.fraction_bits)
    # The exponent goes into a large number's lowest bits: a conversion would call a library on Arm.
    large = (form.bias + form.fraction_bits) << form.fraction_bits
    offset = ((shifted >> form.fraction_bits) | large).convert("bitcast", x.type)
    n = offset - (2**form.fraction_bits + form.bias)
    m = ((shifted & (2**form.fraction_bits - 1)) + root).convert("bitcast", x.type)
    s = (m - 1.0) / (m + 1.0)
    series = _polynomial(s * s, [2 / (2 * k + 1) for k in range(form.log_terms)])
    result = fma(n, _LN2_HIGH, fma(n, _LN2_LOW, s * series))
    result = select(x < math.inf, result, x)
    return select(x.equals(0), -math.inf, select(x < 0, math.nan, result))


def log1p(x: IrValue) -> IrValue:
    total = x + 1.0
    lost = (x - (total - 1.0)) / total  # what rounding the sum took from the logarithm
    return log(total) + select(lost.equals(lost), lost, 0.0)


def floor(x: IrValue) -> IrValue:
    """Adding a large number rounds. SSE2 has no instruction for it."""
    large, size = 2.0 ** _format(x).fraction_bits, elementwise("fabs", x)
    nearest = _with_sign((size + large) - large, x)
    return select(size < large, nearest - _number(nearest > x, x), x)


def erf(x: IrValue) -> IrValue:
    """Below 1, `erf(x) / x` is a polynomial in `x**2`; above, `erfc(x) * e**x**2` in `1 / x`."""
    single, size = _format(x) is _SINGLE, at_most(elementwise("fabs", x), 6.0)
    square = size * size
    near = _fitted(lambda s: math.erf(s**0.5) / s**0.5, square, 0, 1, 6 if single else 12)
    far = _fitted(
        lambda r: math.erfc(1 / r) * math.exp(r**-2), 1 / size, 1 / 6, 1, 8 if single else 24
    )
    return _with_sign(select(size < 1, size * near, 1 - far * exp(-square)), x)


def atan(x: IrValue) -> IrValue:
    size = elementwise("fabs", x)
    small = select(size > 1, 1 / size, size)
    degree = 9 if _format(x) is _SINGLE else 21
    angle = small * _fitted(lambda s: math.atan(s**0.5) / s**0.5, small * small, 0, 1, degree)
    return _with_sign(select(size > 1, math.pi / 2 - angle, angle), x)


def _fitted(f: Callable[[float], float], x: IrValue, low: float, high: float, n: int) -> IrValue:
    """The polynomial of degree `n` that equals `f` at the Chebyshev points of an interval."""
    middle, half = (low + high) / 2, (high - low) / 2
    chebyshev = np.polynomial.chebyshev
    exact = np.vectorize(lambda u: f(middle + half * u))
    rough = chebyshev.chebinterpolate(exact, n)  # its rounding errors are fitted in turn
    series = rough + chebyshev.chebinterpolate(lambda u: exact(u) - chebyshev.chebval(u, rough), n)
    return _polynomial(fma(x, 1 / half, -middle / half), chebyshev.cheb2poly(series).tolist())


def _with_sign(size: IrValue, x: IrValue) -> IrValue:
    """`size` is not negative."""
    integer = _format(x).integer
    sign = x.convert("bitcast", integer) & -(2 ** (x.type.bits - 1))
    bits: IrValue = size.convert("bitcast", integer) | sign
    return bits.convert("bitcast", x.type)


def _number(truth: IrValue, like: IrValue) -> IrValue:
    return select(truth, const(like.type, 1), 0.0)


FUNCTIONS: dict[Op, Callable[..., IrValue]] = {
    Op.COPY: lambda a: a,
    Op.ADD: lambda a, b: a + b,
    Op.SUB: lambda a, b: a - b,
    Op.MUL: lambda a, b: a * b,
    Op.DIV: lambda a, b: a / b,
    Op.NEG: lambda a: -a,
    Op.ABS: lambda a: elementwise("fabs", a),
    Op.MIN: lambda a, b: select(b.equals(b), at_most(a, b), b),
    Op.MAX: lambda a, b: select(b.equals(b), at_least(a, b), b),
    Op.LESS: lambda a, b: _number(a < b, a),
    Op.LESS_EQUAL: lambda a, b: _number(a <= b, a),
    Op.EQUAL: lambda a, b: _number(a.equals(b), a),
    Op.WHERE: lambda condition, a, b: select(condition.differs(0), a, b),
    Op.SQRT: lambda a: elementwise("sqrt", a),
    Op.EXP: exp,
    Op.EXPM1: expm1,
    Op.LOG: log,
    Op.LOG1P: log1p,
    Op.TANH: tanh,
    Op.SIGMOID: sigmoid,
    Op.SIN: sine,
    Op.COS: lambda a: sine(a, quarter_turns=1),
    Op.FLOOR: floor,
    Op.ERF: erf,
    Op.ATAN: atan,
}
