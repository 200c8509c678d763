"""Makes recurra.torch take CPU tensors for a GPU's, and run their kernels on the emulator."""

import contextlib
from unittest import mock

import emulator
from recurra.backends.cuda import driver
from recurra.backends.dispatch import gpu
from recurra.torch import cells
from recurra.torch.execution import context, stack
from recurra.torch.execution.gpu import TensorDevice


def on_host(tensor):
    """Marks a tensor as one that is not on the emulated GPU."""
    tensor.on_host = True
    return tensor


@contextlib.contextmanager
def emulated_gpu(hardware=emulator.SMALL):
    launcher = emulator.Emulator(hardware=hardware, seed=0)
    launcher.cublas = library = emulator.EmulatedCublas()

    def device_type(tensor):
        return "cpu" if getattr(tensor, "on_host", False) else "cuda"

    with (
        mock.patch.multiple(driver, obstacle=lambda index=0: None, driver=lambda index: launcher),
        mock.patch.multiple(context, device_type=device_type, inferring=lambda x: False),
        mock.patch.multiple(
            TensorDevice, stream=lambda _: 0, cublas=lambda _: (library, library.handle())
        ),
    ):
        forget_decisions()
        try:
            yield launcher
        finally:
            forget_decisions()


def forget_decisions():
    for cached in stack.stack_of, cells._ask, gpu.program:
        cached.cache_clear()
