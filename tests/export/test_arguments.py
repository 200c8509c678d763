"""Targets, refusals, and the `recurra export` command."""

import pytest
from typer.testing import CliRunner

import nets
import toolchains
from recurra import cells
from recurra.backends.cpu import hardware
from recurra.cli import app
from recurra.export import c_library, library, objects, targets
from recurra.jit.flow import Module
from recurra.jit.ir import F32, elementwise

ELF_MACHINES = {"x86_64": 62, "aarch64": 183, "armv7": 40, "riscv64": 243}


@pytest.fixture(scope="module")
def net():
    return nets.random_net(cells.RNN(), "reference")


@pytest.mark.parametrize(
    ("triple", "start", "level"),
    [
        ("x86_64-pc-linux-gnu", "x86_64", "avx2"),
        ("aarch64-unknown-linux-musl", "aarch64", "neon"),
        ("arm64", "aarch64", "neon"),
        ("aarch64-poky-linux", "aarch64", "neon"),
        ("arm-linux-gnueabihf", "armv7", "neon"),
        ("arm-none-linux-gnueabihf", "armv7", "neon"),
        ("armv7-unknown-linux-musleabihf", "armv7", "neon"),
        ("riscv64gc-unknown-linux-gnu", "riscv64", "rv64gc"),
        ("x86_64-pc-windows-msvc", "x86_64-pc-windows-msvc", "avx2"),
        ("x86_64-w64-mingw32", "x86_64-w64-windows-gnu", "avx2"),
        ("x86_64-pc-windows-gnu", "x86_64-w64-windows-gnu", "avx2"),
        ("aarch64-apple-darwin", "aarch64-apple-macos", "neon-dot"),
        ("arm64-apple-macos14.0", "aarch64-apple-macos", "neon-dot"),
        ("aarch64-apple-ios", "aarch64-apple-ios", "neon"),
        ("aarch64-linux-android24", "aarch64-unknown-linux-android", "neon"),
        ("armv7a-linux-androideabi21", "armv7-unknown-linux-androideabi", "neon"),
        ("wasm32-unknown-emscripten", "wasm32", "simd128"),
        ("thumbv7em-none-eabihf", "thumbv7em", "cortex-m4"),
        ("cortex-m7", "thumbv7em", "cortex-m7"),
        ("thumbv8.1m.main-none-eabihf", "thumbv8.1m.main", "cortex-m55"),
    ],
)
def test_triples_are_read_as_toolchains_spell_them(triple, start, level):
    machine = targets.machine(triple, None)
    assert machine.target.triple.startswith(start) and machine.isa.name == level


def test_no_target_means_this_machine():
    assert targets.machine(None, None).isa.name == hardware.host().isa.name


@pytest.mark.parametrize("architecture", ELF_MACHINES)
def test_every_target_needs_no_toolchain(architecture, net, tmp_path):
    code, header, _ = c_library(net, tmp_path, target=architecture)
    assert int.from_bytes(code.read_bytes()[18:20], "little") == ELF_MACHINES[architecture]
    assert architecture in header.read_text()


@pytest.mark.parametrize("target", ["x86_64-linux-gnu", "x86_64-windows", "arm64-macos", "wasm32"])
def test_code_that_would_call_a_library_is_refused_in_each_format(target):
    module = Module()
    module.define([F32], lambda x: elementwise("exp", x), export="f")
    with pytest.raises(ValueError, match=r"would have to call _?expf$"):
        objects.compiled(module, targets.machine(target, None).target)


def test_the_header_names_the_routines_that_a_float32_processor_needs(tmp_path):
    net = nets.random_net(cells.RNN("relu"), "reference", 2, 2, dtype="float64")
    _, header, _ = c_library(net, tmp_path, target="cortex-m4")
    assert "library supplies: " in header.read_text() and "__aeabi_dmul" in header.read_text()
    _, header, _ = c_library(net, tmp_path, target="cortex-m7")
    assert "library supplies" not in header.read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"target": "i686-pc-windows-msvc"}, "the targets are x86_64-linux-gnu, aarch64"),
        ({"target": "wasm64"}, "cannot export for 'wasm64'"),
        ({"target": "arm-linux-gnueabi"}, "armv7-linux-gnueabihf"),
        ({"target": "arm-none-eabi"}, "cannot export"),
        ({"target": "x86_64-linux-gnux32"}, "cannot export"),
        ({"target": ""}, "cannot export"),
        (
            {"target": "aarch64", "isa": "avx2"},
            "for aarch64-linux-gnu, must be one of 'neon-bf16', 'neon-dot', 'neon'",
        ),
        ({"name": "my-net"}, "name must be an ASCII letter"),
        ({"name": "../up"}, "name must be"),
        ({"name": "net\n"}, "name must be"),
        ({"name": "é"}, "name must be"),
        ({"name": "n" * 201}, "the limit is 200"),
    ],
)
def test_bad_arguments_write_nothing(arguments, message, net, tmp_path):
    with pytest.raises(ValueError, match=message):
        c_library(net, tmp_path / "out", **arguments)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("options", [{"dtype": "float16"}, {"compute_dtype": "float64"}])
def test_data_that_would_need_converting_is_refused(options, tmp_path):
    with pytest.raises(ValueError, match=r"converts no data, so use dtype='float(32|64)'"):
        c_library(nets.random_net(cells.RNN(), "reference", **options), tmp_path)


def test_only_a_net_is_taken(net, tmp_path):
    with pytest.raises(TypeError, match=r"net must be a recurra\.Net, got Spec"):
        c_library(net.spec, tmp_path)


def test_weights_past_the_limit_are_refused(monkeypatch, net, tmp_path):
    monkeypatch.setattr(library, "_MAX_WEIGHT_BYTES", 100)
    with pytest.raises(ValueError, match="the limit of an export"):
        c_library(net, tmp_path)


def export(*arguments):
    return CliRunner().invoke(app, ["export", *map(str, arguments)])


def test_the_command_names_the_library_after_its_file(net, tmp_path):
    net.save(path := tmp_path / "2 [bold]voices.v1.safetensors")
    result = export(path, "-o", tmp_path)
    assert result.exit_code == 0, result.output
    assert "net_2_bold_voices_v1.h" in result.output and hardware.host().isa.name in result.output
    code, _, example = library.paths(tmp_path, "net_2_bold_voices_v1", None)
    assert toolchains.execute(toolchains.build(tmp_path, example, code)).startswith(b"sequence:")


def test_the_command_passes_its_options_on(tmp_path):
    options = {"direction": "bidirectional"}
    nets.random_net(cells.RNN(), "reference", **options).save(path := tmp_path / "a.safetensors")
    flags = "--target aarch64-linux-gnu --isa neon-dot --name voice --set weight_dtype=int8"
    result = export(path, "-o", tmp_path / "got", *flags.split())
    assert "There is no voice_step" in result.output
    narrow = nets.random_net(cells.RNN(), "reference", weight_dtype="int8", **options)
    for file in c_library(narrow, tmp_path, name="voice", target="aarch64", isa="neon-dot"):
        assert (tmp_path / "got" / file.name).read_bytes() == file.read_bytes()


def test_the_command_reports_errors_plainly(net, tmp_path):
    net.save(path := tmp_path / "net.safetensors")
    for arguments, message in [
        ((path, "-o", tmp_path, "--target", "mips"), "cannot export for 'mips'"),
        ((path, "-o", path), "exists"),
        ((tmp_path / "absent.safetensors", "-o", tmp_path), "absent.safetensors"),
    ]:
        result = export(*arguments)
        assert isinstance(result.exception, SystemExit) and message in result.output
