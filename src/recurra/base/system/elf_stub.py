"""An ELF shared object with no code. Its one symbol is an address that this process has."""

import struct

_MACHINES = {"x86_64": 62, "aarch64": 183}  # ELF's numbers
_HEADER, _SEGMENT, _SYMBOL, _ENTRY = "<16sHHIQQQIHHHHHH", "<IIQQQQQQ", "<IBBHQQ", "<QQ"
_SHARED_OBJECT = 3
_LOAD, _DYNAMIC, _STACK = 1, 2, 0x6474E551  # segment types
_READ_WRITE = 6
_GLOBAL_FUNCTION, _ABSOLUTE = 0x12, 0xFFF1
_HASH, _STRINGS, _SYMBOLS, _STRINGS_SIZE, _SYMBOL_SIZE = 4, 5, 6, 10, 11  # dynamic entries
_LARGEST_PAGE = 1 << 16


def image(name: str, address: int, machine: str) -> bytes:
    header_size, segment_size, symbol_size = map(struct.calcsize, (_HEADER, _SEGMENT, _SYMBOL))
    strings = b"\0" + name.encode() + b"\0"
    symbol = struct.pack(_SYMBOL, 1, _GLOBAL_FUNCTION, 0, _ABSOLUTE, address, 0)
    hashes = struct.pack("<6I", 1, 2, 1, 0, 0, 0)  # one bucket, whose chain is symbol 1
    tables = {_SYMBOLS: bytes(symbol_size) + symbol, _HASH: hashes, _STRINGS: strings}

    dynamic_start, dynamic_size = header_size + 3 * segment_size, 6 * struct.calcsize(_ENTRY)
    entries = {_STRINGS_SIZE: len(strings), _SYMBOL_SIZE: symbol_size}
    end = dynamic_start + dynamic_size
    for tag, content in tables.items():
        entries[tag], end = end, end + len(content)

    def segment(kind: int, start: int, size: int, alignment: int) -> bytes:
        return struct.pack(_SEGMENT, kind, _READ_WRITE, start, start, start, size, size, alignment)

    identity = b"\x7fELF\x02\x01\x01", _SHARED_OBJECT, _MACHINES[machine], 1
    places = 0, header_size, 0  # of the entry point, the segments and the sections
    sizes = header_size, segment_size, 3, 0, 0, 0  # three segments, and no sections
    return b"".join(
        [
            struct.pack(_HEADER, *identity, *places, 0, *sizes),
            segment(_LOAD, 0, end, _LARGEST_PAGE),
            segment(_DYNAMIC, dynamic_start, dynamic_size, 8),
            segment(_STACK, 0, 0, 16),  # without it, the loader makes the stacks executable
            *(struct.pack(_ENTRY, *entry) for entry in [*entries.items(), (0, 0)]),
            *tables.values(),
        ]
    )
