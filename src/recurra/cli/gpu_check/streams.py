"""recurra.torch on a GPU: no waiting, the caller's stream, CUDA graphs, and the other routes."""

import contextlib
import copy
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pack_padded_sequence

from recurra import cells
from recurra.backends.cuda.plan import METHODS
from recurra.cli.gpu_check.accuracy import TOLERANCES, worst_error
from recurra.cli.gpu_check.machine import Machine, Tensors
from recurra.cli.gpu_check.results import Case, Outcome, verdict
from recurra.torch import Recurrent, accelerate

_STEPS, _BATCH, _HIDDEN = 6, 3, 20
_LENGTHS = [6, 4, 1]


def cases(full: bool = False) -> list[Case]:
    checks = {
        "never waits for the GPU": never_waits,
        "runs on the caller's stream": side_stream,
        "replays in a CUDA graph": graph,
    }
    listed: list[Any] = [
        *((f"{m} {what}", check, (m,)) for m in METHODS for what, check in checks.items()),
        *((f"{name} back end", other, (name,)) for name in ("vendor", "torch_ops")),
        ("torch.compile", compiled),
        ("autocast", autocast),
    ]
    return [Case("streams", *each) for each in listed]


def _problem(
    machine: Machine, method: str = "auto", **options: Any
) -> tuple[Recurrent, Tensor, Tensor]:
    layer = Recurrent(cells.GRU(), _HIDDEN, _HIDDEN, dtype=machine.use("float32"), **options)
    layer._force(("cuda", method))
    x = torch.randn(_STEPS, _BATCH, _HIDDEN, device=machine.device, requires_grad=True)
    return layer.to(machine.device), x, torch.tensor(_LENGTHS, device=machine.device)


def _train(layer: Recurrent, x: Any, lengths: Any = None, call: Any = None) -> Tensors:
    y, h = (layer if call is None else call)(x, lengths=lengths)
    y, x = (t if isinstance(t, Tensor) else t.data for t in (y, x))
    leaves = {"x": x} | dict(layer.named_parameters())
    gradients = torch.autograd.grad(y.square().sum() + h.sum(), list(leaves.values()))
    return {"y": y.detach(), "h": h.detach()} | dict(zip(leaves, gradients, strict=True))


def _agree(found: Tensors, expected: Tensors, precision: str = "float32") -> Outcome:
    error, name = worst_error(found, expected)
    return verdict(error <= TOLERANCES[precision], f"error {error:.1e} in {name}")


def never_waits(machine: Machine, method: str) -> Outcome:
    layer, x, lengths = _problem(machine, method, input_dropout=0.25)
    packed = pack_padded_sequence(x, _LENGTHS)
    for guard in contextlib.nullcontext(), machine.waiting_forbidden():  # the first call loads
        with guard:
            for arguments in (x,), (x, lengths), (x, _LENGTHS), (packed,):
                _train(layer, *arguments)
    return verdict(True, "padded, lengths on either side, and packed")


def side_stream(machine: Machine, method: str) -> Outcome:
    layer, x, lengths = _problem(machine, method)
    expected = _train(layer, x, lengths)
    late = torch.full_like(x, torch.nan)
    with machine.late_stream():  # a kernel on any other stream would read the NaN
        found = _train(layer, late.copy_(x.detach()).requires_grad_(), lengths)
    return _agree(found, expected)


def graph(machine: Machine, method: str) -> Outcome:
    layer, x, lengths = _problem(machine, method)
    noisy = _problem(machine, method, input_dropout=0.5)[0]
    found, replay = machine.captured(
        lambda: _train(layer, x, lengths) | {"dropped": _train(noisy, x)["y"]}
    )
    with torch.no_grad():
        for tensor in x, *layer.parameters():
            tensor.mul_(0.5)
        lengths.copy_(lengths.flip(0))
    replay()
    first = found["dropped"].clone()
    replay()
    if first.equal(found["dropped"]):
        return verdict(False, "two replays drew the same dropout mask")
    return _agree(found, _train(layer, x, lengths))


def _in_float64(layer: Recurrent, x: Tensor, lengths: Tensor) -> Tensors:
    wide = accelerate(copy.deepcopy(layer).double(), backend="torch_ops", algorithm="auto")
    return _train(wide, x.detach().double().requires_grad_(), lengths)


def other(machine: Machine, backend: str) -> Outcome:
    layer, x, lengths = _problem(machine)
    found = _train(accelerate(layer, backend=backend), x, lengths)
    on_cpu = copy.deepcopy(layer).cpu(), x.cpu(), lengths.cpu()
    return _agree({name: value.cpu() for name, value in found.items()}, _in_float64(*on_cpu))


def compiled(machine: Machine) -> Outcome:
    layer, x, lengths = _problem(machine)
    call = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    return _agree(_train(layer, x, lengths, call), _in_float64(layer, x, lengths))


def autocast(machine: Machine) -> Outcome:
    layer, x, lengths = _problem(machine)
    with torch.autocast(machine.device.type, torch.float16):
        found = _train(layer, x, lengths)
    if found["y"].dtype is not torch.float16:
        return verdict(False, f"the output is {found['y'].dtype}")
    return _agree(found, _in_float64(layer, x, lengths), "float16")
