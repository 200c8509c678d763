"""A GPU on the host: it builds the very same kernel source with g++, and runs threads as fibers.

It checks logic, barriers and the launch code. It knows nothing of time, nor of the GPU's weak
ordering of memory.
"""

from emulator.cublas import EmulatedCublas
from emulator.launcher import SMALL, EmulationError, Emulator
from emulator.numpy_device import NumpyDevice

__all__ = ["SMALL", "EmulatedCublas", "EmulationError", "Emulator", "NumpyDevice"]
