"""Each function of the kernels' shim gives on the GPU what its twin in the emulator gives."""

import numpy as np
import torch

import emulator
import probes
from recurra.torch.execution.gpu import TensorDevice
from tools.gpu_check.results import Case, Outcome, verdict


def cases(small: bool) -> list[Case]:
    return [Case("shim", compare)]


def compare(machine) -> dict[str, Outcome]:
    def upload(array):
        return torch.from_numpy(array.view(np.int32).copy()).to(machine.device)

    def download(tensor):
        return tensor.cpu().numpy().view(np.uint32)

    found = probes.run(TensorDevice(machine.launcher, machine.device), upload, download)
    twin = emulator.NumpyDevice(emulator.Emulator(machine.launcher.hardware))
    problems = probes.disagreements(found, probes.run(twin, np.copy, np.copy))
    return {name: verdict(not problem, problem or "") for name, problem in problems.items()}
