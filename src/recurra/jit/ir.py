"""A small typed vocabulary for writing LLVM IR: values with operators, and pointers.

Instructions go to the function that is being defined; see `jit.flow`. Python numbers stand for
constants wherever a value of a known type is expected.
"""

from __future__ import annotations

import contextvars
import itertools
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

_BITS = {"half": 16, "bfloat": 16, "float": 32, "double": 64, "ptr": 64}


class Type(NamedTuple):
    scalar: str
    lanes: int = 0  # 0: not a vector

    def __str__(self) -> str:
        return f"<{self.lanes} x {self.scalar}>" if self.lanes else self.scalar

    @property
    def is_float(self) -> bool:
        return self.scalar in ("half", "float", "double")

    @property
    def bits(self) -> int:
        return _BITS.get(self.scalar) or int(self.scalar[1:])

    @property
    def mangled(self) -> str:
        return (f"v{self.lanes}" if self.lanes else "") + f"{'if'[self.is_float]}{self.bits}"

    def times(self, lanes: int) -> Type:
        return Type(self.scalar, lanes)


BOOL, I8, I16, I32, I64 = map(Type, ("i1", "i8", "i16", "i32", "i64"))
F16, F32, F64, PTR, VOID = map(Type, ("half", "float", "double", "ptr", "void"))
BF16 = Type("bfloat")  # only converted and passed on


class Body:
    """The text of the function that is being defined."""

    def __init__(self, declarations: dict[str, None], aligned: bool = False) -> None:
        self.declarations, self.aligned = declarations, aligned  # the module's
        self.allocas: list[str] = []
        self.lines: list[str] = []
        self.numbers = itertools.count()


body: contextvars.ContextVar[Body] = contextvars.ContextVar("body")


def statement(text: str) -> None:
    body.get().lines.append(text)


def instruction(type: Type, text: str) -> IrValue:
    current = body.get()
    name = f"%v{next(current.numbers)}"
    current.lines.append(f"{name} = {text}")
    return IrValue(type, name)


def const(type: Type, number: float) -> IrValue:
    if type.is_float:
        with np.errstate(over="ignore"):
            rounded = float(np.float32(number)) if type == F32.times(type.lanes) else number
        text = "0x" + struct.pack(">d", rounded).hex()
    else:
        text = "null" if type == PTR else str(int(number))
    return IrValue(type, f"splat ({type.scalar} {text})" if type.lanes else text)


def coerce(type: Type, operand: Operand) -> IrValue:
    return operand if isinstance(operand, IrValue) else const(type, operand)


def _arithmetic(
    integer: str, real: str = "", swap: bool = False
) -> Callable[[IrValue, Operand], IrValue]:
    def method(self: IrValue, other: Operand) -> IrValue:
        a, b = self, coerce(self.type, other)
        a, b = (b, a) if swap else (a, b)
        return instruction(self.type, f"{real if self.type.is_float else integer} {a}, {b.name}")

    return method


def _comparison(integer: str, real: str) -> Callable[[IrValue, Operand], IrValue]:
    def method(self: IrValue, other: Operand) -> IrValue:
        how = f"fcmp {real}" if self.type.is_float else f"icmp {integer}"
        text = f"{how} {self}, {coerce(self.type, other).name}"
        return instruction(BOOL.times(self.type.lanes), text)

    return method


class IrValue:
    """Integers compare as signed; `//`, `%` and `>>` take them as unsigned."""

    __slots__ = ("name", "type")

    def __init__(self, type: Type, name: str) -> None:
        self.type, self.name = type, name

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("an IR value has no truth value while code is generated")

    __add__ = __radd__ = _arithmetic("add", "fadd")
    __mul__ = __rmul__ = _arithmetic("mul", "fmul")
    __sub__, __rsub__ = _arithmetic("sub", "fsub"), _arithmetic("sub", "fsub", swap=True)
    __truediv__, __rtruediv__ = _arithmetic("", "fdiv"), _arithmetic("", "fdiv", swap=True)
    __floordiv__, __mod__ = _arithmetic("udiv"), _arithmetic("urem")
    __and__, __or__, __xor__ = _arithmetic("and"), _arithmetic("or"), _arithmetic("xor")
    __lshift__, __rshift__ = _arithmetic("shl"), _arithmetic("lshr")
    __lt__, __le__ = _comparison("slt", "olt"), _comparison("sle", "ole")
    __gt__, __ge__ = _comparison("sgt", "ogt"), _comparison("sge", "oge")
    signed_shift = _arithmetic("ashr")  # to the right
    equals, differs = _comparison("eq", "oeq"), _comparison("ne", "une")

    def __neg__(self) -> IrValue:
        return instruction(self.type, f"fneg {self}") if self.type.is_float else 0 - self

    def __invert__(self) -> IrValue:
        return self ^ -1

    def convert(self, how: str, scalar: Type) -> IrValue:
        """`how` is LLVM's name for the conversion, such as "trunc" or "bitcast"."""
        type = scalar.times(self.type.lanes)
        return instruction(type, f"{how} {self} to {type}")

    def viewed(self, scalar: Type) -> IrValue:
        """The same bits as a vector of other elements."""
        type = scalar.times(self.type.lanes * self.type.bits // scalar.bits)
        return instruction(type, f"bitcast {self} to {type}")

    def reduced(self, combine: Callable[[IrValue, IrValue], IrValue]) -> IrValue:
        """The lanes combined into one scalar, in a fixed order."""
        half = self.type.lanes // 2
        if not half:
            return self.lane(0)
        return combine(self.part(0, half), self.part(half, half)).reduced(combine)

    def splat(self, lanes: int) -> IrValue:
        one = self.type.times(1)
        return shuffle(instruction(one, f"insertelement {one} poison, {self}, i32 0"), [0] * lanes)

    def lane(self, index: int) -> IrValue:
        return instruction(self.type.times(0), f"extractelement {self}, i32 {index}")

    def part(self, start: int, lanes: int) -> IrValue:
        return self if lanes == self.type.lanes else shuffle(self, range(start, start + lanes))

    def padded(self, lanes: int) -> IrValue:
        """The same lanes, and zeros after them."""
        own = self.type.lanes
        indices = [min(k, own) for k in range(lanes)]
        return self if lanes == own else shuffle(self, indices, const(self.type, 0))


Operand = IrValue | float


def shuffle(first: IrValue, indices: Sequence[int], second: IrValue | None = None) -> IrValue:
    mask = ", ".join(f"i32 {index}" for index in indices)
    other = f"{first.type} poison" if second is None else second
    text = f"shufflevector {first}, {other}, <{len(indices)} x i32> <{mask}>"
    return instruction(first.type.times(len(indices)), text)


def joined(parts: Sequence[IrValue]) -> IrValue:
    """A power of two of equal vectors, end to end."""
    if len(parts) == 1:
        return parts[0]
    first, second = joined(parts[: len(parts) // 2]), joined(parts[len(parts) // 2 :])
    return shuffle(first, range(2 * first.type.lanes), second)


def lane_numbers(lanes: int) -> IrValue:
    return IrValue(I32.times(lanes), "<" + ", ".join(f"i32 {k}" for k in range(lanes)) + ">")


def select(condition: IrValue, if_true: Operand, if_false: Operand) -> IrValue:
    type = next((v.type for v in (if_true, if_false) if isinstance(v, IrValue)), I64)
    text = f"select {condition}, {coerce(type, if_true)}, {coerce(type, if_false)}"
    return instruction(type, text)


def at_most(value: IrValue, limit: Operand) -> IrValue:
    """A NaN `value` stays NaN."""
    return select(value > limit, limit, value)


def at_least(value: IrValue, limit: Operand) -> IrValue:
    return select(value < limit, limit, value)


def call(result: Type, callee: IrValue, *args: IrValue | int) -> IrValue:
    """Python integers are passed as i64."""
    text = f"call {result} {callee.name}({', '.join(str(coerce(I64, a)) for a in args)})"
    if result != VOID:
        return instruction(result, text)
    statement(text)
    return IrValue(VOID, "")


def intrinsic(result: Type, name: str, *args: IrValue) -> IrValue:
    types = ", ".join(str(a.type) for a in args)
    body.get().declarations[f"declare {result} @llvm.{name}({types})"] = None
    return call(result, IrValue(PTR, f"@llvm.{name}"), *args)


def elementwise(name: str, *operands: Operand) -> IrValue:
    """An intrinsic whose operands and result are of one type."""
    type = next(v.type for v in operands if isinstance(v, IrValue))
    return intrinsic(type, f"{name}.{type.mangled}", *(coerce(type, v) for v in operands))


def fma(a: Operand, b: Operand, c: Operand) -> IrValue:
    """`a * b + c`, fused where the target can: `llvm.fma` would call a library elsewhere."""
    return elementwise("fmuladd", a, b, c)


class Pointer(IrValue):
    """An address that counts in elements. It need not be aligned."""

    __slots__ = ("element",)

    def __init__(self, address: IrValue, element: Type = I8) -> None:
        super().__init__(PTR, address.name)
        self.element = element

    def __add__(self, count: Operand) -> Pointer:
        if isinstance(count, int) and not count:
            return self
        text = f"getelementptr {self.element}, {self}, {coerce(I64, count)}"
        return Pointer(instruction(PTR, text), self.element)

    def opaque(self) -> Pointer:
        """The same address, with its derivation hidden from LLVM.

        Loop strength reduction tries every way to regroup the terms of an address in a loop, which
        would take a third of a compile. Behind this, a loop's starting address is one term.
        """
        return Pointer(instruction(PTR, f"freeze {self}"), self.element)

    def bytes_on(self, count: IrValue | int) -> Pointer:
        return Pointer(Pointer(self) + count, self.element)

    def __getitem__(self, index: IrValue | int) -> IrValue:
        return (self + index).load()

    def __setitem__(self, index: IrValue | int, value: Any) -> None:
        (self + index).store(value)

    def load(self, lanes: int = 0) -> IrValue:
        type = self.element.times(lanes)
        return instruction(type, f"load {type}, {self}, align {self._alignment}")

    def store(self, value: Operand) -> None:
        statement(f"store {coerce(self.element, value)}, {self}, align {self._alignment}")

    @property
    def _alignment(self) -> int:
        return min(max(self.element.bits // 8, 1), 4) if body.get().aligned else 1

    def prefetch(self, level: int = 1) -> None:
        """Asks for the line to be brought into the cache of the given level."""
        options = (const(I32, n) for n in (0, 4 - level, 1))
        intrinsic(VOID, "prefetch.p0", self, *options)

    def acquire(self) -> IrValue:
        return instruction(self.element, f"load atomic {self.element}, {self} acquire, align 8")

    def release(self, value: IrValue | int) -> None:
        statement(f"store atomic {coerce(self.element, value)}, {self} release, align 8")

    def exchange(self, value: IrValue | int) -> IrValue:
        text = f"atomicrmw xchg {self}, {coerce(self.element, value)} acq_rel"
        return instruction(self.element, text)

    def replace(self, old: IrValue | int, new: IrValue | int) -> IrValue:
        """Atomically stores `new` if the value is `old`, and says whether it was."""
        values = f"{coerce(self.element, old)}, {coerce(self.element, new)}"
        pair = Type(f"{{{self.element}, i1}}")
        result = instruction(pair, f"cmpxchg {self}, {values} acq_rel acquire")
        return instruction(BOOL, f"extractvalue {result}, 1")


def stack(element: Type, count: int, alignment: int = 0) -> Pointer:
    current = body.get()
    name = f"%v{next(current.numbers)}"
    aligned = f", align {alignment}" if alignment else ""
    current.allocas.append(f"{name} = alloca [{count} x {element}]{aligned}")
    return Pointer(IrValue(PTR, name), element)
