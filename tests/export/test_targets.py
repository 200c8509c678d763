"""Exported nets, linked with Debian's cross compilers and run on the least processor of a level."""

import re
import subprocess

import ml_dtypes
import numpy as np
import pytest

import exported
import nets
import own_cells
import recurra
import toolchains
from recurra import cells, math
from recurra.backends.cpu import hardware
from recurra.export import c_library
from toolchains import ARM, ARM64, RISCV, X86

pytestmark = pytest.mark.slow

# qemu 7.2 flushes subnormal halves as it widens them, which x86 processors do not.
HAS_AVX2 = "avx2" in [isa.name for isa in hardware.runnable()]
LEVELS = {
    "sse2": (X86, "sse2", "qemu64"),
    "avx2": (X86, "avx2", None if HAS_AVX2 else "Haswell"),
    "neon": (ARM64, "neon", "cortex-a53"),
    "neon-dot": (ARM64, "neon-dot", "cortex-a76"),
    "armv7": (ARM, "neon", "cortex-a8"),
    "armv7-vfpv4": (ARM, "neon-vfpv4", "cortex-a7"),
    "rv64gc": (RISCV, "rv64gc", "sifive-u54"),
    "rv64gcv": (RISCV, "rv64gcv", "rv64,v=true,vlen=128,vext_spec=v1.0"),
}
CELLS = {"lstm": cells.LSTM(), "gru": cells.GRU(), "layernorm-lstm": cells.LayerNormLSTM()}


def check(level, cell, folder, *sizes, **options):
    target, isa, cpu = LEVELS[level]
    net = nets.random_net(cell, "reference", *(sizes or (7, 21)), **options)
    exported.check(net, folder, target=target, isa=isa, cpu=cpu)
    assert subprocess.check_output([f"{target}-nm", "--undefined-only", folder / "net.o"]) == b""


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("level", [name for name in LEVELS if name != "neon-dot"])
def test_float32(level, cell, tmp_path):
    check(level, CELLS[cell], tmp_path)


@pytest.mark.parametrize("weight_dtype", ["float16", "int8"])
@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("level", ["neon", "neon-dot"])
def test_quantized_weights_on_aarch64(level, cell, weight_dtype, tmp_path):
    check(level, CELLS[cell], tmp_path, weight_dtype=weight_dtype)


@pytest.mark.parametrize("weight_dtype", ["float16", "bfloat16", "int8"])
@pytest.mark.parametrize("level", [name for name in LEVELS if name != "neon-dot"])
def test_quantized_weights(level, weight_dtype, tmp_path):
    check(level, CELLS["gru"], tmp_path, 5, 38, weight_dtype=weight_dtype)


@pytest.mark.parametrize(("inputs", "hidden"), [(7, 21), (32, 64), (45, 3)])
def test_bfdot_multiplies_rounded_operands(inputs, hidden, tmp_path):
    net = nets.random_net(CELLS["gru"], "reference", inputs, hidden, matmul_precision="medium")
    c_library(net, tmp_path, target=ARM64, isa="neon-bf16")
    assert "bfdot" in subprocess.check_output(
        [f"{ARM64}-objdump", "-d", tmp_path / "net.o"], text=True
    )
    x, state = nets.random_input(net, 19, 1), nets.random_state(net, 1)
    y, _ = exported.run(net, tmp_path, x, state, target=ARM64, cpu="max")

    def rounded(array):
        return array.astype(ml_dtypes.bfloat16).astype(np.float64)

    # Each step starts from the state that the code itself had, so no rounding falls otherwise.
    w_ih, w_hh, b_ih, b_hh = (
        net.weights[f"{a}_{b}_l0"] for a in ("weight", "bias") for b in ("ih", "hh")
    )
    h = np.concatenate([state[0], y[:-1]])
    a, b = (
        np.split(rounded(v) @ rounded(w).T + c, 3, -1)
        for v, w, c in ((x, w_ih, b_ih), (h, w_hh, b_hh))
    )
    reset, update = (1 / (1 + np.exp(-a[k] - b[k])) for k in (0, 1))
    nets.assert_close(y, update * h + (1 - update) * np.tanh(a[2] + reset * b[2]), 2e-6)


@pytest.mark.parametrize("level", ["neon", "armv7", "rv64gc"])
def test_a_stack_of_two_directions_in_float64(level, tmp_path):
    options = {"direction": "bidirectional", "output_len": 10, "dtype": "float64"}
    check(level, CELLS["gru"], tmp_path, 5, 5, 2, merge="sum", **options)


def test_wide_integer_operands_need_no_division_on_armv7(tmp_path):
    check("armv7", CELLS["gru"], tmp_path, 5000, 4, weight_dtype="int8")


@pytest.mark.parametrize("level", ["sse2", "neon", "armv7", "rv64gc"])
def test_the_floating_point_mode_is_ours_within_a_call(level, tmp_path):
    """The caller rounds upwards, and keeps subnormals. RISC-V cannot flush them."""
    target, isa, cpu = LEVELS[level]
    net = nets.random_net(own_cells.running_sum, "reference", 2, 2, dtype="float64")
    c_library(net, tmp_path, target=target, isa=isa)
    x = np.array([[[1, 1e-310]], [[1e-30, 1e-310]]])
    y, _ = exported.run(net, tmp_path, x, target=target, cpu=cpu)
    assert y[1, 0].tolist() == [1, 2 * 1e-310 if target == RISCV else 0]


@recurra.cell()
def every_function(p, x, h):
    a, b = math.normalize(p.linear("ih", x, 2) + p.linear("hh", h, 2)).split(2)
    a = math.minimum(math.softplus(a), math.elu(b)) + math.log(abs(b) + 1) * p.vector("v")
    b = b + math.sin(a) * math.cos(1e9 * (a > 0))
    return math.maximum(math.tanh(a), math.sigmoid(b) / math.exp(-abs(a)) / 9)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("level", ["armv7", "rv64gc", "rv64gcv"])
def test_no_function_needs_a_library_where_the_jit_does_not_run(level, dtype, tmp_path):
    (target, isa, cpu), net = (
        LEVELS[level],
        nets.random_net(every_function, "reference", dtype=dtype),
    )
    c_library(net, tmp_path, target=target, isa=isa)
    x = nets.random_input(net, 9, 1)
    nets.assert_close(exported.run(net, tmp_path, x, target=target, cpu=cpu), net(x))


@pytest.mark.parametrize("seed", range(6))
def test_random_cells(seed, tmp_path):
    target, isa, cpu = LEVELS[("armv7", "rv64gc", "neon")[seed % 3]]
    exported.check_random_cell(seed, tmp_path, target=target, isa=isa, cpu=cpu)


@pytest.mark.parametrize("level", ["neon", "armv7", "rv64gc"])
def test_the_object_links_into_a_shared_library_alone(level, tmp_path):
    """Code that is not position-independent, or wants an executable stack, gets a warning."""
    target = LEVELS[level][0]
    c_library(nets.random_net(CELLS["gru"], "reference", 7, 21), tmp_path, target=target)
    flags = ["-shared", "-nostdlib", "-Wl,--no-undefined,-z,text"]
    assert toolchains.build(tmp_path, "net.o", target=target, flags=flags).stat().st_size


@pytest.mark.parametrize("isa", ["avx2-vnni", "avx512", "avx512-vnni"])
def test_levels_that_qemu_lacks_compile_to_their_instructions(isa, tmp_path):
    net = nets.random_net(CELLS["gru"], "reference", 5, 38, weight_dtype="int8")
    code, *_ = c_library(net, tmp_path, target=X86, isa=isa)
    listing = subprocess.check_output([f"{X86}-objdump", "-d", code], text=True)
    assert ("vpdpbusd" in listing, "zmm" in listing) == ("vnni" in isa, "512" in isa)
    assert ("vpdpwssd" in listing, "vpmaddwd" in listing) == ("vnni" in isa, "vnni" not in isa)


@pytest.mark.parametrize(
    ("isa", "hidden", "register"),
    [("avx512", 20, "zmm"), ("avx512", 40, "zmm"), ("avx2", 12, "ymm")],
)
def test_a_narrow_row_fills_whole_registers_with_its_gates(isa, hidden, register, tmp_path):
    net = nets.random_net(CELLS["lstm"], "reference", 1, hidden)
    code, *_ = c_library(net, tmp_path, target=X86, isa=isa)
    listing = subprocess.check_output([f"{X86}-objdump", "-d", code], text=True)
    assert re.search(f"vdivps.*{register}", listing)
