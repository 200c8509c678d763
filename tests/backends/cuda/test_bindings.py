"""NVIDIA's real bindings and NVRTC, ahead of stubs in C for the driver and cuBLAS."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from recurra.backends.cuda import cublas
from recurra.backends.interface import CannotRun

HERE = Path(__file__).parent
USE = """
import sys
import probes, stub_libraries
library = stub_libraries.load()
from recurra.backends.cuda import cublas, driver
from recurra.backends.cuda.geometry import PRECISIONS

launcher = driver.driver(0)
print(launcher.hardware)
kernels = probes.kernels(launcher.hardware)
for probe in 1, probes.CLUSTER, probes.GRID:
    launcher.launch(kernels[probe], (4, 2), b"argument", 0x7F00DEAD0000)
    print(stub_libraries.told(library))
for name in "tf32", "bfloat16":
    product = cublas.Cublas(cublas.declared(library), 0x7F00B1A50000, PRECISIONS[name])
    addresses = 0xC00000000, 0xA00000000, 0xB00000000
    product.multiply((2, 3, 4), addresses, (5, 6, 7), (False, True), name == "tf32")
    print(stub_libraries.told(library))
assert "cuda.core" not in sys.modules
"""
LAUNCH = "grid 4 2, block 64, shared 1032, stream 0x7f00dead0000, attribute {}: argument"
PRODUCT = "0x7f00b1a50000 1 0, 3 2 4, 1 0xb00000000 {0} 7, 0xa00000000 {0} 6, {1} 0xc00000000 {0} 5"
EXPECTED = [
    "Gpu(name='stub', capability=90, multiprocessors=132, shared_bytes=232448, "
    "clusters=(60, 30, 15, 7), cooperative=True)",
    *map(LAUNCH.format, ("0 = 0", "4 = 4", "2 = 1")),  # cuda.h numbers the attributes
    PRODUCT.format(0, 1) + ", 77 -1",
    PRODUCT.format(14, 0) + ", 68 -1",
]


def used(python, path):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(HERE), *path])}
    return subprocess.check_output([python, "-c", USE], env=environment, text=True).splitlines()


def test_launches_and_products_reach_the_libraries():
    assert used(sys.executable, [os.environ.get("PYTHONPATH", "")]) == EXPECTED


def test_only_a_cublas_that_is_loaded_already_will_do():
    with pytest.raises(CannotRun, match=r"need libcublas\.so\.99, and PyTorch has not loaded it"):
        cublas.loaded(99)


@pytest.mark.slow
@pytest.mark.parametrize(
    "pinned",
    [
        ("cuda-bindings==12.9.4", "nvidia-cuda-nvrtc-cu12==12.8.93"),
        ("cuda-bindings==13.0.3", "nvidia-cuda-nvrtc==13.0.88"),
    ],
    ids=["CUDA 12", "CUDA 13"],
)
def test_the_extra_works_beside_what_pytorchs_wheels_bring(pinned, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    python = tmp_path / "bin" / "python"
    pip = sys.executable, "-m", "pip", "--python", python, "install", "--no-compile"
    bare = os.environ | {"PYTHONPATH": ""}
    subprocess.run([*pip, f"{HERE.parents[2]}[cuda]", *pinned], env=bare, check=True)
    assert used(python, []) == EXPECTED
