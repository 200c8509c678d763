"""The quick tests that macOS cannot run, by reason. A name is a file, or `file::function`."""

LINUX_ONLY = {
    "NVIDIA has no CUDA packages for this system": [
        "backends/cuda/test_bindings.py",
        "backends/cuda/test_driver.py",
        "backends/cuda/test_machine_code.py",
        "backends/cuda/test_nvrtc.py",
    ],
    "the GPU emulator needs glibc's ucontext and GNU g++": [
        "backends/cuda/test_algorithms.py",
        "backends/cuda/test_any_cell.py",
        "backends/cuda/test_emulator.py",
        "backends/cuda/test_plan.py::test_an_lstm_layer_takes_few_launches_and_products",
        "backends/cuda/test_plan.py::test_directions_take_turns_where_a_grid_has_room_for_one",
        "backends/cuda/test_refusals.py",
        "backends/cuda/test_schedules.py",
        "torch/test_gpu.py",
    ],
    "exports are ELF objects, which this system's linker does not take": [
        "export/test_arguments.py::test_the_command_names_the_library_after_its_file",
        "export/test_native.py",
    ],
    "the ONNX session takes nodes only on Linux": [
        "onnx/test_graphs.py",
        "onnx/test_inspect.py",
        "onnx/test_precision.py",
        "onnx/test_session.py",
        "onnx/test_sweep.py",
    ],
    "the oracle needs a long double that is wider than double": [
        "backends/cpu/test_functions.py::test_float64_accuracy"
    ],
    "PyTorch has no default quantization engine on this system": [
        "torch/test_accelerate.py::test_quantize_dynamic_needs_restore_first",
        "torch/test_accelerate.py::test_scripted_and_quantized_layers_are_named",
    ],
}


def reason_to_skip(name, system):
    if system == "linux":
        return None
    return next((reason for reason, names in LINUX_ONLY.items() if name in names), None)
