"""Compiles a module to an object file for a target, and checks that it imports no library."""

import io
import re
import struct
from typing import NamedTuple

from recurra.export import targets
from recurra.jit import elf
from recurra.jit.flow import Module
from recurra.jit.target import Target

_MACH_O, _WASM = b"\xcf\xfa\xed\xfe", b"\0asm"


class ObjectFile(NamedTuple):
    content: bytes
    imports: list[str]  # those that the target's row allows


def compiled(module: Module, target: Target) -> ObjectFile:
    from recurra.jit import compiler  # LLVM is imported only when it is needed

    content = compiler.compile_object(str(module), target, fold=True)
    names, row = imports(content), targets.platform(target.triple)
    if refused := [name for name in names if not re.fullmatch(row.routines, name)]:
        raise ValueError(
            f"cannot export this net for {target.triple} ({target.cpu}): the processor lacks "
            f"an instruction, so the code would have to call {', '.join(refused)}"
        )
    return ObjectFile(content, names)


def imports(content: bytes) -> list[str]:
    """The symbols that an ELF, Mach-O, WebAssembly or COFF object leaves to the linker."""
    if content.startswith(elf.MAGIC):
        return [s.name for s in elf.symbols(content) if s.name and not s.section]
    if content.startswith(_MACH_O):
        return _mach_o_imports(content)
    if content.startswith(_WASM):
        return wasm_imports(content).functions
    return _coff_imports(content)


def _string(content: bytes, start: int) -> str:
    return content[start : content.index(0, start)].decode()


def _mach_o_imports(content: bytes) -> list[str]:
    place = 32  # the load commands follow the header
    while (command := struct.unpack_from("<6I", content, place))[0] != 2:  # LC_SYMTAB
        place += command[1]
    start, count, strings = command[2:5]
    symbols = struct.iter_unpack("<IB11x", content[start : start + 16 * count])
    return [_string(content, strings + name) for name, kind in symbols if not kind & 0x0E]


def _coff_imports(content: bytes) -> list[str]:
    place, count = struct.unpack_from("<8x2I", content)
    strings, names = place + 18 * count, []
    while place < strings:
        name, section, further_records = struct.unpack_from("<8s4xh3xB", content, place)
        place += 18 * (1 + further_records)
        if not section:  # a name of more than 8 bytes lies among the strings
            offset = strings + int.from_bytes(name[4:], "little")
            names.append(_string(name + b"\0", 0) if name[0] else _string(content, offset))
    return names


class WasmImports(NamedTuple):
    functions: list[str]
    pages: int  # of 64 KiB: the memory that the object's own data fills


def wasm_imports(content: bytes) -> WasmImports:
    stream = io.BytesIO(content)
    stream.seek(8)

    def number() -> int:
        """In LEB128."""
        (byte,) = stream.read(1)
        return byte if byte < 128 else byte - 128 + 128 * number()

    while number() != 2:  # the section of imports
        stream.seek(number(), io.SEEK_CUR)
    _, count = number(), number()
    functions, pages = [], 0
    for _ in range(count):
        _, name = (stream.read(number()).decode() for _ in range(2))
        kind = ("function", "table", "memory", "global")[number()]
        fields = [number() for _ in range({"function": 1, "table": 3}.get(kind, 2))]
        functions += [name] * (kind == "function")
        pages = fields[-1] if kind == "memory" else pages
    return WasmImports(functions, pages)
