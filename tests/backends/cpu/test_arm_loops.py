"""Arm's products with reduced-precision weights: what is packed, and the loops' machine code."""

import dataclasses

import numpy as np
import pytest

import arm_loops
import nets
import recurra
from levels import LEVELS
from recurra.backends.cpu.kernel.layout import KernelLayout, Variant
from recurra.backends.cpu.program import CpuProgram
from recurra.export import targets
from recurra.stack import schedule


def formats(machine, weight_dtype, size):
    spec = recurra.Spec(recurra.cells.LSTM(), size, size, weight_dtype=weight_dtype)
    (one,) = (run := schedule.inference(spec)).passes
    layout = KernelLayout(one.step, run.dtype, machine, Variant.of(run, one))
    return [panels.format.name for panels in layout.panels.values()]


@pytest.mark.parametrize(
    ("weight_dtype", "cached", "packed"),
    [
        ("float16", ["float32"] * 2, ["float16"] * 2),
        ("bfloat16", ["float32"] * 2, ["bfloat16"] * 2),
        ("int8", ["float32", "int8"], ["int16", "int8"]),
    ],
)
def test_16_bits_are_kept_only_where_they_save_time_or_an_exports_size(
    weight_dtype, cached, packed
):
    assert formats(LEVELS["neon"], weight_dtype, 128) == cached
    assert formats(LEVELS["neon"], weight_dtype, 256) == packed
    assert formats(LEVELS["avx2"], weight_dtype, 128) == packed
    assert formats(targets.machine("aarch64", None), weight_dtype, 128) == packed


@pytest.mark.parametrize("weight_dtype", ["float16", "bfloat16"])
def test_unpacked_weights_are_rounded_all_the_same(weight_dtype):
    """An ONNX session gives the program its weights as the model has them."""
    net = nets.random_net(recurra.cells.RNN(), "reference")
    run = schedule.inference(dataclasses.replace(net.spec, weight_dtype=weight_dtype))
    x, results = nets.random_input(net, 5, 2), []
    for level in "neon", "neon-packed":
        results.append(y := np.empty_like(x))
        CpuProgram(run, LEVELS[level]).run(schedule.Extent(5, 2), {"x": x, "y": y}, net.weights)
    nets.assert_same_bits(*results)
    assert np.abs(y - net(x)[0]).max() > 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("case", arm_loops.CASES)
def test_no_loop_spills_or_rearranges_its_weights(case):
    loops = list(arm_loops.product_loops(*arm_loops.CASES[case]))
    assert loops and [loop.stack_references for loop in loops] == [0] * len(loops)
    assert not any(shuffle in loop.text for loop in loops for shuffle in ("uzp", "addp", "tbl"))
