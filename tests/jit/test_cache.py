"""A cache in any condition costs only a compile."""

import ctypes
import errno
import gc
import logging
import os
import subprocess
import sys
import threading

import pytest

from platforms import WINDOWS
from recurra.backends.cpu import hardware
from recurra.jit import cache, compiler, elf
from recurra.jit.flow import Module, table
from recurra.jit.ir import I64
from recurra.jit.library import JitLibrary


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("RECURRA_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def compiles(scale=3):
    """Builds and checks a small function, and says whether that took a compile."""
    generated = []

    def generate():
        generated.append(module := Module())
        module.define([I64], lambda k: table([5, 7])[k] * scale, export="f")
        return module

    library = JitLibrary("f", scale, hardware.host().target, generate, ["f"])
    assert ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(library.addresses["f"])(1) == 7 * scale
    return bool(generated)


def test_code_is_compiled_once_for_each_identity(folder):
    assert [compiles(), compiles(), compiles(4)] == [True, False, True]
    assert WINDOWS or folder.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize(
    "damage",
    [lambda b: b"", lambda b: b[:20], lambda b: b[:-9], lambda b: b[:99] + b"?" + b[100:]],
)
def test_a_damaged_file_is_replaced(folder, damage, caplog):
    compiles()
    (path,) = folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert [compiles(), compiles()] == [True, False]
    assert "damaged" in caplog.text


def test_a_file_under_another_name_is_not_trusted(folder):
    compiles()
    (first,) = folder.iterdir()
    compiles(4)
    (second,) = set(folder.iterdir()) - {first}
    second.write_bytes(first.read_bytes())
    assert compiles(4)


@pytest.mark.parametrize(("call", "code"), [("open", errno.EROFS), ("replace", errno.ENOSPC)])
def test_a_read_only_or_full_disk_is_reported(folder, monkeypatch, caplog, call, code):
    def refuse(*args, **kwargs):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, call, refuse)
    with caplog.at_level(logging.WARNING):
        assert [compiles(), compiles()] == [True, True]
    assert os.strerror(code) in caplog.text
    assert not list(folder.iterdir())


def test_a_file_in_place_of_the_folder(folder):
    folder.write_text("")
    assert [compiles(), compiles()] == [True, True]


def test_llvm_loads_the_code_on_other_platforms(monkeypatch):
    monkeypatch.setattr(elf, "can_load", lambda target: False)
    assert [compiles(), compiles()] == [True, False]


def test_code_that_llvm_loaded_is_freed_with_a_cycle():
    target = hardware.host().target
    cycle = [compiler.load(compiler.compile_object("", target), target, [])]
    cycle.append(cycle)
    del cycle
    assert gc.collect() > 0


@pytest.mark.skipif(not elf.can_load(hardware.host().target), reason="LLVM is the loader here")
def test_a_warm_cache_needs_no_llvm():
    script = """
import sys, recurra
spec = recurra.Spec(recurra.cells.RNN(), 1, 1, bias="none")
net = recurra.Net(spec, {"weight_ih_l0": [[100.0]], "weight_hh_l0": [[0.0]]})
print(net([[1.0]])[0].item(), "llvmlite.binding" in sys.modules)
"""
    runs = [subprocess.check_output([sys.executable, "-c", script], text=True) for _ in range(2)]
    assert runs == ["1.0 True\n", "1.0 False\n"]


def key(number):
    return f"{number:064x}"


def test_the_least_recently_used_files_are_evicted(folder, monkeypatch):
    monkeypatch.setenv("RECURRA_CACHE_MIB", "1")
    data = bytes(300_000)
    for number in range(3):
        cache.write(key(number), data)
        os.utime(folder / f"{key(number)}.kernel", (number, number))
    assert cache.read(key(0)) == data
    cache.write(key(3), data)
    assert [cache.read(key(number)) for number in range(4)] == [data, None, data, data]


def test_eviction_takes_a_killed_writers_file_and_none_of_the_users(folder, monkeypatch):
    monkeypatch.setenv("RECURRA_CACHE_MIB", "1")
    folder.mkdir()
    users = {"notes.txt", "my.kernel", "download.partial"}
    for name in *users, f"{key(0)}.a1b2_c3d.partial":
        (folder / name).write_bytes(bytes(1 << 20))
    cache.write(key(1), b"code")
    assert {path.name for path in folder.iterdir()} == {*users, f"{key(1)}.kernel"}


def test_a_size_of_zero_turns_the_cache_off(folder, monkeypatch):
    monkeypatch.setenv("RECURRA_CACHE_MIB", "0")
    assert [compiles(), compiles(), folder.exists()] == [True, True, False]


@pytest.mark.parametrize("text", ["-1", "1.5", "1G"])
def test_a_bad_size_is_named(monkeypatch, text):
    monkeypatch.setenv("RECURRA_CACHE_MIB", text)
    with pytest.raises(ValueError, match=f"RECURRA_CACHE_MIB is '{text}'"):
        compiles()


def test_a_compile_goes_ahead_when_no_thread_can_be_had(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert compiles()


def test_an_error_in_llvm_reaches_the_caller():
    with pytest.raises(RuntimeError, match="parsing error"):
        compiler.compile_object("nonsense", hardware.host().target)
