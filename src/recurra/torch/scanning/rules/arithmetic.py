"""Element-wise arithmetic, comparisons and casts, with PyTorch's gradients at ties and edges."""

import functools
import math
import operator
from typing import Any

import torch

from recurra.graph.axes import formulas
from recurra.torch.scanning.rules.table import Context, rule
from recurra.torch.scanning.values import Operand, Value, lifted, shortened, where

_SAME_NAME = "neg abs sqrt exp expm1 log log1p tanh sigmoid sin cos erf atan"
for _name, _function in formulas.ELEMENTWISE.items():
    rule(_name)(_function)
for _name in _SAME_NAME.split():
    rule(_name, grows=_name in ("neg", "abs"))(functools.partial(lambda n, x: x.apply(n), _name))
for _name in ["lt", "le", "gt", "ge"]:
    rule(_name)(functools.partial(lambda f, a, b: f(lifted(a), b), getattr(operator, _name)))

rule("add", grows=True)(lambda a, b, alpha=1: a + lifted(b) * alpha)
rule("sub", grows=True)(lambda a, b, alpha=1: a - lifted(b) * alpha)
rule("rsub", grows=True)(lambda a, b, alpha=1: b - a * alpha)
rule("mul", grows=True)(lambda a, b: a * b)
rule("addcmul", grows=True)(lambda x, a, b, value=1: x + value * a * b)
rule("addcdiv")(lambda x, a, b, value=1: x + value * a / b)
rule("rsqrt")(lambda x: 1 / x.sqrt())
rule("maximum max.other")(lambda a, b: a.apply("max", b))
rule("minimum min.other")(lambda a, b: a.apply("min", b))
rule("fmax")(lambda a, b: where((a >= b) | ~b.eq(b), a, b))
rule("fmin")(lambda a, b: where((a <= b) | ~b.eq(b), a, b))
rule("exp2")(lambda x: (x * math.log(2)).exp())
rule("log2")(lambda x: x.log() / math.log(2))
rule("log10")(lambda x: x.log() / math.log(10))
rule("asin")(lambda x: 2 * (x / (1 + ((1 - x) * (1 + x)).sqrt())).apply("atan"))
rule("acos")(lambda x: 2 * ((1 - x) / (1 + x)).sqrt().apply("atan"))
rule("acosh")(lambda x: (x - 1 + (x - 1).sqrt() * (x + 1).sqrt()).apply("log1p"))
rule("atanh")(lambda x: (x.apply("log1p") - (-x).apply("log1p")) * 0.5)
rule("floor")(lambda x: x.floor())
rule("ceil")(lambda x: -(-x).floor())
rule("trunc")(lambda x: x.trunc())
rule("frac")(lambda x: x - x.trunc())
rule("sign sgn")(lambda x: (x > 0) - (x < 0))
rule("heaviside")(lambda x, at_zero: where(x.eq(0), at_zero, x > 0))
rule("eq")(lambda a, b: a.eq(b))
rule("ne")(lambda a, b: ~a.eq(b))
rule("isnan")(lambda x: ~x.eq(x))
rule("isinf")(lambda x: abs(x).eq(math.inf))
rule("isposinf")(lambda x: x.eq(math.inf))
rule("isneginf")(lambda x: x.eq(-math.inf))
rule("logical_not")(lambda x: ~x.truth())
rule("logical_and")(lambda a, b: a.truth() & b.truth())
rule("logical_or")(lambda a, b: a.truth() | b.truth())
rule("logical_xor")(lambda a, b: ~a.truth().eq(b.truth()))
rule("where")(lambda condition, a, b: where(condition, a, b))
rule("masked_fill", grows=True)(lambda x, mask, value: where(mask, value, x))
rule("clone alias_copy lift_fresh_copy")(lambda x, memory_format=None: x)
rule("zeros_like new_zeros zeros zero empty_like new_empty empty")(lambda *_, **__: 0)
rule("empty_strided new_empty_strided empty_permuted")(lambda *_, **__: 0)
rule("ones_like new_ones ones")(lambda *_, **__: 1)


@rule("_to_copy", context=True, grows=True)
def _cast(at: Context, x: Operand, *_: Any, **__: Any) -> Value:
    return lifted(x) if at.is_float or at.dtype is torch.bool else lifted(x).trunc()


rule("copy fill full_like full", True, True)(lambda at, _, x, *__, **___: _cast(at, x))
rule("new_full", True, True)(lambda at, _, shape, x, **__: _cast(at, x))
rule("scalar_tensor", True, True)(_cast)


def _boolean(name: str, function: Any) -> None:
    @rule(f"bitwise_{name} __{name}__", context=True)
    def bitwise(at: Context, *operands: Operand) -> Any:
        if at.dtype is not torch.bool:
            raise NotImplementedError("on integers")
        return function(*(lifted(operand).truth() for operand in operands))


_boolean("not", operator.invert)
_boolean("and", operator.and_)
_boolean("or", operator.or_)
_boolean("xor", lambda a, b: ~a.eq(b))


@rule("lerp")
def _lerp(start: Value, end: Value, weight: Operand) -> Value:
    return start + (end - start) * weight


@rule("clamp")
def clamp(x: Value, min: Operand | None = None, max: Operand | None = None) -> Value:
    """At a bound the gradient goes to `x`. A NaN in either place gives NaN."""
    if min is not None:
        x = where(x >= min, x, x.apply("max", min))
    return x if max is None else where(x <= max, x, x.apply("min", max))


rule("clamp_min")(lambda x, bound: clamp(x, min=bound))
rule("clamp_max")(lambda x, bound: clamp(x, max=bound))


@rule("round")
def _round(x: Value, decimals: int = 0) -> Value:
    """To the nearest, and at a tie to the even one."""
    scaled = x * 10.0**decimals
    low = scaled.floor()
    rest, is_odd = scaled - low, ~(low * 0.5).floor().eq(low * 0.5)
    return (low + where(rest.eq(0.5), is_odd, rest > 0.5)) / 10.0**decimals


def _divided(at: Context, a: Operand, b: Operand, mode: str) -> tuple[Value, Value]:
    """The whole quotient and the rest. `mode` is "floor" or "trunc"."""
    a, b = lifted(a), lifted(b)
    at.require((abs(b) > 0) & (abs(b) < 1e30))
    quotient = (a / b).floor() if mode == "floor" else (a / b).trunc()
    if not at.is_float:
        return quotient, a - quotient * b
    # The division may have rounded up to a whole number, as 1 / 0.1 does. The rest shows that, if
    # it is exact, and so `b` is multiplied in two halves.
    high = shortened(b.detach(), 27 if at.dtype is torch.float64 else 12)
    rest = a - quotient * high - quotient * (b - high)
    sign = where(b < 0, -1, 1)
    excess = (rest * sign < 0) if mode == "floor" else (rest * where(a < 0, -1, 1) < 0)
    excess = excess if mode == "floor" else excess * where(a < 0, -sign, sign)
    return quotient - excess, rest + excess * b


@rule("div", context=True, grows=True)
def _divide(at: Context, a: Operand, b: Operand, rounding_mode: str | None = None) -> Value:
    return lifted(a) / b if rounding_mode is None else _divided(at, a, b, rounding_mode)[0]


rule("floor_divide", True, True)(lambda at, a, b: _divided(at, a, b, "floor")[0])
rule("remainder", True, True)(lambda at, a, b: _divided(at, a, b, "floor")[1])
rule("fmod", True, True)(lambda at, a, b: _divided(at, a, b, "trunc")[1])


@rule("pow", context=True, grows=True)
def _power(at: Context, base: Operand, exponent: Operand) -> Value:
    result = power(lifted(base), exponent)
    if at.is_float or not isinstance(exponent, Value):
        return result
    at.require((exponent >= 0) & (abs(result) < 2**16))  # beyond that, rounding may miss
    return _round(result)


def power(x: Value, exponent: Operand) -> Value:
    if isinstance(exponent, Value) or (exponent % 1 and abs(exponent) != 0.5) or abs(exponent) > 8:
        return _any_power(x, lifted(exponent))
    if exponent < 0:
        return 1 / power(x, -exponent)
    if exponent < 2:
        return {0: lifted(1), 0.5: x.sqrt(), 1: x}[exponent]
    half = power(x, exponent // 2)
    return half * half * x if exponent % 2 else half * half


def _any_power(x: Value, y: Value) -> Value:
    """Each branch gets a harmless operand where it is not chosen, so that no gradient is NaN."""
    is_zero = x.eq(0)
    size = where(y.eq(0) & ~(abs(x) < math.inf), 1, abs(where(is_zero, 1, x)))
    sign = where(y.floor().eq(y), where((y * 0.5).floor().eq(y * 0.5), 1, -1), math.nan)
    regular = (y * size.log()).exp() * where(x < 0, sign, 1)
    steep = where(is_zero & (y > 0) & (y < 1), x, 1).sqrt()  # an infinite slope, as x ** y has
    at_zero = where(y < 1, where(y < 0, math.inf, steep), where(y.eq(1), x, 0))
    return where(is_zero, at_zero, regular)


@rule("asinh")
def _asinh(x: Value) -> Value:
    sign = where(x < 0, -1, 1)
    size = x * sign
    return sign * (size + size * (size / (1 + (1 + size * size).sqrt()))).apply("log1p")


@rule("atan2")
def atan2(y: Value, x: Value) -> Value:
    """The smaller is divided by the larger."""
    is_steep, half_turn = abs(y) > abs(x), where(y < 0, -math.pi, math.pi)
    small, large = where(is_steep, x, y), where(is_steep, y, x)
    angle = where(large.eq(0), 0, (small / where(large.eq(0), 1, large)).apply("atan"))
    return where(is_steep, half_turn * 0.5 - angle, where(x < 0, angle + half_turn, angle))


rule("hypot")(lambda a, b: (a * a + b * b).sqrt())
rule("signbit")(lambda x: (x < 0) | (1 / x.detach() < 0))


@rule("logaddexp")
def logaddexp(a: Value, b: Value) -> Value:
    top = a.apply("max", b)
    gap = where(a.eq(b) & abs(a).eq(math.inf), 0, a - b)
    return top + (-abs(gap)).exp().apply("log1p")


@rule("lgamma", context=True)
def _log_gamma(at: Context, x: Value) -> Value:
    """Stirling's series, after ten steps of the recurrence have made the argument large."""
    at.require((x > 0) & (x < math.inf))
    z, series = x + 10, lifted(0)
    for coefficient in 1 / 156, -691 / 360360, 1 / 1188, -1 / 1680, 1 / 1260, -1 / 360, 1 / 12:
        series = series / (z * z) + coefficient
    shifts = functools.reduce(operator.mul, ((x + k) / z for k in range(10)))
    return (x - 0.5) * z.log() - z + 0.5 * math.log(2 * math.pi) + series / z - shifts.log()


@rule("xlogy")
def _xlogy(x: Operand, y: Operand) -> Value:
    x, y = lifted(x), lifted(y)
    return x * where(x.eq(0) & ((y <= 0) | y.eq(math.inf)), 1, y).log()


@rule("nan_to_num", context=True)
def _nan_to_num(at: Context, x: Value, nan: Any = None, high: Any = None, low: Any = None) -> Value:
    if not at.is_float or at.dtype is None:
        return x
    largest = torch.finfo(at.dtype).max
    x = where(x.eq(math.inf), largest if high is None else high, x)
    x = where(x.eq(-math.inf), -largest if low is None else low, x)
    return where(x.eq(x), x, 0 if nan is None else nan)
