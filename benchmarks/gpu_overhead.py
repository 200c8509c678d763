"""The processor time that one LSTM layer on the CUDA kernels spends in Python. It needs no GPU.

Tensors lie on the CPU, and launches and products do nothing. So this leaves out the time that the
driver and cuBLAS take to queue work. The layer is tiny, since Python's work does not grow with it.
"""

import ctypes
import sys
import time
from pathlib import Path
from unittest import mock

import torch

sys.path += [str(Path(__file__).parents[1] / "tests" / f) for f in ("support", "backends/cuda")]

import recurra.torch
import stub_libraries
from emulated_gpu import emulated_gpu
from recurra.backends.cuda import cublas, driver
from recurra.torch.execution.gpu import TensorDevice

ROUNDS, CALLS = 300, 10


class Idle(torch.autograd.Function):
    """A layer that only allocates its results: what PyTorch itself takes in training."""

    @staticmethod
    def forward(ctx, x, *weights):
        ctx.save_for_backward(x, *weights)
        ctx.set_materialize_grads(False)
        return torch.empty_like(x), x.new_empty(1, 2, 16), x.new_empty(1, 2, 16)

    @staticmethod
    def backward(ctx, *cotangents):
        return tuple(map(torch.empty_like, ctx.saved_tensors))


def microseconds(function):
    def one_round():
        start = time.thread_time()
        for _ in range(CALLS):
            function()
        return (time.thread_time() - start) / CALLS * 1e6

    return min(one_round() for _ in range(ROUNDS))


def report(title):
    layer = recurra.torch.LSTM(16, 16, backend="cuda").half()
    x, dy = torch.randn(2, 10, 2, 16).half()
    leaves = [x.requires_grad_(), *layer.parameters()]
    with torch.no_grad():
        inference = microseconds(lambda: layer(x))
    training = microseconds(lambda: torch.autograd.grad(layer(x)[0], leaves, dy))
    idle = microseconds(lambda: torch.autograd.grad(Idle.apply(*leaves)[0], leaves, dy))
    print(f"{title}: inference {inference:.0f} us, training {training:.0f} us (idle {idle:.0f} us)")


def nothing(*arguments):
    pass


def main():
    torch.set_num_threads(1)
    library = cublas.declared(stub_libraries.load())
    ctypes.c_int.in_dll(library, "quiet").value = 1
    stub = driver.driver(0)
    with (
        emulated_gpu(stub.hardware) as launcher,
        mock.patch.multiple(TensorDevice, cublas=lambda _: (library, 1), add_column_sums=nothing),
    ):
        launcher.launch = stub.launch
        report("With the calls into stubs of the driver and of cuBLAS")
        launcher.launch = nothing
        with mock.patch.object(cublas.Cublas, "multiply", nothing):
            report("Without those calls")


if __name__ == "__main__":
    main()
