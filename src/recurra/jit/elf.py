"""Loads our own x86-64 ELF objects, so that a process with a warm cache never imports LLVM.

They hold only code and constants, and import nothing. Other targets are loaded by LLVM.
"""

import ctypes
import mmap
import os
import struct
from collections.abc import Sequence
from typing import NamedTuple

from recurra.jit.target import Target

MAGIC = b"\x7fELF"
_SYMBOL_TABLE, _RELOCATIONS = 2, 4  # section types
_ALLOCATED = 2  # a section flag
_RELATIVE_32 = (2, 4)  # R_X86_64_PC32 and R_X86_64_PLT32


class _SectionHeader(NamedTuple):
    name: int
    type: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int

    def content(self, data: bytes) -> bytes:
        return data[self.offset : self.offset + self.size]


class Symbol(NamedTuple):
    name: str
    section: int  # 0: imported
    value: int


def can_load(target: Target) -> bool:
    return target.architecture == "x86_64" and "linux" in target.triple


def execution_obstacle() -> str | None:
    """Why this process cannot run generated code, as under systemd's `MemoryDenyWriteExecute`."""
    try:
        _executable(b"\0")
    except OSError as error:
        return str(error)
    return None


def _executable(image: bytes) -> tuple[mmap.mmap, int]:
    """Read-only, executable memory that holds `image`, and its address."""
    memory = mmap.mmap(-1, len(image), mmap.MAP_PRIVATE)
    memory.write(image)
    base = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    protect = ctypes.CDLL(None, use_errno=True).mprotect
    if protect(ctypes.c_void_p(base), ctypes.c_size_t(len(image)), mmap.PROT_READ | mmap.PROT_EXEC):
        cause = os.strerror(ctypes.get_errno())
        raise OSError(f"the system lets this process make no memory executable ({cause})")
    return memory, base


def _is_wide(data: bytes) -> bool:
    return data[4] == 2  # ELFCLASS64


def _sections(data: bytes) -> list[_SectionHeader]:
    word = "Q" if _is_wide(data) else "I"
    start, size, count = struct.unpack_from(f"<24x3{word}10x2H", data)[2:]
    headers = struct.iter_unpack(f"<2I4{word}2I2{word}", data[start : start + size * count])
    return [_SectionHeader(*fields) for fields in headers]


def symbols(data: bytes) -> list[Symbol]:
    """Of a little-endian object for any target."""
    sections = _sections(data)
    table = next(section for section in sections if section.type == _SYMBOL_TABLE)
    strings = sections[table.link].content(data)
    wide = _is_wide(data)
    entries = struct.iter_unpack("<I2xHQ8x" if wide else "<II6xH", table.content(data))
    return [
        Symbol(strings[name : strings.index(0, name)].decode(), *(rest if wide else rest[::-1]))
        for name, *rest in entries
    ]


def load(data: bytes, names: Sequence[str]) -> tuple[object, list[int]]:
    """The owner of the loaded code, and the addresses of the named functions."""
    sections, table = _sections(data), symbols(data)
    image, starts = bytearray(), {}
    for index, section in enumerate(sections):
        if section.flags & _ALLOCATED:
            image += bytes(-len(image) % max(section.alignment, 1))
            starts[index] = len(image)
            image += section.content(data)
    for section in sections:
        if section.type == _RELOCATIONS and section.info in starts:
            for offset, kind, number, addend in struct.iter_unpack("<QIIq", section.content(data)):
                symbol, place = table[number], starts[section.info] + offset
                if kind not in _RELATIVE_32 or symbol.section not in starts:
                    raise RuntimeError(f"generated code cannot refer to {symbol.name!r} ({kind})")
                distance = starts[symbol.section] + symbol.value + addend - place
                struct.pack_into("<i", image, place, distance)

    memory, base = _executable(bytes(image))
    found = {symbol.name: symbol for symbol in table}
    return memory, [base + starts[found[name].section] + found[name].value for name in names]
