"""Kernels on a host's threads, in its floating-point mode, and within its arrays."""

import ctypes
import mmap

import numpy as np
import pytest
import torch

import recurra
from platforms import forbid_access
from recurra.backends.cpu.program import CpuProgram
from recurra.base.threads import OpenMP, Threads
from recurra.stack import schedule

TASK = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
PARALLEL = ctypes.CFUNCTYPE(None, TASK, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)


def train_step(spec, steps, batch, threads, place=np.array):
    """`place` gives each array its memory."""
    rng = np.random.default_rng(0)

    def random(*shape):
        return place(rng.normal(0, 0.1, shape).astype(np.float32))

    both = schedule.training(schedule.inference(spec))
    forward, backward = CpuProgram(both.forward), CpuProgram(both.backward)
    weights = {name: random(*p.shape) for name, p in spec.parameters.items()}
    gradients = {name: random(*p.shape) for name, p in spec.parameters.items()}
    buffers = {name: random(steps, batch, spec.input_size) for name in ("x", "d:x")}
    buffers |= {name: random(steps, batch, spec.output_size) for name in ("y", "d:y")}
    for name in ("initial:h", "final:h", "initial:d:h", "final:d:h"):
        buffers[name] = random(1, batch, spec.hidden_size)
    extent = schedule.Extent(steps, batch, place(np.arange(batch) % steps + 1))
    buffers["tape"] = place(np.full(forward.tape_size(extent), np.nan, np.float32))
    forward.run(extent, buffers, weights, None, threads)
    backward.run(extent, buffers, weights, gradients, threads)
    del buffers["tape"]
    return [array.tobytes() for array in (*buffers.values(), *gradients.values())]


SPEC = recurra.Spec(recurra.cells.GRU(), 37, 171)


@pytest.mark.parametrize("batch", [1, 30])
@pytest.mark.parametrize("granted", [[0], [2, 1, 0], [1]])
def test_a_host_may_grant_fewer_threads_or_run_them_in_turn(batch, granted):
    asked, current = [], [0]

    @PARALLEL
    def parallel(task, data, count, flags):
        asked.append(count)
        for current[0] in (index for index in granted if index < count):
            task(data)

    number = ctypes.CFUNCTYPE(ctypes.c_int)(lambda: current[0])
    host = OpenMP(*(ctypes.cast(f, ctypes.c_void_p).value for f in (parallel, number)))
    assert train_step(SPEC, 20, batch, Threads(3, host)) == train_step(SPEC, 20, batch, Threads(3))
    assert asked == [3, 3]


@pytest.mark.parametrize("size", [8, 32, 300])
def test_the_hosts_whole_team_is_asked_for_and_those_without_work_return(size):
    """libgomp ends the threads that a team leaves out."""
    asked, current = [], [0]

    @PARALLEL
    def parallel(task, data, count, flags):
        asked.append(count)
        for current[0] in reversed(range(count)):
            task(data)

    number = ctypes.CFUNCTYPE(ctypes.c_int)(lambda: current[0])
    host = OpenMP(*(ctypes.cast(f, ctypes.c_void_p).value for f in (parallel, number)), size)
    count = min(size, 256)
    assert train_step(SPEC, 20, 4, Threads(count, host)) == train_step(SPEC, 20, 4, Threads(count))
    assert asked == [size, size]


@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize(("steps", "batch", "threads"), [(1, 1, 1), (9, 2, 3), (5, 101, 2)])
def test_no_access_lies_outside_an_array(steps, batch, threads, at_end):
    def against_a_guard_page(array):
        size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
        pages = np.frombuffer(mmap.mmap(-1, size + 2 * mmap.PAGESIZE), np.uint8)
        for guard in (pages[: mmap.PAGESIZE], pages[-mmap.PAGESIZE :]):
            forbid_access(guard)
        start = mmap.PAGESIZE + (size - array.nbytes) * at_end
        placed = pages[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
        placed[:] = array
        return placed

    problem = SPEC, steps, batch, Threads(threads)
    assert train_step(*problem, against_a_guard_page) == train_step(*problem)


@pytest.mark.parametrize("flush", [False, True])
def test_subnormals_are_flushed_inside_and_the_mode_is_restored(flush):
    @recurra.cell()
    def decay(p, x, h):
        return h * 0.5 + x

    net = recurra.Net(recurra.Spec(decay, 1, 1), {})
    x = np.zeros((140, 1), np.float32)
    x[0] = 1
    torch.set_flush_denormal(flush)
    try:
        y = net(x)[0].ravel()
        assert (np.float32(2e-38) * np.float32(0.25) == 0) == flush
    finally:
        torch.set_flush_denormal(False)
    assert (y[126], y[127]) == (2.0**-126, 0)
