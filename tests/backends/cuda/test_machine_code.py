"""What NVIDIA's assembler makes of a persistent loop."""

import pytest

import gpu_stalls
import recurra
from nets import SHIPPED
from recurra.backends.cuda import compiler
from recurra.backends.cuda.hardware import A100, H100
from recurra.backends.cuda.program import CudaProgram
from recurra.stack import schedule

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("hardware", "cell", "hidden", "options"),
    [
        (H100, "lstm", 64, {}),
        (H100, "lstm", 256, {}),
        (H100, "layernorm-lstm", 256, {}),
        (A100, "gru", 256, {"recurrent_dropout": 0.1, "zoneout": 0.1}),
    ],
)
def test_a_step_reads_no_descriptor_and_its_estimate_covers_its_stalls(
    hardware, cell, hidden, options
):
    spec = recurra.Spec(SHIPPED[cell], hidden, hidden, **options)
    for which in schedule.training(schedule.inference(spec, True))[:2]:
        program = CudaProgram(which, "float16", hardware, "persistent_static")
        (kernel,) = (each for each in program.kernels(16) if "persistent" in each.label)
        code = gpu_stalls.disassembled(compiler.cubin(kernel, hardware.capability))
        loop = gpu_stalls.time_loop(code)
        assert any(gpu_stalls.DESCRIPTOR.search(each.text) for each in code)
        assert not [each.text for each in loop if gpu_stalls.DESCRIPTOR.search(each.text)]
        assert not [each.text for each in loop if each.text.split(".")[0].endswith(("LD", "ST"))]
        assert sum(each.stall for each in loop) + 100 < program.plans(16)[0].cycles
