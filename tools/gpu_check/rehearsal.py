"""The emulator in the GPU's place, and cases that are small enough for it."""

import contextlib

import torch

from emulated_gpu import emulated_gpu
from recurra.backends.cuda.plan import METHODS
from recurra.backends.dispatch.record import OTHER_CELLS, Race
from recurra.cli.gpu_check import accuracy, race, streams
from recurra.cli.gpu_check.machine import Machine
from tools.gpu_check import sanitizer, shims


class EmulatedMachine(Machine):
    device = torch.device("cpu")
    waiting_forbidden = late_stream = contextlib.nullcontext

    def __init__(self):
        self.patches = contextlib.ExitStack()
        self.patches.enter_context(emulated_gpu())

    def wait(self):
        pass

    def captured(self, function):
        results = function()
        return results, lambda: [results[k].copy_(new) for k, new in function().items()]


_OTHERS = {*METHODS} - {"block"}
CASES = {
    "shims": shims.cases(),
    "streams": [case for case in streams.cases() if case.label.split()[0] not in _OTHERS],
    "accuracy": [
        accuracy.case(accuracy.Problem("GRU", precision, method, 20, 3, 3, method == "stepwise"))
        for method, precision in zip(METHODS, accuracy.TOLERANCES, strict=True)
    ],
    "race": [
        race.case(Race(cell, "float32", True, cell == "GRU", 1, 3, 20, 3))
        for cell in ("GRU", OTHER_CELLS)
    ],
    "sanitizer": [sanitizer.case("memcheck", "block")],
}
