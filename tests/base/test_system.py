"""What the operating system is asked: this one for real, and others through their tables."""

import ctypes
import json
import re
import tomllib
from importlib import import_module

import psutil
import pytest
from packaging.requirements import Requirement
from typer.testing import CliRunner

import sysctl_tables
from pages import ROOT
from platforms import needs_posix
from processes import run_python
from recurra.backends.cpu import hardware
from recurra.base.system import system
from recurra.base.system.portable import address_of
from recurra.cli import app

MIB = 1 << 20


def test_only_base_system_asks_which_system_this_is():
    asks = re.compile(
        r"sys\.platform ?(==|!=|in|not)|os\.name|(has|get)attr\((os|mmap),|CDLL\(None|/proc/"
    )
    source = ROOT / "src/recurra"
    files = [path for path in source.rglob("*.py") if path.parent != source / "base/system"]
    assert files
    assert [path.name for path in files if asks.search(path.read_text("utf-8"))] == []


def test_the_machine_is_as_psutil_finds_it():
    assert 0 < system.usable_cores() <= psutil.cpu_count()
    assert system.physical_cores() <= psutil.cpu_count()
    assert 64 * MIB < system.memory_limit() <= psutil.virtual_memory().total
    assert all(size >= 128 << 10 for size in system.l2_caches())
    assert system.processor().name


@pytest.mark.skipif(not hasattr(psutil.Process, "cpu_affinity"), reason="there is no affinity")
def test_a_confined_process_counts_its_own_cores():
    code = """
        import psutil
        from recurra.base.system import system
        system.confine(1)
        print(len(psutil.Process().cpu_affinity()), system.usable_cores() <= 1)
        assert len(system.l2_caches()) <= 1
    """
    assert run_python(code).stdout == "1 True\n"


@pytest.mark.skipif(not system.loads_stubs, reason="this system has no stub library")
def test_a_stub_library_leads_to_its_function(tmp_path):
    (tmp_path / "twice.dll").write_text("damaged")
    prototype = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int)
    twice = prototype(lambda number: 2 * number)
    library = ctypes.CDLL(system.stub_library("twice", address_of(twice), tmp_path))
    assert prototype(("twice", library))(21) == 42


@needs_posix
@pytest.mark.parametrize(
    ("table", "cores", "physical", "caches"),
    [
        ("APPLE_M2", 4, 4, [16 * MIB]),
        ("TWO_CLUSTERS", 6, 6, [12 * MIB] * 2),
        ("TWO_FAST_KINDS", 18, 18, [16 * MIB, 8 * MIB, 8 * MIB]),
        ("OLD_INTEL", 12, 6, [MIB // 4] * 6),
    ],
)
def test_a_mac_leaves_out_its_efficiency_cores(table, cores, physical, caches):
    read = sysctl_tables.reader(getattr(sysctl_tables, table))
    mac = import_module("recurra.base.system.macos").MacOS(read)
    assert (mac.usable_cores(), mac.physical_cores(), mac.l2_caches()) == (cores, physical, caches)
    assert mac.processor().features == (set() if table == "OLD_INTEL" else {"ASIMDDP"})


@needs_posix
@pytest.mark.parametrize(("machine", "line"), [("arm64", 128), ("x86_64", 64)])
def test_apples_cache_lines_are_longer(machine, line, monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: machine)
    assert import_module("recurra.base.system.macos").MacOS().cache_line == line


@needs_posix
def test_linux_counts_a_cache_that_hyperthreads_share_once(tmp_path):
    l2_caches = import_module("recurra.base.system.linux").l2_caches
    for cpu in range(4):
        (folder := tmp_path / f"cpu{cpu}" / "cache" / "index2").mkdir(parents=True)
        (folder / "size").write_text("1024K\n")
        (folder / "shared_cpu_list").write_text(f"{cpu % 2},{cpu % 2 + 2}\n")
    assert l2_caches(tmp_path, [0, 1]) == l2_caches(tmp_path, range(4)) == [MIB] * 2
    assert l2_caches(tmp_path, [0, 2]) == [MIB]
    assert l2_caches(tmp_path, [9]) == []


def test_the_commands_say_why_an_unknown_processor_runs_no_kernel(monkeypatch):
    monkeypatch.setattr(system, "architecture", lambda: "ppc64le")
    monkeypatch.setattr(hardware, "host", hardware.host.__wrapped__)
    facts = json.loads(CliRunner().invoke(app, "info --json").output)
    assert facts["isa"] is None and "it needs 64-bit Linux" in facts["backends"]["cpu"]
    assert "none that Recurra's kernels can use" in CliRunner().invoke(app, "info").output
    with pytest.raises(ValueError, match="the cpu back end cannot run here: it needs"):
        hardware.host()


@pytest.mark.parametrize(
    ("platform", "machine", "newest"),
    [("darwin", "x86_64", "0.45.1"), ("darwin", "arm64", "0.50.0"), ("linux", "x86_64", "0.50.0")],
)
def test_an_intel_mac_gets_the_last_llvmlite_that_has_its_wheel(platform, machine, newest):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    where, versions = {"sys_platform": platform, "platform_machine": machine}, ["0.45.1", "0.50.0"]
    for need in map(Requirement, project["dependencies"]):
        if need.name == "llvmlite" and (not need.marker or need.marker.evaluate(where)):
            versions = [*need.specifier.filter(versions)]
    assert versions[-1] == newest
