"""Threads, DistributedDataParallel and memory, each in processes of its own."""

import concurrent.futures
import json

import pytest
import torch

from platforms import needs_linux
from processes import run_python
from torch_models import WIDTH, assert_close, random, twins, with_gradients

THREADS = """
import psutil, torch, recurra.torch
count = lambda: psutil.Process().num_threads()
layer, x = recurra.torch.GRU(64, 64), torch.empty(50, 64, 64).normal_()
recurra.set_num_threads(4)
torch.set_num_threads(1)
before, y = count(), layer(x)[0]
assert count() == before, "one thread was asked for"
torch.set_num_threads(2)
before = count()
assert layer(x)[0].detach().numpy().tobytes() == y.detach().numpy().tobytes()
assert count() == before + 1, "the kernel did not take a second thread"
torch.ones(1 << 22).sum()
assert count() == before + 1, "the second thread was not PyTorch's"
"""

RANK = """
import sys, torch, recurra.torch
import torch.distributed as dist
folder, rank = sys.argv[1], int(sys.argv[2])
dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
weights, x = torch.load(f"{folder}/given.pt")
layer = torch.nn.LSTM(x.shape[2], x.shape[2], 2).double()
layer.load_state_dict(weights)
model = torch.nn.parallel.DistributedDataParallel(recurra.torch.accelerate(layer))
for _ in range(2):  # the buckets are rebuilt after the first step
    model.zero_grad()
    model(x.chunk(2, 1)[rank])[0].square().mean().backward()
torch.save([weight.grad for weight in layer.parameters()], f"{folder}/{rank}.pt")
dist.destroy_process_group()
"""

# With a fixed threshold malloc gives large blocks straight back, so resident memory is live memory.
MALLOC = {"MALLOC_MMAP_THRESHOLD_": "131072"}
MEMORY = """
import json, pathlib, re, sys, torch, recurra.torch
def resident(field):
    return 1024 * int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
"""
PEAK = """
kind, width, layers, steps, batch, accelerated = json.loads(sys.argv[1])
torch.set_num_threads(1)
layer, x = getattr(torch.nn, kind)(width, width, layers), torch.randn(steps, batch, width)
def step(x):
    layer.zero_grad()
    layer(x)[0].square().mean().backward()
if accelerated:
    recurra.torch.accelerate(layer)
step(x[:2, :2])  # loads the code
before = resident("VmRSS")
step(x)
pathlib.Path("/proc/self/clear_refs").write_text("5")  # starts this process's peak afresh
step(x)
print(resident("VmHWM") - before, sum(weight.nbytes for weight in layer.parameters()))
"""
FLAT = """
torch.set_num_threads(1)
layer = recurra.torch.LSTM(16, 32, 2, dropout=0.1)
optimizer, sizes = torch.optim.SGD(layer.parameters(), 1e-3), []
for iteration in range(11_000):
    steps = 1 + iteration * 37 % 53
    optimizer.zero_grad()
    y, _ = layer(torch.randn(steps, 4, 16), lengths=torch.randint(steps + 1, (4,)))
    if iteration % 10:  # some graphs are dropped unused
        y.square().mean().backward()
        optimizer.step()
    if iteration in (999, 10_999):
        sizes.append(resident("VmRSS"))
print(sizes[1] - sizes[0])
"""


def test_kernels_run_on_pytorchs_threads():
    run_python(THREADS, OMP_NUM_THREADS="1")


def test_the_thread_count_may_change_before_the_backward(two_threads):
    stock, ours = twins("LSTM", 2)
    x = random(200, 64, WIDTH)
    results = ours(x)
    torch.set_num_threads(1)
    assert_close(with_gradients(results, x, ours), with_gradients(stock(x), x, stock))


@needs_linux
def test_distributed_data_parallel(tmp_path):
    stock, _ = twins("LSTM", 2)
    x = random(5, 4, WIDTH).detach()
    torch.save((stock.state_dict(), x), tmp_path / "given.pt")
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        ranks = [
            pool.submit(run_python, RANK, str(tmp_path), rank, GLOO_SOCKET_IFNAME="lo")
            for rank in "01"
        ]
    expected = torch.autograd.grad(stock(x)[0].square().mean(), list(stock.parameters()))
    for rank, run in enumerate(ranks):
        run.result()
        assert_close(torch.load(tmp_path / f"{rank}.pt"), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    "shape",
    [("LSTM", 128, 2, 200, 64), ("GRU", 128, 1, 300, 64), ("RNN", 1024, 1, 20, 32)],
    ids=str,
)
@needs_linux
def test_peak_memory(shape):
    (stock, weights), (ours, _) = (
        map(int, run_python(MEMORY + PEAK, json.dumps([*shape, fast]), **MALLOC).stdout.split())
        for fast in (False, True)
    )
    assert 0 < ours <= stock + 2 * weights + 16e6


@pytest.mark.slow
@needs_linux
def test_memory_is_flat_over_ten_thousand_iterations():
    assert int(run_python(MEMORY + FLAT, **MALLOC).stdout) < 1e6
