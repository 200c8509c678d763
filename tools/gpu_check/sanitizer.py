"""Small cases under NVIDIA's compute-sanitizer. As a program, this module runs those cases."""

import os
import shutil
import subprocess
import sys

from recurra.backends.cuda.plan import METHODS
from recurra.cli.gpu_check import accuracy, workers
from recurra.cli.gpu_check.machine import Machine
from recurra.cli.gpu_check.results import FAILED, NO_FIT, NOT_RUN, PASSED, Case, Outcome, verdict

# Not initcheck, which takes all that the kernels outside its filter write for unwritten. The
# accuracy cases fill scratch memory with NaN instead.
TOOLS = ("memcheck", "racecheck", "synccheck")
_OPTIONS = (
    "--error-exitcode=9",
    "--kernel-name=kns=recurra_kernel",
    "--launch-timeout=0",  # none: a dozen processes import PyTorch at once, which can be slow
    "--report-api-errors=no",  # the bindings ask an older driver for functions that it lacks
)
_KINDS = (("LSTM", "float16"), ("LayerNorm LSTM", "float32"))


def cases(full: bool = True) -> list[Case]:
    return [case(tool, method) for method in METHODS for tool in TOOLS]


def case(tool: str, method: str) -> Case:
    return Case("sanitizer", f"{method} {tool}", sanitize, (tool, method))


def sanitize(machine, tool: str, method: str) -> Outcome:
    places = os.pathsep.join([os.environ["PATH"], "/usr/local/cuda/bin"])
    if not (program := shutil.which("compute-sanitizer", path=places)):
        return Outcome(NOT_RUN, "compute-sanitizer is not installed")
    command = [program, f"--tool={tool}", *_OPTIONS, sys.executable, "-m", __name__, method]
    command += ["emulated"] * (machine.device.type == "cpu")
    # With PyTorch's cache, an overrun would stay inside one large allocation.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    output = done.stdout + done.stderr
    if done.returncode:
        print(f"{method} {tool}:\n{output}", file=sys.stderr)
    if "Device not supported" in output:
        return Outcome(NOT_RUN, "compute-sanitizer does not support this device")
    lines = [line.strip("= ") for line in output.splitlines()]
    summary = [line for line in lines if "SUMMARY" in line] or lines[-1:]
    if not done.returncode and PASSED not in lines:
        return Outcome(NO_FIT)
    return verdict(not done.returncode, "; ".join(summary))


def main(method: str, emulated: str = "") -> None:
    from tools.gpu_check.rehearsal import EmulatedMachine  # which imports this module

    machine, statuses = EmulatedMachine() if emulated else Machine(), []
    for cell, precision in _KINDS[: 1 if emulated else None]:
        problem = accuracy.Problem(cell, precision, method, 21, 3, 3, not emulated)
        outcome = workers.attempt(machine, accuracy.case(problem))
        print(f"{outcome.detail}\n{outcome.status}")
        statuses.append(outcome.status)
    sys.exit(FAILED in statuses)


if __name__ == "__main__":
    main(*sys.argv[1:])
