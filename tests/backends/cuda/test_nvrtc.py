"""NVIDIA's own compiler takes every kind of plan, and needs no GPU for it."""

import functools
import logging
import re
from unittest import mock

import pytest
from cuda.bindings import nvrtc

import probes
import recurra
from nets import SHIPPED
from recurra.backends.cuda import compiler
from recurra.backends.cuda.device import Kernel
from recurra.backends.cuda.hardware import A100, H100
from recurra.backends.cuda.plan import METHODS
from recurra.backends.cuda.program import CudaProgram
from recurra.backends.interface import CannotRun
from recurra.stack import schedule

DROPOUTS = {"input_dropout": 0.1, "recurrent_dropout": 0.1, "zoneout": 0.1}
QUICK = [
    ("lstm", 128, 16, "float16", {}),
    ("gru", 500, 64, "bfloat16", {}),
    ("rnn", 100, 3, "float32", DROPOUTS),
]
SLOW = [
    ("lstm", 512, 16, "float16", {}),
    ("lstm", 1024, 64, "bfloat16", {}),
    ("lstm", 256, 1, "float32", {}),
    ("gru-before", 200, 32, "tf32", {}),
    ("layernorm-lstm", 250, 8, "float16", {}),
]
EMPTY = Kernel("test kernel", "__global__ void recurra_kernel() {}", 32)
compiled = functools.cache(compiler.compile_kernel)


@pytest.mark.parametrize("hardware", [A100, H100], ids=["sm_80", "sm_90"])
@pytest.mark.parametrize(
    ("cell", "hidden", "batch", "precision", "options"),
    [*QUICK, *(pytest.param(*case, marks=pytest.mark.slow) for case in SLOW)],
)
def test_every_plan_compiles_without_spills(hardware, cell, hidden, batch, precision, options):
    spec = recurra.Spec(SHIPPED[cell], hidden, hidden, **options)
    training = schedule.training(schedule.inference(spec, True))
    programs = [CudaProgram(one, precision, hardware, m) for one in training[:2] for m in METHODS]
    kernels = {k for one in programs if not one.obstacle(batch) for k in one.kernels(batch)}
    assert sum("persistent" in kernel.label for kernel in kernels) >= 2
    for kernel in kernels:
        log = compiled(kernel, hardware.capability).log
        in_memory = re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", log)
        assert set(in_memory) == {"0"}, f"{kernel.label}\n{log}"
        assert int(re.search(r"Used (\d+) registers", log)[1]) * kernel.threads <= 65536
        assert "bytes smem" not in log  # it has no static shared memory on top
        assert kernel.shared_bytes <= hardware.shared_bytes


@pytest.mark.parametrize("hardware", [A100, H100], ids=["sm_80", "sm_90"])
def test_the_probes_compile(hardware):
    for kernel in probes.kernels(hardware).values():
        assert compiled(kernel, hardware.capability).cubin.startswith(b"\x7fELF")


def test_the_disk_cache_tells_targets_apart_and_outlives_damage(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("RECURRA_CACHE_DIR", str(tmp_path))
    caplog.set_level(logging.INFO, "recurra")
    kernel = probes.kernels(A100)[1]
    first, again, other = (compiler.cubin(kernel, capability) for capability in (80, 80, 90))
    assert first == again != other
    assert [message.split()[0] for message in caplog.messages] == ["compiled", "loaded", "compiled"]
    for path in tmp_path.iterdir():
        path.write_bytes(path.read_bytes()[:-9])
    assert compiler.cubin(kernel, 80) == first


@pytest.mark.parametrize(("version", "given"), [((12, 8), False), ((12, 9), True), ((13, 0), True)])
def test_no_cache_is_given_only_to_compilers_that_know_it(version, given, monkeypatch):
    monkeypatch.setattr(compiler, "nvrtc_version", lambda: version)
    compile = nvrtc.nvrtcCompileProgram
    with mock.patch.object(nvrtc, "nvrtcCompileProgram", wraps=compile) as watched:
        compiler.compile_kernel(EMPTY, 80)
    assert (b"--no-cache" in watched.call_args.args[2]) == given


def test_what_nvrtc_cannot_compile_is_named():
    with pytest.raises(CannotRun, match=r"cannot compile for sm_990, only for .*sm_80, "):
        compiler.compile_kernel(EMPTY, 990)
    with pytest.raises(RuntimeError, match=r'for a test kernel:\n.*"nonsense" is undefined'):
        compiler.compile_kernel(EMPTY._replace(source="__global__ void f() { nonsense; }"), 80)
