"""A Windows DLL for x86-64 with one function, which jumps to the address that lies at `TARGET`."""

import struct

_PAGE, _BLOCK = 0x1000, 0x200  # sections are aligned to these, in memory and in the file
_CODE, TARGET = _PAGE, 2 * _PAGE  # the two sections' places, counted from the loaded DLL's start
_DIRECTORY = _CODE + 16  # of the exports


def image(name: str) -> bytes:
    jump = b"\xff\x25" + struct.pack("<i", TARGET - (_CODE + 6))
    # One each of: a function's place, a name's place, and the name's index among the functions.
    functions, names, indices, text = (_DIRECTORY + offset for offset in (40, 44, 48, 50))
    exports = struct.pack("<12x7I2IH", text, 1, 1, 1, functions, names, indices, _CODE, text, 0)
    exports += name.encode() + b"\0"

    dos = struct.pack("<2s58xI", b"MZ", 64)
    machine, executable_dll = 0x8664, 0x2022
    file = struct.pack("<4s2H12x2H", b"PE", machine, 2, 240, executable_dll)
    wide, version, console, relocatable = 0x20B, (6, 0), 3, 0x160  # it has no absolute address
    optional = struct.pack("<H2x2I8xIQ", wide, _BLOCK, _BLOCK, _CODE, 0x180000000)
    optional += struct.pack("<2I2H4x2H4x", _PAGE, _BLOCK, *version, *version)
    optional += struct.pack("<2I4x2H", TARGET + _PAGE, _BLOCK, console, relocatable)
    optional += struct.pack("<4Q4xI", *(1 << 20, _PAGE) * 2, 16)  # stack, heap, and 16 directories
    optional += struct.pack("<2I120x", _DIRECTORY, len(exports))
    sections = [
        struct.pack("<8s4I12xI", title, _BLOCK, place, _BLOCK, block * _BLOCK, access)
        for block, title, place, access in [
            (1, b".text", _CODE, 0x60000020),  # code: read and execute
            (2, b".data", TARGET, 0xC0000040),  # data: read and write
        ]
    ]
    code = jump.ljust(_DIRECTORY - _CODE, b"\xcc") + exports
    blocks = b"".join([dos, file, optional, *sections]), code, b""
    return b"".join(block.ljust(_BLOCK, b"\0") for block in blocks)
