"""Each function of the kernels' shim gives on the GPU what its twin in the emulator gives."""

import numpy as np
import torch

import emulator
import probes
from recurra.backends.dispatch import gpu
from recurra.cli.gpu_check.results import Case, Outcome, verdict
from recurra.torch.execution.gpu import TensorDevice


def cases(full: bool = True) -> list[Case]:
    return [Case("shims", "shim", compare)]


def compare(machine) -> dict[str, Outcome]:
    def upload(array):
        return torch.from_numpy(array.view(np.int32).copy()).to(machine.device)

    def download(tensor):
        return tensor.cpu().numpy().view(np.uint32)

    found = probes.run(TensorDevice(gpu.launcher(0), machine.device), upload, download)
    twin = emulator.NumpyDevice(emulator.Emulator(gpu.launcher(0).hardware))
    problems = probes.disagreements(found, probes.run(twin, np.copy, np.copy))
    return {name: verdict(not problem, problem or "") for name, problem in problems.items()}
