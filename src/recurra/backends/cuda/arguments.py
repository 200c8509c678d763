"""Where a layer's arrays lie, and the structure that a kernel takes, for `layer.py`'s function.

An address here is a Python expression of that function's variables.
"""

from __future__ import annotations

import struct
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from recurra.backends.cuda.device import LENGTHS, OFFSETS, SEED
from recurra.backends.cuda.geometry import Precision
from recurra.backends.cuda.hardware import MAX_RECORDS
from recurra.backends.cuda.places import Location, Source, tape_columns
from recurra.stack.schedule import RESET, TAPE, Pass

# The structures of `kernels/arguments.cu`. An Array is its address, and then `_ARRAY`.
_HEADER, _PASS, _ARRAY = "=5Q2iq", struct.Struct("=4i"), struct.Struct("=2if2h")
COMMON_BUFFERS = LENGTHS, OFFSETS, SEED, RESET
_LARGEST_FLOAT = 3.4028235677973366e38  # and all above it rounds to infinity


def argument_bytes(arrays: int) -> int:
    return struct.calcsize(_HEADER) + 2 * (_PASS.size + arrays * (8 + _ARRAY.size))


class Matrix(NamedTuple):
    address: str
    stride: int  # in elements


class Variables:
    """Gives each array of a layer two variables: `a3`, and `a3_at` for its address."""

    def __init__(
        self, precision: Precision, buffers: Mapping[str, int], weights: Mapping[str, int]
    ) -> None:
        """`buffers` and `weights` have the size of the last axis of each that a call gives."""
        self.precision, self.buffers, self.weights = precision, buffers, weights
        self.lines: list[str] = []  # that set them all
        self._names: dict[Hashable, str] = {}

    def given(self, mapping: str, name: str) -> str:
        """One of the caller's "buffers", "weights" or "gradients"."""
        return self._named((mapping, name), f"{mapping}[{name!r}]")

    def scratch(self, one: Pass, source: Source, width: int) -> str:
        rows = "records" if source.kind == "records" else "2 * batch"
        dtype = "float32" if source.wide else self.precision.dtype
        return self._named((one, source), f"device.empty(({rows}, {width}), {dtype!r})")

    def _named(self, key: Hashable, array: str) -> str:
        if key not in self._names:
            name = self._names[key] = f"a{len(self._names)}"
            self.lines.append(f"{name}_at = address({name} := {array})")
        return self._names[key]


def _address(array: str, offset: int = 0, times: str = "", step: int = 0) -> str:
    """`offset + times * step` bytes into an array."""
    return f"{array}_at" + f" + {offset}" * bool(offset) + f" + {times} * {step}" * bool(step)


class PassArrays:
    """Finds the arrays of one pass."""

    def __init__(
        self, variables: Variables, one: Pass, tape_start: int, scratch: Mapping[Source, int]
    ) -> None:
        self.one, self._variables = one, variables
        self._tape_start, self._scratch = tape_start, scratch

    def matrix(self, place: Location, one_turn: bool = True) -> Matrix:
        """From the place's column on: the rows of all records, or those of the current turn."""
        source, variables = place.source, self._variables
        column, size = place.column, self._bytes(source)
        if source.kind == "port":
            window = self.one.windows[source.name]
            array, column = variables.given("buffers", window.buffer), column + window.offset
            return Matrix(_address(array, column * size), variables.buffers[window.buffer])
        width = self._scratch[source]
        array = variables.scratch(self.one, source, width)
        row_bytes = width * size if one_turn and source.kind == "turns" else 0
        return Matrix(_address(array, column * size, "turn % 2 * batch", row_bytes), width)

    def weight(self, name: str, row: int, column: int, mapping: str = "weights") -> Matrix:
        """A weight from `[row, column]` on, or its gradient."""
        variables, name = self._variables, name + self.one.suffix
        stride = variables.weights[name]
        offset = (row * stride + column) * variables.precision.bytes
        return Matrix(_address(variables.given(mapping, name), offset), stride)

    def columns(self, place: Location, width: int) -> str:
        """Some columns of scratch, as the host's array."""
        whole = self._scratch[place.source]
        array = self._variables.scratch(self.one, place.source, whole)
        return array if width == whole else f"{array}[:, {place.column}:{place.column + width}]"

    def vector_gradient(self, name: str, first: int, size: int) -> str:
        """Part of a vector's gradient, as the host's array."""
        array = self._variables.given("gradients", name := name + self.one.suffix)
        whole = self._variables.weights[name]
        return array if size == whole else f"{array}[{first}:{first + size}]"

    def descriptor(self, source: Source) -> tuple[str, bytes]:
        """A kernel's `Array`: its address, and the rest of it."""
        one, variables, size = self.one, self._variables, self._bytes(source)
        address, stride, keep, fill, add, pad = "0", 0, 0, 0.0, False, source.zero_padded
        if source.kind == "state":
            if stride := variables.buffers.get(source.name, 0):
                array = variables.given("buffers", source.name)
                address = _address(array, 0, "batch", one.index * stride * size)
        elif source.kind == "weight":
            address, stride = self.weight(source.name, source.row, source.column)
        elif source.kind == "scalar":
            fill = one.scalars[source.name]
        elif source.kind == "tape":
            array, stride = variables.given("buffers", TAPE), tape_columns(one.step)[-1]
            address = _address(array, 0, "records", self._tape_start * size)
        else:
            address, stride = self.matrix(Location(source), one_turn=False)
        if source.kind == "port":
            _, _, add, pad, fill, keep = one.windows[source.name]
            fill = fill if abs(fill) < _LARGEST_FLOAT else fill * float("inf")
        return address, _ARRAY.pack(stride * size, min(keep, MAX_RECORDS), fill, add, pad)

    def _bytes(self, source: Source) -> int:
        return 4 if source.wide else self._variables.precision.bytes


def arguments(passes: Sequence[PassArrays], sources: Sequence[Source]) -> tuple[struct.Struct, str]:
    """The layout of a launch's `Arguments`, and the fields to pack after those of the header."""
    layout, fields = _HEADER, []
    for pass_ in passes:
        one = pass_.one
        layout += f"{_PASS.size}s" + f"Q{_ARRAY.size}s" * len(sources)
        fields.append(repr(_PASS.pack(one.layer, one.index, one.reverse, one.descending)))
        fields += [f"{address}, {rest!r}" for address, rest in map(pass_.descriptor, sources)]
    unused = argument_bytes(len(sources)) - struct.calcsize(layout)  # the room of a second pass
    return struct.Struct(f"{layout}{unused}x"), ", ".join(fields)
