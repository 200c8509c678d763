"""Exports for systems other than Linux: run where there is an emulator, and else linked."""

import ctypes
import subprocess

import numpy as np
import pytest

import exported
import nets
import oracles
import own_cells
from recurra import cells
from recurra.export import c_library, targets
from recurra.jit import compiler

pytestmark = [pytest.mark.platforms, pytest.mark.slow]

NEW_CODE = ["wasm32", "cortex-m4", "cortex-m7", "cortex-m55"]  # the others share Linux's kernels
ANDROID = ["aarch64-linux-android", "armv7-linux-androideabi", "x86_64-linux-android"]
WINDOWS = ["x86_64-windows", "x86_64-mingw32"]
_LD64 = "ld64.lld-19 -dylib -fatal_warnings -o library -platform_version"
LINKERS = {
    "arm64-macos": f"{_LD64} macos 11.0 11.0 -arch arm64",
    "x86_64-macos": f"{_LD64} macos 10.13 10.13 -arch x86_64",
    "arm64-ios": f"{_LD64} ios 12.0 12.0 -arch arm64",
    "arm64-windows": "lld-link-19 /dll /noentry /wx /export:net_step /out:library",
    **dict.fromkeys(ANDROID, "ld.lld-19 -shared --no-undefined --fatal-warnings -o library"),
}


@pytest.mark.parametrize("weight_dtype", [None, "float16", "bfloat16", "int8"])
@pytest.mark.parametrize("target", NEW_CODE)
def test_each_weight_format(target, weight_dtype, tmp_path):
    net = nets.random_net(cells.GRU(), "reference", 5, 38, weight_dtype=weight_dtype)
    exported.check(net, tmp_path, target=target)


@pytest.mark.parametrize("target", NEW_CODE + ANDROID + WINDOWS)
def test_an_lstm_with_row_sums(target, tmp_path):
    net = nets.random_net(cells.LayerNormLSTM(), "reference", 7, 21)
    exported.check(net, tmp_path, target=target)


@pytest.mark.parametrize("target", ["wasm32", "cortex-m7", "cortex-m55", "x86_64-windows"])
def test_a_stack_of_two_directions_in_float64(target, tmp_path):
    options = {"direction": "bidirectional", "output_len": 10, "dtype": "float64", "merge": "sum"}
    net = nets.random_net(cells.GRU(), "reference", 5, 5, 2, **options)
    exported.check(net, tmp_path, target=target)


@pytest.mark.parametrize("seed", range(6))
def test_random_cells(seed, tmp_path):
    target = ("wasm32", "cortex-m7", "cortex-m55")[seed % 3]
    exported.check_random_cell(seed, tmp_path, target=target)


@pytest.mark.parametrize("target", [*NEW_CODE, "x86_64-windows"])
def test_the_floating_point_mode_is_ours_within_a_call(target, tmp_path):
    """The caller rounds upwards, and keeps subnormals. WebAssembly zeroes one when it reads it."""
    c_library(
        net := nets.random_net(own_cells.running_sum, "reference", 2, 2), tmp_path, target=target
    )
    x = np.array([[[1, 1e-40]], [[1e-30, 0]]], np.float32)
    y, _ = exported.run(net, tmp_path, x, target=target)
    assert y[1, 0].tolist() == [1, 0]


@pytest.mark.parametrize(
    ("target", "instruction"),
    [("wasm32", "i32x4.dot_i16x8_s"), ("cortex-m4", "smlad"), ("cortex-m55", "vmullb.s8")],
)
def test_int8_gets_the_targets_own_multiply(target, instruction, tmp_path):
    net = nets.random_net(cells.GRU(), "reference", 5, 38, weight_dtype="int8")
    code, *_ = c_library(net, tmp_path, target=target)
    assert instruction in subprocess.check_output(["llvm-objdump-19", "-d", code], text=True)


@pytest.mark.parametrize("target", LINKERS)
def test_the_object_links_into_a_shared_library_alone(target, tmp_path):
    net = nets.random_net(cells.LSTM(), "reference", 7, 21, weight_dtype="int8")
    code, *_ = c_library(net, tmp_path, target=target)
    subprocess.run([*LINKERS[target].split(), code], cwd=tmp_path, check=True)
    assert b"net_step" in (tmp_path / "library").read_bytes()


def test_an_intel_macs_object_runs_here(tmp_path):
    """LLVM loads Mach-O anywhere, and Linux passes these arguments as macOS does."""
    net = nets.random_net(cells.GRU(), "reference", 7, 21)
    code, *_ = c_library(net, tmp_path, target="x86_64-macos", isa="sse2")
    target = targets.machine("x86_64-macos", "sse2").target
    _owner, (address,) = compiler.load(code.read_bytes(), target, ["net_sequence"])
    x, (h,) = nets.random_input(net, 19, 1), nets.random_state(net, 1)
    expected = oracles.run(net.spec, net.weights, x, (h,))
    scratch, y = np.empty(1 << 16, np.uint8), np.empty((19, 1, 21), np.float32)
    sequence = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 5)(address)
    sequence(*(array.ctypes.data for array in (h, scratch, x, y)), len(x))
    nets.assert_close((y, (h,)), expected)
