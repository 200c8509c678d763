"""The measured rate of multiply-adds: the ceiling against which benchmarks are reported."""

import ctypes
import time

import numpy as np

from recurra.backends.cpu import hardware
from recurra.jit.flow import Module, Variable, loop
from recurra.jit.ir import F32, I64, PTR, IrValue, Pointer, fma
from recurra.jit.library import JitLibrary

_ROUNDS = 500_000  # about a millisecond


def measure_peak(tries: int = 25) -> float:
    """The best float32 FLOP/s of one core, on independent sums that never leave the registers."""
    machine = hardware.host()
    lanes, count = machine.isa.vector_bytes // 4, machine.isa.accumulators

    def emit(address: IrValue, rounds: IrValue) -> None:
        places = [Pointer(address, F32) + k * lanes for k in range(count)]
        sums, factor = [Variable(place.load(lanes)) for place in places], places[0].load(lanes)
        with loop(0, rounds):
            for variable in sums:
                variable.set(fma(variable.value, factor, factor))
        for place, variable in zip(places, sums, strict=True):
            place.store(variable.value)

    def generate() -> Module:
        (module := Module()).define([PTR, I64], emit, export="peak")
        return module

    library = JitLibrary(
        "the peak probe", ("peak", machine.isa), machine.target, generate, ["peak"]
    )
    probe = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(library.addresses["peak"])
    data, seconds = np.zeros(count * lanes, np.float32), []
    for _ in range(tries):
        start = time.perf_counter()
        probe(data.ctypes.data, _ROUNDS)
        seconds.append(time.perf_counter() - start)
    return 2 * lanes * count * _ROUNDS / min(seconds)
