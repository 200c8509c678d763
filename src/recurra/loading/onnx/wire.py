"""Protocol buffers, read in place and changed by splicing.

Importing `onnx`, then parsing and writing a model with it, takes longer than ONNX Runtime needs
to start. Here the bytes of a weight are skipped, never copied.
"""

from __future__ import annotations

import struct
from collections import defaultdict
from collections.abc import Mapping

_NUMBER, _BYTES = 0, 2  # wire types
_FIXED_SIZES = {1: 8, 5: 4}
_LONGEST_PATH = 4096
Piece = bytes | memoryview


class Message:
    """A protobuf message, as a span of `data`. Its key and length lie from `begin` to `start`."""

    __slots__ = ("_fields", "begin", "data", "number", "parent", "start", "stop")

    def __init__(
        self,
        data: memoryview,
        span: tuple[int, int, int] | None = None,
        number: int = 0,
        parent: Message | None = None,
    ) -> None:
        self.data, self.number, self.parent = data, number, parent
        self.begin, self.start, self.stop = span or (0, 0, len(data))
        self._fields: dict[int, list[tuple[int, int, int]]] | None = None

    def __bytes__(self) -> bytes:
        return bytes(self.data[self.start : self.stop])

    def messages(self, number: int) -> list[Message]:
        return [Message(self.data, span, number, self) for span in self._spans(number)]

    def texts(self, number: int) -> list[str]:
        spans = self._spans(number)
        return [str(self.data[start:stop], "utf-8", "surrogateescape") for _, start, stop in spans]

    def text(self, number: int) -> str:
        return ["", *self.texts(number)][-1]

    def integers(self, number: int) -> list[int]:
        """The signed integers of a repeated field, packed or not."""
        found = []
        for _, position, stop in self._spans(number):
            while position < stop:
                value, position = _read_number(self.data, position, stop)
                found.append(value - (value >> 63 << 64))
        return found

    def integer(self, number: int) -> int:
        return [0, *self.integers(number)][-1]

    def floats(self, number: int) -> list[float]:
        packed = b"".join(self.data[start:stop] for _, start, stop in self._spans(number))
        return list(struct.unpack_from(f"<{len(packed) // 4}f", packed))

    def _spans(self, number: int) -> list[tuple[int, int, int]]:
        if self._fields is None:
            self._fields = self._split()
        return self._fields.get(number, [])

    def _split(self) -> dict[int, list[tuple[int, int, int]]]:
        data, position, stop = self.data, self.start, self.stop
        fields = defaultdict(list)
        while (begin := position) < stop:
            key, start = _read_number(data, position, stop)
            if (kind := key & 7) == _BYTES:
                size, start = _read_number(data, start, stop)
                position = start + size
            elif kind == _NUMBER:
                position = _read_number(data, start, stop)[1]
            else:
                position = start + _FIXED_SIZES.get(kind, 0)
            if key < 8 or kind not in (_NUMBER, _BYTES, *_FIXED_SIZES):
                raise ValueError(f"it is not an ONNX model, or it is damaged at byte {begin}")
            if position > stop:
                raise _truncated(begin)
            fields[key >> 3].append((begin, start, position))
        return fields


def first_text(data: memoryview, position: int) -> str:
    """The text in the field that starts at `position`."""
    size, start = _read_number(data, _read_number(data, position, len(data))[1], len(data))
    return str(data[start : start + min(size, _LONGEST_PATH)], "utf-8", "surrogateescape")


def field(number: int, value: int | str | bytes) -> bytes:
    if isinstance(value, int):
        return _number(number << 3) + _number(value % 2**64)
    content = value.encode("utf-8", "surrogateescape") if isinstance(value, str) else value
    return _head(number, len(content)) + content


def spliced(root: Message, changes: Mapping[Message, bytes]) -> list[Piece]:
    """`root` with the fields that hold some messages replaced by other fields."""
    changed: dict[Message, set[Message]] = defaultdict(set)
    for message in changes:
        while message.parent:
            changed[message.parent].add(message)
            message = message.parent

    def pieces(message: Message) -> list[Piece]:
        result: list[Piece] = []
        position = message.start
        for child in sorted(changed[message], key=lambda child: child.begin):
            result.append(root.data[position : child.begin])
            if child in changes:
                result.append(changes[child])
            else:
                content = pieces(child)
                result += [_head(child.number, sum(map(len, content))), *content]
            position = child.stop
        return [*result, root.data[position : message.stop]]

    return pieces(root)


def _truncated(position: int) -> ValueError:
    return ValueError(f"it is truncated or damaged at byte {position}, or not an ONNX model")


def _read_number(data: memoryview, position: int, stop: int) -> tuple[int, int]:
    if position < stop and (value := data[position]) < 128:
        return value, position + 1
    value = 0
    for k, byte in enumerate(data[position : min(position + 10, stop)]):
        value |= (byte & 127) << 7 * k
        if byte < 128:
            return value % 2**64, position + k + 1
    raise _truncated(position)


def _number(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _number(value >> 7)


def _head(number: int, size: int) -> bytes:
    return _number(number << 3 | _BYTES) + _number(size)
