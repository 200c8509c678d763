"""The emulator must be right about the GPU, and must notice when a kernel is wrong."""

import struct

import numpy as np
import pytest

import probes
import recurra
from emulated import Run, assert_matches_reference, force_team
from emulator import SMALL, EmulationError, Emulator, NumpyDevice
from gradients import random_problem
from nets import SHIPPED
from recurra.backends.cuda.device import Kernel
from recurra.backends.cuda.source import handwritten

# The fragments of `mma` as NVIDIA's CUTLASS 4.2 gives them (cute/atom/mma_traits_sm80.hpp): the
# strides of lane % 4, of lane // 4, and of each bit of a value's number, in a column-major matrix.
SIXTEEN_BITS = {"a": (32, 1, 16, 8, 128), "b": (16, 1, 8, 64), "depth": 16}
TF32 = {"a": (16, 1, 8, 64), "b": (8, 1, 32), "depth": 8}
SUMS = 32, 1, 16, 8


@pytest.fixture(scope="module")
def found():
    return probes.run(NumpyDevice(Emulator()), np.copy, np.copy)


def offsets(strides):
    """[lane, value]"""
    lane, value = np.arange(32)[:, None], np.arange(2 ** len(strides[2:]))
    by_value = sum((value >> bit & 1) * stride for bit, stride in enumerate(strides[2:]))
    return lane % 4 * strides[0] + lane // 4 * strides[1] + by_value


@pytest.mark.parametrize(("probe", "layout"), [(1, SIXTEEN_BITS), (2, SIXTEEN_BITS), (3, TF32)])
def test_mma_fragments_lie_as_cutlass_says(found, probe, layout):
    words = probes.given(probe).reshape(6, probes.THREADS)[:, :32].T

    def matrix(words, strides, height):
        result = np.full(height * layout["depth"], np.nan)
        result[offsets(strides)] = np.ascontiguousarray(words).view(probes.MMA_TYPES[probe])
        return result.reshape(-1, height).T

    product = matrix(words[:, :4], layout["a"], 16) @ matrix(words[:, 4:], layout["b"], 8).T
    expected = product.T.ravel()[offsets(SUMS)] + np.arange(32)[:, None] + np.arange(4)
    np.testing.assert_array_equal(found[probes.ROWS[probe][0]].view(np.float32)[:, :32].T, expected)


def test_conversions_round_as_numpy_does(found):
    numbers = probes.given(0).view(np.float32)[: probes.BLOCKS * probes.THREADS]
    with np.errstate(over="ignore"):
        half, brain = (numbers.astype(t).astype(np.float32) for t in ("float16", "bfloat16"))
    for name, expected in {"narrow float16": half, "widen": half, "narrow bfloat16": brain}.items():
        np.testing.assert_array_equal(probes.numbers(name, found[name])[0], expected)
    rounded = found["round_to_tf32"][0]
    np.testing.assert_allclose(rounded.view(np.float32), numbers, rtol=2**-11)
    assert not (rounded[~np.isnan(numbers)] % 2**13).any()


def test_a_probe_reports_the_function_that_differs(found):
    assert not any(probes.disagreements(found, found).values())
    wrong = found | {"shuffle_xor": found["shuffle_xor"][:, ::-1]}
    assert [n for n, why in probes.disagreements(wrong, found).items() if why] == ["shuffle_xor"]


class Mutilated(Emulator):
    def __init__(self, old, new, seed):
        super().__init__(seed=seed)
        self.old, self.new = old, new

    def launch(self, kernel, *rest):
        if "persistent" in kernel.label:
            kernel = kernel._replace(source=kernel.source.replace(self.old, self.new))
        super().launch(kernel, *rest)


@pytest.mark.parametrize(
    ("method", "old", "new"),
    [
        ("block", "block_barrier();  // met", ""),
        ("block", "block_barrier();  // multiplied", ""),
        ("block", "block_barrier();  // zeroed", ""),
        ("block", "*reinterpret_cast<Quad*>(buffers + at) = Quad{};", ";"),
        ("cluster", "block_barrier();  // posted", ";"),
        ("cluster", "cluster_barrier();  // opened", ""),
        ("cluster", "return mailbox_poll(", "return true || mailbox_poll("),
        ("cluster", "cell.swap_buffers();", ""),
        ("grid", "block_barrier();  // posted", ";"),
        ("grid", "block_barrier();  // met", ""),
        ("grid", "return int(grid_poll(", "return true || int(grid_poll("),
        ("grid", "cell.swap_buffers();", ""),
    ],
)
def test_removing_a_barrier_or_another_safeguard_is_noticed(monkeypatch, method, old, new):
    force_team(monkeypatch, method, 1 if method == "block" else 2, 128, 4)
    problem = random_problem(recurra.Spec(SHIPPED["rnn"], 3, 27, dtype="float64"), 9, 4)
    assert_matches_reference(Run(problem, method, "tf32"))
    with pytest.raises((AssertionError, EmulationError)):
        for seed in range(10):
            assert_matches_reference(Run(problem, method, "tf32", Mutilated(old, new, seed)))


def test_a_spin_that_would_never_end_traps(monkeypatch):
    force_team(monkeypatch, "grid", 2, 128, 4)
    problem = random_problem(recurra.Spec(SHIPPED["rnn"], 3, 27, dtype="float64"), 1, 1)
    with pytest.raises(EmulationError, match="the kernel trapped"):
        Run(problem, "grid", emulator=Mutilated("grid_signal(counter());", ";", 0)).forward()


def test_a_clock_that_jumps_does_not_end_a_spin(monkeypatch):
    """As when a block is preempted, and goes on later or on another multiprocessor."""
    force_team(monkeypatch, "grid", 2, 128, 4)
    problem = random_problem(recurra.Spec(SHIPPED["rnn"], 3, 27, dtype="float64"), 9, 4)
    # Another 100 polls, at each of which the clock seems to have run for two seconds, or backwards
    jumping = "unsigned ticks = 0; auto cycles = [&] { return --ticks; };"
    jumping += "auto done = [&] { return test() && (!ticks ? cycles(), false : -ticks > 100); };"
    emulator = Mutilated("(Test done) {", "(Test test) {" + jumping, 0)
    assert_matches_reference(Run(problem, "grid", emulator=emulator))
    assert any(jumping in kernel.source for kernel, _ in emulator.launches)


FAULTY = f"""constexpr int THREADS = 64;
{handwritten("shim")}
struct Arguments {{ int fault; }};
KERNEL(call) {{
  if (call.fault == 1 && thread_index()) block_barrier();
  if (call.fault == 2) shared_memory()[16] = 0;
  if (call.fault == 3 && *reinterpret_cast<int*>(shared_memory()) == -1) trap();
}}"""


@pytest.mark.parametrize(
    ("changes", "grid", "fault", "message"),
    [
        ({}, (1, 1), 1, "deadlock"),
        ({}, (1, 1), 2, "outside shared memory"),
        ({}, (1, 1), 3, "trapped"),
        ({}, (0, 1), 0, "limits of a grid"),
        ({"threads": 128}, (1, 1), 0, "launch bound"),
        ({"shared_bytes": SMALL.shared_bytes + 1}, (1, 1), 0, "limit on shared memory"),
        ({"cluster": 2}, (3, 1), 0, "whole clusters"),
        ({"cluster": 8}, (8, 1), 0, "limit on clusters"),
        ({"cooperative": True}, (4, 2), 0, "room for a cooperative grid"),
    ],
)
def test_a_faulty_launch_is_refused(changes, grid, fault, message):
    kernel, emulator = Kernel("faulty", FAULTY, 64, 16), Emulator()
    with pytest.raises(EmulationError, match=message):
        emulator.launch(kernel._replace(**changes), grid, struct.pack("i", fault), 0)
    emulator.launch(kernel, (2, 1), struct.pack("i", 0), 0)
    with pytest.raises(EmulationError, match="size of the arguments"):
        emulator.launch(kernel, (2, 1), struct.pack("q", 0), 0)
