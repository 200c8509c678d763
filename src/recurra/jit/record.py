"""Structures that Python and generated code share. Every field takes eight bytes.

Where an address is shorter than that, it lies at the start of its field.
"""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

from recurra.jit.ir import I8, I64, PTR, IrValue, Pointer, Type, stack


class Integer:
    index: int

    def __set_name__(self, owner: type[Record], name: str) -> None:
        self.index = len(owner.fields)
        owner.fields = (*owner.fields, name)

    def __get__(self, record: Record, owner: object = None) -> IrValue:
        return record.words[self.index]

    def __set__(self, record: Record, value: IrValue | int) -> None:
        record.words[self.index] = value


class Address(Integer):
    def __init__(self, element: Type = I8) -> None:
        self.element = element

    def __get__(self, record: Record, owner: object = None) -> Pointer:
        return Pointer(Pointer(record.words + self.index, PTR).load(), self.element)

    def __set__(self, record: Record, value: IrValue | int) -> None:
        Pointer(record.words + self.index, PTR).store(value)


class Record:
    """A subclass lists `Integer` and `Address` fields; an instance is a view of one in memory."""

    fields: ClassVar[tuple[str, ...]] = ()

    def __init__(self, address: IrValue) -> None:
        self.words = Pointer(address, I64)

    @classmethod
    def local(cls) -> Self:
        return cls(stack(I64, len(cls.fields)))

    @classmethod
    def table(cls, rows: Sequence[Mapping[str, IrValue | int]]) -> Self:
        """The first of some adjacent records on the stack. Fields that are not given are zero."""
        first = cls(stack(I64, len(cls.fields) * len(rows)))
        for index, values in enumerate(rows):
            record = cls.at(first.words, index)
            assert values.keys() <= set(cls.fields), values
            for name in cls.fields:
                setattr(record, name, values.get(name, 0))
        return first

    @classmethod
    def at(cls, array: IrValue, index: IrValue | int) -> Self:
        return cls(Pointer(array, I64) + index * len(cls.fields))

    @classmethod
    def encode(cls, **values: Any) -> bytes:
        """The structure's bytes. Fields that are not given are zero."""
        numbers = [values.pop(name, 0) for name in cls.fields]
        assert not values, values
        return struct.pack(f"{len(numbers)}Q", *numbers)

    def field(self, name: str) -> Pointer:
        return self.words + self.fields.index(name)
