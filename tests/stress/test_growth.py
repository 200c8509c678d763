"""Memory: flat in a stream, and at most linear in the steps and the rows of a call."""

import tracemalloc

import numpy as np
import pytest

import nets
from processes import run_python
from recurra import train

STREAM = """
import sys, numpy as np, nets, psutil
def resident():
    return psutil.Process().memory_info().rss

net = nets.random_net(nets.SHIPPED["lstm"], "cpu")
stream, x, sizes = net.stream(), nets.random_input(net, 1000, 1), []
frames = list(x)
for thousand in range(int(sys.argv[1]) // 1000):
    for frame in frames:
        y = stream.step(frame)
    stream.step(x[: thousand % 97])
    stream.step(x[0], reset=[True])
    if thousand == 99:
        before = resident()
print(resident() - before)
stream.reset()
nets.assert_close(stream.step(x), net(x)[0])
"""


@pytest.mark.parametrize("steps", [300_000, pytest.param(10_000_000, marks=pytest.mark.slow)])
def test_a_stream_takes_no_more_memory_as_it_goes(steps):
    assert int(run_python(STREAM, str(steps)).stdout) < 1 << 19


def peak(call, *leading):
    """The bytes that a call allocates, once the thread has its scratch."""
    x = np.ones((*leading, nets.WIDTH), np.float32)
    call(x)
    tracemalloc.start()
    try:
        call(x)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def training(net, **options):
    def step(x):
        y, _, tape = train.forward(net.spec, net.weights, x, **options)
        tape.backward_data(y)
        tape.backward_weights()

    return step


CALLS = {
    "inference": lambda net: net,
    "lengths": lambda net: lambda x: net(x, lengths=np.arange(x.shape[1]) % len(x)),
    "training": training,
    "recompute": lambda net: training(net, recompute=16),
}


@pytest.mark.parametrize("name", CALLS)
def test_ten_times_the_steps_or_rows_take_at_most_ten_times_the_memory(name):
    call = CALLS[name](nets.random_net(nets.SHIPPED["lstm"], "cpu", num_layers=2))
    usual = peak(call, 96, 64)
    assert usual >= 96 * 64 * nets.WIDTH * 4  # the output was counted
    assert max(peak(call, 960, 64), peak(call, 96, 640)) <= 10 * usual
