"""Each library, set up for a job as a user who cares about speed would set it up."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import packages_distributions, version
from importlib.util import find_spec

from recurra.cli.benchmark.job import BenchmarkJob, Run
from recurra.cli.benchmark.workloads import CellName, Task, Workload


@dataclass(frozen=True)
class Contender:
    """A library under test: names its set-up function, whose module is imported on first use."""

    module: str
    function: str
    needs: tuple[str, ...] = ()
    takes: Callable[[Workload], bool] = lambda workload: True

    @property
    def installed(self) -> bool:
        return all(map(find_spec, self.needs))

    def prepare(self, job: BenchmarkJob) -> Run:
        run: Run = getattr(importlib.import_module(f"{__name__}.{self.module}"), self.function)(job)
        return run


def _fits_onnx(workload: Workload) -> bool:
    return workload.stock and workload.task in (Task.INFER, Task.STREAM)


def _needs_no_torch(workload: Workload) -> bool:
    return workload.task not in (Task.DROP_IN, Task.WHOLE_STEP)


PEERS = {
    "pytorch": Contender("pytorch", "stock", ("torch",)),
    "pytorch-narrow": Contender(
        "pytorch",
        "quantized",
        ("torch",),
        lambda w: w.weight_dtype in ("float16", "int8") and w.cell in (CellName.LSTM, CellName.GRU),
    ),
    "onnxruntime": Contender("runtimes", "with_onnxruntime", ("onnxruntime", "onnx"), _fits_onnx),
    "onnxruntime-int8": Contender(
        "runtimes",
        "with_quantized_onnxruntime",
        ("onnxruntime", "onnx"),
        lambda w: _fits_onnx(w) and w.weight_dtype == "int8",
    ),
    "openvino": Contender("runtimes", "with_openvino", ("openvino", "onnx"), _fits_onnx),
    "tract": Contender(
        "runtimes", "with_tract", ("tract", "onnx"), lambda w: _fits_onnx(w) and not w.ragged
    ),
    "jax": Contender("scan", "compiled", ("jax",), _needs_no_torch),
}


def installed_peers() -> dict[str, str]:
    """The installed peers' versions. A package's name may differ from its module's."""
    packages = packages_distributions()
    return {
        name: "/".join(map(version, packages.get(peer.needs[0], [])))
        for name, peer in PEERS.items()
        if peer.installed
    }


def ours(workload: Workload) -> Contender:
    """Training is timed inside PyTorch, as the peer's is, wherever PyTorch is installed."""
    inside_torch = Contender("pytorch", "accelerated", ("torch",))
    if workload.task not in (Task.INFER, Task.STREAM) and inside_torch.installed:
        return inside_torch
    if not _needs_no_torch(workload):
        raise RuntimeError(f"the {workload.task} task needs PyTorch, which is not installed")
    return Contender("plain", "native")


def truth(workload: Workload) -> Contender:
    """The float64 reference result, which every contender is checked against."""
    return Contender("pytorch" if workload.task is Task.WHOLE_STEP else "plain", "exact")
