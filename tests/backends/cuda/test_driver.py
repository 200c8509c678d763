"""The launch code, with NVIDIA's own structures and a stand-in for the driver's functions."""

import ctypes
import subprocess
import sys

import pytest
from cuda.bindings import driver as bindings

import recurra
from emulated import Run, assert_matches_reference
from emulator import SMALL, Emulator
from gradients import random_problem
from nets import SHIPPED
from recurra.backends.cuda import compiler, driver
from recurra.backends.cuda.arguments import argument_bytes
from recurra.backends.cuda.device import Kernel, LaunchRefused
from recurra.backends.cuda.driver import Driver
from recurra.backends.cuda.hardware import A100, CLUSTER_SIZES, H100
from recurra.backends.cuda.plan import METHODS
from recurra.backends.interface import CannotRun

OK = bindings.CUresult.CUDA_SUCCESS
STREAM = 0x7F00DEAD0000
DEFAULT_SHARED_BYTES = 48 << 10


class Api:
    """Rebuilds each launch from what the driver would be told, and gives it to the emulator."""

    def __init__(self, hardware):
        self.emulator, self.contexts, self.modules, self.streams = Emulator(hardware), [], [], set()
        self.attributes = {
            "COMPUTE_CAPABILITY_MAJOR": hardware.capability // 10,
            "COMPUTE_CAPABILITY_MINOR": hardware.capability % 10,
            "MULTIPROCESSOR_COUNT": hardware.multiprocessors,
            "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": hardware.shared_bytes,
            "CLUSTER_LAUNCH": hardware.cluster_blocks > 1,
            "COOPERATIVE_LAUNCH": hardware.cooperative,
        }

    def __getattr__(self, name):
        assert name.startswith("CU"), f"{name} may wait for the GPU or break a capture"
        return getattr(bindings, name)

    def cuInit(self, flags):
        return (OK,)

    def cuDriverGetVersion(self):
        return OK, 13000

    def cuOccupancyMaxActiveClusters(self, function, config):
        assert self.contexts == ["primary"]
        hardware, size = self.emulator.hardware, config.attrs[0].value.clusterDim.x
        assert config.gridDimX % size == 0 and config.sharedMemBytes > hardware.shared_bytes / 2
        if size > 8 and not (
            hardware.clusters[3:] and function["NON_PORTABLE_CLUSTER_SIZE_ALLOWED"]
        ):
            return bindings.CUresult.CUDA_ERROR_INVALID_CLUSTER_SIZE, None
        return OK, dict(zip(CLUSTER_SIZES, hardware.clusters, strict=False)).get(size, 0)

    def cuDeviceGet(self, ordinal):
        return (bindings.CUresult.CUDA_ERROR_INVALID_DEVICE, None) if ordinal else (OK, "device")

    def cuDeviceGetName(self, size, device):
        return OK, self.emulator.hardware.name.encode() + b"\0  "

    def cuDeviceGetAttribute(self, key, device):
        return OK, self.attributes[key.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    def cuDevicePrimaryCtxRetain(self, device):
        return OK, "primary"

    def cuCtxPushCurrent(self, context):
        self.contexts.append(context)
        return (OK,)

    def cuCtxPopCurrent(self):
        return OK, self.contexts.pop()

    def cuModuleLoadData(self, image):
        assert self.contexts == ["primary"]
        self.modules.append({"source": image.decode()})
        return OK, self.modules[-1]

    def cuModuleGetFunction(self, module, name):
        assert name.decode() + "(" in module["source"]
        return OK, module

    def cuFuncSetAttribute(self, function, key, value):
        function[key.name.removeprefix("CU_FUNC_ATTRIBUTE_")] = value
        return (OK,)

    def cuLaunchKernelEx(self, config, function, parameters, extra):
        assert self.contexts == ["primary"]
        assert (config.gridDimZ, config.blockDimY, config.blockDimZ, extra) == (1, 1, 1, 0)
        cluster, cooperative = 1, False
        assert len(config.attrs) == config.numAttrs
        for attribute in config.attrs:
            if attribute.id == bindings.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_COOPERATIVE:
                cooperative = attribute.value.cooperative == 1
            else:
                assert attribute.id.name == "CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION"
                size = attribute.value.clusterDim
                cluster = size.x
                assert (size.y, size.z) == (1, 1)
        shared = config.sharedMemBytes
        if shared > function.get("MAX_DYNAMIC_SHARED_SIZE_BYTES", DEFAULT_SHARED_BYTES):
            return (bindings.CUresult.CUDA_ERROR_INVALID_VALUE,)
        if cluster > (16 if function.get("NON_PORTABLE_CLUSTER_SIZE_ALLOWED") else 8):
            return (bindings.CUresult.CUDA_ERROR_INVALID_CLUSTER_SIZE,)
        self.streams.add(int(config.hStream))
        kernel = Kernel(
            "kernel", function["source"], config.blockDimX, shared, cluster, cooperative
        )
        self.launch(kernel, (config.gridDimX, config.gridDimY), parameters)
        return (OK,)

    def launch(self, kernel, grid, parameters):
        arrays = int(kernel.source.split("ARRAYS = ")[1].split(";")[0])
        structure = ctypes.c_void_p.from_address(parameters).value
        self.emulator.launch(kernel, grid, ctypes.string_at(structure, argument_bytes(arrays)), 0)


@pytest.fixture(autouse=True)
def source_as_machine_code(monkeypatch):
    monkeypatch.setattr(compiler, "cubin", lambda kernel, capability: kernel.source.encode())


@pytest.mark.parametrize("method", METHODS)
def test_training_through_the_driver(method):
    spec = recurra.Spec(SHIPPED["lstm"], 7, 21, direction="bidirectional", dtype="float64")
    api = Api(SMALL)
    run = Run(random_problem(spec, 3, 11), method, emulator=Driver(api, 0))
    run.device.stream = lambda: STREAM
    assert_matches_reference(run)
    assert api.streams == {STREAM}
    assert not api.contexts
    assert len({module["source"] for module in api.modules if "Cell" in module["source"]}) == sum(
        "Cell" in module["source"] for module in api.modules
    )


@pytest.mark.parametrize(
    "hardware", [A100, H100, H100._replace(clusters=(60, 28, 14)), H100._replace(clusters=(8, 4))]
)
def test_the_hardware_is_read_from_the_driver(hardware):
    launcher = Driver(api := Api(hardware), 0)
    assert launcher.model == hardware._replace(clusters=()) and not api.modules
    assert launcher.hardware == hardware and not api.contexts


@pytest.mark.parametrize(
    ("hardware", "version", "reason"),
    [
        (
            H100._replace(capability=990),
            13000,
            r"NVRTC \d+.\d+ cannot compile for sm_990, only for",
        ),
        (H100._replace(capability=75), 13000, "it needs sm_80 or later; H100 is sm_75"),
        (H100, 11080, "the driver is for CUDA 11, and cannot load the code of NVRTC"),
    ],
)
def test_a_gpu_that_the_compiler_cannot_serve(hardware, version, reason, monkeypatch):
    api = Api(hardware)
    api.cuDriverGetVersion = lambda: (OK, version)
    monkeypatch.setattr(driver, "Driver", lambda _, ordinal: Driver(api, ordinal))
    with pytest.raises(CannotRun, match=reason):
        driver.driver.__wrapped__(0)


def test_large_clusters_and_shared_memory_are_asked_for():
    api, launched = Api(H100), []
    api.launch = lambda kernel, grid, _: launched.append((kernel, grid))
    kernel = Kernel("kernel", "recurra_kernel()", 256, 200_000, 16)
    Driver(api, 0).launch(kernel, (32, 2), b"", 0)
    assert launched == [(kernel, (32, 2))]


def test_a_failure_is_named_and_leaves_the_callers_context():
    with pytest.raises(RuntimeError, match="CUDA_ERROR_INVALID_DEVICE"):
        Driver(Api(H100), 1)
    api = Api(H100)
    with pytest.raises(LaunchRefused, match="CUDA_ERROR_INVALID_CLUSTER_SIZE"):
        Driver(api, 0).launch(Kernel("kernel", "recurra_kernel()", 256, 0, 32), (32, 1), b"", 0)
    assert not api.contexts


@pytest.mark.parametrize(
    ("setting", "reason"),
    [
        ("sys.modules['cuda'] = None", "needs Recurra's `cuda` extra"),
        ("os.environ['CUDA_VISIBLE_DEVICES'] = ''", "the NVIDIA driver gives no GPU 0"),
    ],
)
def test_without_the_extra_or_a_gpu_the_reason_is_given(setting, reason):
    code = (
        f"import os, sys; {setting}; from recurra.backends.cuda import driver, program; "
        "assert not {'torch', 'cuda.bindings'} & set(sys.modules); print(driver.obstacle())"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert reason in done.stdout, done.stderr
