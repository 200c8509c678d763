"""Loaded code finds its constants and its other functions, and may have a large frame."""

import ctypes

import pytest

from recurra.backends.cpu import hardware
from recurra.jit import compiler, elf
from recurra.jit.flow import Module, loop, table
from recurra.jit.ir import I8, I16, I32, I64, Pointer, call, stack
from recurra.jit.library import JitLibrary

WORDS = 40_000  # some eighty pages of stack


def generate():
    module = Module()
    far = module.data(bytes(range(251)) * 99, 1)  # pushes what follows to other pages
    near = module.data(bytes(range(7, 39)), 16)

    def sum_of_squares(count):
        squares = stack(I64, WORDS)
        squares[0] = 0
        with loop(1, count) as k:
            squares[k] = squares[k - 1] + k * k
        return squares[count - 1]

    def entry(index):
        total = call(I64, module.define([I64], sum_of_squares), index * (WORDS // 2))
        for element in I8, I16, I32:
            total += Pointer(near, element)[index].convert("zext", I64)
        return total + table([5, 6, 70])[index] + far[index + 24_000].convert("zext", I64)

    module.define([I64], entry, export="entry")
    return module


def test_every_kind_of_reference_is_resolved():
    library = JitLibrary("a test", "references", hardware.host().target, generate, ["entry"])
    entry = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(library.addresses["entry"])
    near = sum(int.from_bytes(bytes(range(7 + 2 * n, 7 + 3 * n)), "little") for n in (1, 2, 4))
    assert entry(2) == sum(k * k for k in range(WORDS)) + near + 70 + 24_002 % 251


def test_a_large_frame_for_windows_imports_only_its_stack_probe():
    data = compiler.compile_object(str(generate()), hardware.ISAS["sse2"].target("win32"))
    assert [s.name for s in elf.symbols(data) if s.name and not s.section] == ["__chkstk"]


def test_any_other_import_is_refused_by_name():
    text = "declare void @puts()\ndefine void @entry() #0 {\ncall void @puts()\nret void\n}"
    data = compiler.compile_object(text, hardware.ISAS["sse2"].target("linux"))
    with pytest.raises(RuntimeError, match="cannot refer to 'puts'"):
        elf.load(data, ["entry"])
