"""The back ends, best first. Each says why it cannot run a call, and why "auto" should not ask it.

"auto" takes the first that has neither objection.
"""

import importlib.util
from collections.abc import Callable
from typing import NamedTuple

from recurra.backends.cpu import hardware
from recurra.backends.dispatch import bfloat16, gpu, vendor
from recurra.backends.dispatch.request import WATCHERS, Request
from recurra.backends.interface import ALGORITHMS, CannotRun
from recurra.base.limits import checked_choice

Objection = Callable[[Request], str | None]
_STANDARD = ("auto", "standard")
_ONLY_TENSORS = "it runs only PyTorch tensors"


class Backend(NamedTuple):
    missing: Callable[[], str | None]  # what this machine lacks for it
    obstacle: Objection
    reluctance: Objection = lambda request: None
    algorithms: tuple[str, ...] | None = None  # if it does not have them all
    slow: bool = False  # coming to it unasked is worth a warning


class Decision(NamedTuple):
    backend: str
    reason: str
    slow: bool = False


def _kernel_obstacle(request: Request) -> str | None:
    """What no code that runs behind PyTorch's back can serve."""
    if (tensors := request.tensors) is None:
        return None
    if tensors.dtype.startswith("complex"):
        return "there are no kernels for complex numbers"
    watcher = tensors.watcher
    return None if watcher in (None, "trace", "graph", "scan") else WATCHERS[watcher]


def _host_obstacle(request: Request) -> str | None:
    if request.device != "cpu":
        return f"the data is on {request.device}"
    return _kernel_obstacle(request)


def _cpu_obstacle(request: Request) -> str | None:
    if request.schedule.has_axes and request.algorithm not in _STANDARD:
        return f"algorithm={request.algorithm!r} cannot be forced on a cell with axes"
    return _host_obstacle(request) or hardware.obstacle()


def _kernel_reluctance(request: Request) -> str | None:
    tensors = request.tensors
    if tensors is None or _vendor_obstacle(request) or request.algorithm != "auto":
        return None
    if tensors.watcher == "graph":  # the second derivative would need their graph anyway
        return WATCHERS["graph"]
    if tensors.watcher == "scan":  # it compiles the stock operators, with the rest of the step
        return WATCHERS["scan"]
    if tensors.watcher == "trace":  # a graph of stock nodes runs without Recurra
        return None if "lengths" in tensors.arguments else WATCHERS["trace"]
    if request.device != "cpu":
        return None
    return bfloat16.advantage(request, tensors) or vendor.advantage(request, tensors)


def _recompute_obstacle(request: Request) -> str | None:
    asked = request.tensors and "recompute" in request.tensors.arguments
    return "recompute= is only for the CPU; use torch.utils.checkpoint" if asked else None


def _cuda_obstacle(request: Request) -> str | None:
    if request.schedule.has_axes:
        return "Recurra's CUDA kernels do not take a cell with axes"
    return _kernel_obstacle(request) or _recompute_obstacle(request) or gpu.obstacle(request)


def _cuda_reluctance(request: Request) -> str | None:
    has_rival = request.algorithm == "auto" and not _vendor_obstacle(request)
    return _kernel_reluctance(request) or gpu.reluctance(request, has_rival)


def _vendor_obstacle(request: Request) -> str | None:
    if (tensors := request.tensors) is None:
        return _ONLY_TENSORS
    if tensors.watcher not in (None, "trace", "onnx", "graph", "scan"):
        return WATCHERS[tensors.watcher]
    what = vendor.lacking(request, tensors)
    return what and f"PyTorch's own kernels do not take {what}"


def _torch_missing() -> str | None:
    return None if importlib.util.find_spec("torch") else "PyTorch is not installed"


TABLE = {
    "cuda": Backend(gpu.missing, _cuda_obstacle, _cuda_reluctance),
    "cpu": Backend(hardware.obstacle, _cpu_obstacle, _kernel_reluctance),
    "vendor": Backend(_torch_missing, _vendor_obstacle, algorithms=("auto",)),
    "torch_ops": Backend(
        _torch_missing,
        lambda request: _recompute_obstacle(request) if request.tensors else _ONLY_TENSORS,
        algorithms=_STANDARD,
        slow=True,
    ),
    "reference": Backend(lambda: None, _host_obstacle, algorithms=_STANDARD, slow=True),
}


def check_names(backend: str, algorithm: str) -> None:
    checked_choice("backend", backend, ("auto", *TABLE))
    checked_choice("algorithm", algorithm, ALGORITHMS)


def obstacle(name: str, request: Request) -> str | None:
    """Why the back end cannot run the call, if it cannot."""
    row = TABLE[name]
    if row.algorithms and request.algorithm not in row.algorithms:
        return f"algorithm={request.algorithm!r} cannot be forced on it"
    return row.obstacle(request)


def objection(name: str, request: Request) -> str | None:
    """Why "auto" passes over the back end, if it does."""
    if name == "cuda" and request.device != "cuda":  # known without waking a driver
        return f"the data is on {request.device}"
    return obstacle(name, request) or TABLE[name].reluctance(request)


def decide(request: Request) -> Decision:
    """A back end or an algorithm that is forced and cannot run is an error."""
    if (name := request.backend) != "auto":
        if reason := obstacle(name, request):
            raise CannotRun(f"the {name} back end cannot run this: {reason}")
        return Decision(name, "it was asked for")
    objections: dict[str, str] = {}
    for name, row in TABLE.items():
        if reason := objection(name, request):
            objections[name] = reason
        else:
            unable = request.device == "cpu" and name != "cpu" and bool(hardware.obstacle())
            return Decision(name, _reason(request, name, objections), row.slow or unable)
    reasons = "; ".join(f"{name}: {reason}" for name, reason in objections.items())
    raise CannotRun(f"no back end can run this with algorithm={request.algorithm!r}. {reasons}")


def _reason(request: Request, chosen: str, objections: dict[str, str]) -> str:
    """What the reader would have hoped for: our kernels for the device, then the vendor's."""
    if chosen == "cuda":
        return "its kernels passed `recurra gpu-check` on this GPU, and were the faster"
    if chosen == "cpu":
        return "the data is on the CPU"
    reasons = [objections.get(request.device) or f"there are no kernels for {request.device}"]
    if request.tensors and "vendor" in objections:
        reasons.append(objections["vendor"])
    return ", and ".join(dict.fromkeys(reasons))
