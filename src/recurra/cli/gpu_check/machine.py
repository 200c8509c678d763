"""All that the checks ask of a real GPU. A rehearsal on the emulator overrides it."""

import contextlib
import time
from collections.abc import Callable, Iterator

import torch

Tensors = dict[str, torch.Tensor]


class Machine:
    device = torch.device("cuda:0")

    def use(self, precision: str) -> torch.dtype:
        """Sets what both Recurra and cuDNN obey, and gives the tensors' dtype."""
        torch.backends.cudnn.allow_tf32 = precision == "tf32"
        dtype: torch.dtype = getattr(torch, "float32" if precision == "tf32" else precision)
        return dtype

    def wait(self) -> None:
        """Raises if a kernel has faulted, which spoils the process for good."""
        torch.cuda.synchronize()

    def seconds(self, function: Callable[[], object], calls: int) -> float:
        """For each call, by the wall clock, so that Python's share counts."""
        self.wait()
        start = time.perf_counter()
        for _ in range(calls):
            function()
        self.wait()
        return (time.perf_counter() - start) / calls

    @contextlib.contextmanager
    def waiting_forbidden(self) -> Iterator[None]:
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")

    @contextlib.contextmanager
    def late_stream(self) -> Iterator[None]:
        """A new stream, whose work starts about half a second after it is queued."""
        self.wait()
        with torch.cuda.stream(torch.cuda.Stream()):  # type: ignore[no-untyped-call]
            torch.cuda._sleep(1_000_000_000)  # type: ignore[no-untyped-call]
            yield
            self.wait()

    def captured(self, function: Callable[[], Tensors]) -> tuple[Tensors, Callable[[], object]]:
        """The tensors that `function` gives, and a function that fills them anew."""
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()  # type: ignore[no-untyped-call]
        self.wait()
        with torch.cuda.stream(stream):
            function()  # compiles and loads the kernels ahead of the capture
        with torch.cuda.graph(graph, stream=stream):
            results = function()
        return results, graph.replay
