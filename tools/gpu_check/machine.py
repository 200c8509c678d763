"""The GPU under test: the real one, or for a rehearsal the emulator."""

import contextlib
import time

import torch

from recurra.backends.dispatch import gpu

DTYPES = {
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "float32": torch.float32,
    "tf32": torch.float32,
}


class Machine:
    def __init__(self, emulated: bool) -> None:
        self.emulated, self.device = emulated, torch.device("cpu" if emulated else "cuda:0")
        self.patches = contextlib.ExitStack()
        if emulated:
            from emulated_gpu import emulated_gpu

            self.patches.enter_context(emulated_gpu())

    @property
    def launcher(self):
        return gpu.launcher(0)

    def use(self, precision: str) -> torch.dtype:
        """Sets what both Recurra and cuDNN obey, and gives the tensors' dtype."""
        torch.backends.cudnn.allow_tf32 = precision == "tf32"
        return DTYPES[precision]

    def wait(self) -> None:
        """Raises if a kernel has faulted, which spoils the process for good."""
        if not self.emulated:
            torch.cuda.synchronize()

    def seconds(self, function, calls: int) -> float:
        """For each call, by the wall clock, so that Python's share counts."""
        self.wait()
        start = time.perf_counter()
        for _ in range(calls):
            function()
        self.wait()
        return (time.perf_counter() - start) / calls

    @contextlib.contextmanager
    def waiting_forbidden(self):
        with contextlib.ExitStack() as undo:
            if not self.emulated:
                torch.cuda.set_sync_debug_mode("error")
                undo.callback(torch.cuda.set_sync_debug_mode, "default")
            yield

    @contextlib.contextmanager
    def late_stream(self):
        """A new stream, whose work starts about half a second after it is queued."""
        self.wait()
        with contextlib.ExitStack() as undo:
            if not self.emulated:
                undo.enter_context(torch.cuda.stream(torch.cuda.Stream()))
                torch.cuda._sleep(1_000_000_000)  # cycles
            yield
            self.wait()

    def captured(self, function):
        """The dict of tensors that `function` gives, and a function that fills them anew."""
        if self.emulated:
            results = function()
            return results, lambda: [results[k].copy_(new) for k, new in function().items()]
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        self.wait()
        with torch.cuda.stream(stream):
            function()  # compiles and loads the kernels ahead of the capture
        with torch.cuda.graph(graph, stream=stream):
            results = function()
        return results, graph.replay
