"""Loads our own ELF objects, so that a process with a warm cache never imports LLVM.

They hold only code and constants, and import nothing but Windows' stack probe. macOS's objects are
loaded by LLVM.
"""

import struct
from collections.abc import Sequence
from typing import NamedTuple

from recurra.base.system import system
from recurra.jit.target import Target

MAGIC = b"\x7fELF"
_SYMBOL_TABLE, _RELOCATIONS = 2, 4  # section types
_ALLOCATED = 2  # a section flag
_STACK_PROBE = "__chkstk"
_JUMP = b"\xff\x25\0\0\0\0"  # on x86-64, to the address that follows
# Kinds of relocation. Those of the two architectures have different numbers.
_RELATIVE_32 = (2, 4, 261)  # R_X86_64_PC32, R_X86_64_PLT32 and R_AARCH64_PREL32
_BRANCHES, _PAGE = (282, 283), 275  # R_AARCH64_JUMP26, CALL26 and ADR_PREL_PG_HI21
# R_AARCH64_ADD_ABS_LO12_NC and LDST<bits>_ABS_LO12_NC, with the address bits that each drops.
_WITHIN_PAGE = {277: 0, 278: 0, 284: 1, 285: 2, 286: 3, 299: 4}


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
    return "linux" in target.triple or target.triple.endswith("-elf")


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
    places = {s: starts[s.section] + s.value for s in table if s.section in starts}
    if (probe := Symbol(_STACK_PROBE, 0, 0)) in table:  # it may lie too far off for a call
        places[probe] = len(image)
        image += _JUMP + struct.pack("<Q", system.routine(_STACK_PROBE))
    for section in sections:
        if section.type == _RELOCATIONS and section.info in starts:
            for offset, kind, number, addend in struct.iter_unpack("<QIIq", section.content(data)):
                if (symbol := table[number]) not in places:
                    raise RuntimeError(f"generated code cannot refer to {symbol.name!r}")
                place = starts[section.info] + offset
                (word,) = struct.unpack_from("<I", image, place)
                word = _relocated(kind, word, place, places[symbol] + addend)
                struct.pack_into("<I", image, place, word)

    owner, base = system.executable(bytes(image))
    found = {symbol.name: place for symbol, place in places.items()}
    return owner, [base + found[name] for name in names]


def _relocated(kind: int, word: int, place: int, goal: int) -> int:
    """The `word` at `place`, made to refer to `goal`. The image starts on a page."""
    if kind in _RELATIVE_32:
        return (goal - place) % 2**32
    if kind in _BRANCHES:
        return word | (goal - place) // 4 % 2**26
    if kind == _PAGE:
        pages = (goal // 4096 - place // 4096) % 2**21
        return word | (pages & 3) << 29 | (pages >> 2) << 5
    if kind in _WITHIN_PAGE:
        return word | (goal % 4096 >> _WITHIN_PAGE[kind]) << 10
    raise RuntimeError(f"generated code has a relocation of the unknown kind {kind}")
