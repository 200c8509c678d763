"""The cache's key follows the package's code, however the package is shipped."""

import importlib.machinery
import importlib.util
import marshal
import pkgutil
import shutil
import sys
import types

import pytest

import recurra
from recurra.jit import cache
from recurra.jit.fingerprint import fingerprint

FILES = ["top.py", "inner/__init__.py", "inner/deeper/__init__.py", "inner/deeper/leaf.py"]


def sources(changed):
    return {name: f"VALUE = {int(name == changed)}" for name in ["__init__.py", *FILES]}


def on_disk(folder, changed, bytecode, zipped):
    for name, text in sources(changed).items():
        (path := folder / "sample" / name).parent.mkdir(parents=True, exist_ok=True)
        if bytecode:
            code = marshal.dumps(compile(text, name, "exec"))
            path.with_suffix(".pyc").write_bytes(importlib.util.MAGIC_NUMBER + bytes(12) + code)
        else:
            path.write_text(text)
    entry = shutil.make_archive(folder, "zip", folder) if zipped else str(folder)
    return importlib.util.module_from_spec(pkgutil.get_importer(entry).find_spec("sample"))


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize("bytecode", [False, True])
def test_a_change_to_any_module_gives_a_new_fingerprint(tmp_path, bytecode, zipped):
    first, same, *others = (
        fingerprint(on_disk(tmp_path / str(k), changed, bytecode, zipped))
        for k, changed in enumerate([None, None, *FILES])
    )
    assert first == same
    assert len({first, *others}) == 1 + len(FILES)


class FrozenImporter:
    """Holds one module as a code object, with no file, as PyInstaller's importer does."""

    def __init__(self, text):
        self.code = compile(text, "leaf", "exec")

    def iter_modules(self, prefix=""):
        yield "leaf", False

    def find_spec(self, name):
        return importlib.machinery.ModuleSpec(name, self)

    def get_code(self, name):
        return self.code


def test_a_frozen_application_is_told_by_its_code_objects(monkeypatch):
    def of(text):
        package = types.ModuleType("sample")
        package.__path__, package.__loader__ = ["frozen/sample"], FrozenImporter(text)
        monkeypatch.setitem(sys.path_importer_cache, "frozen/sample", package.__loader__)
        return fingerprint(package)

    assert of("VALUE = 0") == of("VALUE = 0") != of("VALUE = 1")


def test_code_that_cannot_be_read_shares_nothing(caplog):
    package = types.ModuleType("sample")
    package.__path__ = []
    assert fingerprint(package) != fingerprint(package)
    assert "compile anew" in caplog.text


def test_the_key_holds_recurras_code_and_version(monkeypatch, caplog):
    keys = {cache.key("a"), cache.key("a"), cache.key("b")}
    monkeypatch.setattr(recurra, "__version__", "99")
    keys.add(cache.key("a"))
    monkeypatch.setattr(cache, "_CODE", "other")
    assert len(keys | {cache.key("a")}) == 4
    assert fingerprint(recurra) and not caplog.text


def test_a_tilde_in_the_caches_folder_is_the_home_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    monkeypatch.setenv("RECURRA_CACHE_DIR", "~/x")
    assert cache.directory() == tmp_path / "x"
