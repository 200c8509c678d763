"""What tests need of their system. Those that it cannot run are skipped, with the reason."""

import ctypes
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

from recurra.base.system import system

WINDOWS = sys.platform == "win32"


def _makes_links():
    """On Windows that takes a privilege, and Wine only pretends."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            Path(folder, "link").symlink_to("file")
        except OSError:
            return False
        return Path(folder, "link").is_symlink()


HAS_LINKS = _makes_links()
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's files or tools")
needs_posix = pytest.mark.skipif(WINDOWS, reason="needs fork, signals, limits or named pipes")
needs_links = pytest.mark.skipif(not HAS_LINKS, reason="needs symbolic links")
needs_long_double = pytest.mark.skipif(
    np.finfo(np.longdouble).nmant <= 52, reason="the oracle needs more bits than a double's"
)

# (the reason, whether it holds here, names). A name is a file, or `file::function`.
UNRUNNABLE = [
    (
        "NVIDIA's packages are installed only on Linux",
        sys.platform != "linux",
        [
            "backends/cuda/test_bindings.py",
            "backends/cuda/test_driver.py",
            "backends/cuda/test_machine_code.py",
            "backends/cuda/test_nvrtc.py",
        ],
    ),
    (
        "the GPU emulator needs glibc's ucontext and GNU g++",
        sys.platform != "linux",
        [
            "backends/cuda/test_algorithms.py",
            "backends/cuda/test_any_cell.py",
            "backends/cuda/test_emulator.py",
            "backends/cuda/test_plan.py::test_an_lstm_layer_takes_few_launches_and_products",
            "backends/cuda/test_plan.py::test_directions_take_turns_where_a_grid_has_room_for_one",
            "backends/cuda/test_refusals.py",
            "backends/cuda/test_schedules.py",
            "torch/test_gpu.py",
        ],
    ),
    (
        "the ONNX session has no stub library on this system",
        not system.loads_stubs,
        [
            "onnx/test_graphs.py",
            "onnx/test_inspect.py",
            "onnx/test_precision.py",
            "onnx/test_session.py",
            "onnx/test_sweep.py",
        ],
    ),
    (
        "PyTorch has no default quantization engine on Arm",
        system.architecture() == "aarch64",
        [
            "torch/test_accelerate.py::test_quantize_dynamic_needs_restore_first",
            "torch/test_accelerate.py::test_scripted_and_quantized_layers_are_named",
        ],
    ),
]


def reason_to_skip(name):
    return next((reason for reason, holds, names in UNRUNNABLE if holds and name in names), None)


def forbid_access(pages):
    """Makes an array of whole pages into guard pages."""
    start, size = ctypes.c_void_p(pages.ctypes.data), ctypes.c_size_t(pages.nbytes)
    if WINDOWS:
        assert ctypes.windll.kernel32.VirtualProtect(start, size, 1, ctypes.byref(ctypes.c_uint()))
    else:
        assert ctypes.CDLL(None).mprotect(start, size, 0) == 0
