"""The graph's element-wise operations and random numbers as C++."""

from __future__ import annotations

import numpy as np

from recurra.graph import noise
from recurra.graph.nodes import Noise
from recurra.graph.operations import Op

FUNCTIONS = {
    Op.COPY: "{}",
    Op.BROADCAST: "{}",
    Op.ADD: "{} + {}",
    Op.SUB: "{} - {}",
    Op.MUL: "{} * {}",
    Op.DIV: "{} / {}",
    Op.NEG: "-{}",
    Op.ABS: "fabsf({})",
    Op.MIN: "minimum({}, {})",
    Op.MAX: "maximum({}, {})",
    Op.LESS: "float({} < {})",
    Op.LESS_EQUAL: "float({} <= {})",
    Op.EQUAL: "float({} == {})",
    Op.WHERE: "{} != 0 ? {} : {}",
    Op.SQRT: "sqrtf({})",
    Op.EXP: "expf({})",
    Op.EXPM1: "expm1f({})",
    Op.LOG: "logf({})",
    Op.LOG1P: "log1pf({})",
    Op.TANH: "tanhf({})",
    Op.SIGMOID: "sigmoid({})",
    Op.SIN: "sinf({})",
    Op.COS: "cosf({})",
    Op.FLOOR: "floorf({})",
    Op.ERF: "erff({})",
    Op.ATAN: "atanf({})",
}


def literal(number: float) -> str:
    with np.errstate(over="ignore"):
        single = np.float32(number)
    if np.isfinite(single):
        return f"({float(single)!r}f)"
    return f"as_float({int(single.view(np.uint32)):#x}u)"


class _Word:
    """An unsigned integer of the kernel, so that `graph.noise` can write its own hash."""

    def __init__(self, lines: list[str], expression: str) -> None:
        self.lines, self.name = lines, f"w{len(lines)}"
        lines.append(f"const unsigned {self.name} = {expression};")

    def _with(self, symbol: str, other: _Word | int) -> _Word:
        right = other.name if isinstance(other, _Word) else f"{other}u"
        return _Word(self.lines, f"{self.name} {symbol} {right}")

    def __add__(self, other: _Word | int) -> _Word:
        return self._with("+", other)

    def __mul__(self, other: _Word | int) -> _Word:
        return self._with("*", other)

    def __xor__(self, other: _Word | int) -> _Word:
        return self._with("^", other)

    def __rshift__(self, other: int) -> _Word:
        return self._with(">>", other)


def draw(target: str, width: int, attr: Noise) -> str:
    """Sets `target` to the uniform numbers of the position `at`."""
    lines: list[str] = []
    seed = [_Word(lines, f"seed[{half}]") for half in range(2)]
    names = "layer", "pass_number", "at.row", "at.step"
    key = noise.row_key(attr, seed, *(_Word(lines, name) for name in names))
    unit = _Word(lines, f"unit({width}, e) + {attr.offset}")
    integer = noise.random_integer(key, unit).name
    scale = literal(2.0**-noise.RANDOM_BITS)
    return f"EACH({width}) {{ {' '.join(lines)} {target}[e] = {integer} * {scale}; }}"
