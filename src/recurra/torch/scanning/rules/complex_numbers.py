"""Operators on complex tensors, which the graph holds as a real and an imaginary part."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from recurra.torch.scanning.rules.arithmetic import atan2
from recurra.torch.scanning.rules.reductions import root
from recurra.torch.scanning.rules.table import Rule, functional_name, rule_for
from recurra.torch.scanning.values import Operand, Value, lifted, where


@dataclass(frozen=True, eq=False)
class Complex:
    real: Value
    imag: Value

    def __add__(self, other: Complex) -> Complex:
        return Complex(self.real + other.real, self.imag + other.imag)

    def conj(self) -> Complex:
        return Complex(self.real, -self.imag)

    def squared_size(self) -> Value:
        return self.real * self.real + self.imag * self.imag


def as_complex(value: Complex | Operand) -> Complex:
    if isinstance(value, Complex):
        return value
    return Complex(lifted(value), lifted(0).expand(lifted(value).shape))


def _product(a: Any, b: Any, times: Callable[[Any, Any], Value] = operator.mul) -> Complex:
    if not isinstance(a, Complex):
        return Complex(times(lifted(a), b.real), times(lifted(a), b.imag))
    if not isinstance(b, Complex):
        return Complex(times(a.real, b), times(a.imag, b))
    real = times(a.real, b.real) - times(a.imag, b.imag)
    return Complex(real, times(a.real, b.imag) + times(a.imag, b.real))


def _sum(a: Any, b: Any, alpha: Any = 1) -> Complex:
    return as_complex(a) + _product(as_complex(b), alpha)


def _difference(a: Any, b: Any, alpha: Any = 1) -> Complex:
    return _sum(a, _product(as_complex(b), alpha), -1)


def _quotient(a: Any, b: Any) -> Complex:
    if not isinstance(b, Complex):
        return Complex(a.real / b, a.imag / b)
    scale = abs(b.real).apply("max", abs(b.imag)).detach()  # keeps the squares in range
    unit = _quotient(b, scale)
    return _quotient(_product(a, unit.conj()), unit.squared_size() * scale)


def _polar(size: Value, angle: Value) -> Complex:
    return Complex(size * angle.apply("cos"), size * angle.apply("sin"))


def _size(z: Complex) -> Value:
    return root(z.squared_size())


def _power(z: Any, exponent: Any) -> Complex:
    if not isinstance(exponent, int | float) or exponent not in range(1, 9):
        raise NotImplementedError("on complex numbers")
    return functools.reduce(_product, [as_complex(z)] * int(exponent))


def _add_product(x: Any, a: Any, b: Any, beta: Any = 1, alpha: Any = 1) -> Complex:
    return _sum(_product(x, beta), _product(a, b, operator.matmul), alpha)


_RULES: dict[str, Callable[..., Any]] = {
    "add": _sum,
    "sub": _difference,
    "rsub": lambda a, b, alpha=1: _difference(b, a, alpha),
    "mul": lambda a, b: _product(a, b if isinstance(a, Complex) else as_complex(b)),
    "div": _quotient,
    "reciprocal": lambda z: _quotient(1, z),
    "pow": _power,
    "exp": lambda z: _polar(z.real.exp(), z.imag),
    "log": lambda z: Complex(_size(z).log(), atan2(z.imag, z.real)),
    "abs": _size,
    "angle": lambda z: atan2(z.imag, z.real),
    "sgn": lambda z: _quotient(z, where(_size(z).eq(0), 1, _size(z))),
    "complex": Complex,
    "polar": _polar,
    "_conj_physical": Complex.conj,
    "where": lambda c, a, b: Complex(where(c, a.real, b.real), where(c, a.imag, b.imag)),
    "_to_copy": lambda x, **_: x,
    "copy": lambda _, x, *__: x,
    "fill": lambda _, x: x,
    **dict.fromkeys(["mm", "bmm", "mv", "dot"], lambda a, b: _product(a, b, operator.matmul)),
    **dict.fromkeys(["addmm", "addmv", "baddbmm"], _add_product),
}
# The rule for real numbers serves each part.
_LINEAR = {"cat", "stack", "clone", "neg", "sum", "mean", "cumsum", "flip", "roll", "repeat"}
_LINEAR |= {"index", "index_select", "gather", "tril", "triu", "trace"}
_CONSTANT = {"zeros_like", "new_zeros", "zero", "empty_like", "new_empty", "ones_like", "new_ones"}


def complex_rule_for(operator: str) -> Rule:
    name = functional_name(operator.rpartition(".")[0])
    if name in _RULES:
        return Rule(_RULES[name], False, False)
    if not (real := rule_for(operator)) or name not in _LINEAR | _CONSTANT:
        return Rule(_lacking, False, False)

    def on_parts(*args: Any, **kwargs: Any) -> Complex:
        if not any(isinstance(z, Complex) for a in args for z in (a if type(a) is tuple else [a])):
            return as_complex(real.function(*args, **kwargs))
        return Complex(*(real.function(*_part(args, p), **kwargs) for p in ("real", "imag")))

    return real if name in _CONSTANT else real._replace(function=on_parts)


def _part(value: Any, name: str) -> Any:
    if type(value) is not tuple:
        return getattr(value, name) if isinstance(value, Complex) else value
    if all(isinstance(v, Complex | Value) for v in value) and Complex in map(type, value):
        value = tuple(map(as_complex, value))  # as in a `cat` of real and complex tensors
    return tuple(_part(each, name) for each in value)


def _lacking(*_: Any, **__: Any) -> None:
    raise NotImplementedError("on complex numbers")
