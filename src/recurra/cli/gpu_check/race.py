"""Times our kernels against cuDNN's through torch.nn, and a custom cell against a PyTorch loop."""

import copy
import itertools
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

from recurra import cells
from recurra.backends.dispatch.record import OTHER_CELLS, Race
from recurra.cli.benchmark.contenders.loop import LayerNormLoop
from recurra.cli.gpu_check.accuracy import TOLERANCES, worst_error
from recurra.cli.gpu_check.machine import Machine, Tensors
from recurra.cli.gpu_check.results import FAILED, LOST, PASSED, WON, Case, Outcome
from recurra.torch import Recurrent, accelerate, explain

_STEPS, _ROUNDS, _ROUND_SECONDS = 100, 5, 0.008
_STOCK = "LSTM", "GRU"
_KINDS = (False, 1), (False, 3), (True, 1), (True, 3)  # whether it is ragged, and the layers


def cases(full: bool) -> list[Case]:
    """The kinds of one cell and size share their kernels, so they cost no more compiling."""
    hiddens, batches = (64, 256, 512), (1, 64)
    shapes = list(itertools.product(_STOCK, _KINDS, hiddens, batches))
    shapes += itertools.product([OTHER_CELLS], _KINDS[:1], (64, 512), [16])
    if full:
        shapes += itertools.product(_STOCK, _KINDS, hiddens, [16])
        shapes += itertools.product(_STOCK, _KINDS[:1], (128, 1024), (1, 16, 64))
        shapes += itertools.product([OTHER_CELLS], _KINDS[:1], (128, 256, 1024), [16])
    return [
        case(Race(cell, precision, True, ragged, layers, _STEPS, hidden, batch))
        for precision in TOLERANCES
        for cell, (ragged, layers), hidden, batch in sorted(shapes)
    ]


def case(race: Race) -> Case:
    return Case("race", _label(race), timed, (race,), race.dtype)


def warm_ups(races: Sequence[Case]) -> list[Case]:
    """Cases that leave the races' kernels in the disk cache. They can run side by side."""
    plain = {case.arguments[0]._replace(ragged=False, layers=1): None for case in races}
    return [case(race)._replace(check=compiled) for race in plain]


def _label(race: Race) -> str:
    cell = "LayerNorm LSTM" if race.cell == OTHER_CELLS else race.cell
    kind = "ragged " * race.ragged + f"{race.layers}-layer " * (race.layers > 1)
    return f"{kind}{cell} {race.dtype} hidden {race.hidden} batch {race.batch}"


def compiled(machine: Machine, race: Race) -> Outcome:
    ours, _, x = _entrants(machine, race)
    _infer(ours, x)
    _train(ours, x)
    return Outcome(PASSED)


def timed(machine: Machine, race: Race) -> Outcome:
    ours, rival, x = _entrants(machine, race)
    error, name = worst_error(_train(ours, x), _train(rival, x))
    # A loop is no oracle: it rounds its state at every step, and the norms magnify that.
    if race.cell != OTHER_CELLS and error > max(2 * TOLERANCES[race.dtype], 1e-3):
        return Outcome(FAILED, f"differs from the rival by {error:.1e} in {name}")
    speedups, details = [], []
    for mode, run in ("forward", _infer), ("with backward", _train):
        mine, theirs = _medians(machine, [partial(run, m, x) for m in (ours, rival)])
        speedups.append(theirs / mine)
        details.append(f"{mode} {theirs / mine:.2f}x ({mine * 1e3:.2f} / {theirs * 1e3:.2f} ms)")
    method = explain(ours, x)[0].algorithm_reason.split(";")[0].split()[0]
    name = "cuDNN" if torch.cudnn_is_acceptable(_data(x)) else "ATen"
    name = "a loop" if race.cell == OTHER_CELLS else name
    detail = f"{method} / {name}: {', '.join(details)}"
    return Outcome(WON if min(speedups) > 1 else LOST, detail, tuple(speedups))


def _medians(machine: Machine, functions: Sequence[Callable[[], object]]) -> list[float]:
    """The entrants take turns, so that a change of clock speed meets both."""
    warm = [min(machine.seconds(function, 1) for _ in range(2)) for function in functions]
    counts = [max(1, round(_ROUND_SECONDS / seconds)) for seconds in warm]
    rounds = [list(map(machine.seconds, functions, counts)) for _ in range(_ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def _entrants(machine: Machine, race: Race) -> tuple[nn.Module, nn.Module, Any]:
    ours: nn.Module
    rival: nn.Module
    where: dict[str, Any] = {"device": machine.device, "dtype": machine.use(race.dtype)}
    if race.cell == OTHER_CELLS:
        ours = Recurrent(cells.LayerNormLSTM(), race.hidden, race.hidden, backend="cuda")
        job: Any = SimpleNamespace(suffixes=[["_l0"]], spec=ours.spec, weights=ours.state_dict())
        rival = LayerNormLoop(job)
        rival.load_state_dict(ours.state_dict())
    else:
        rival = getattr(nn, race.cell)(race.hidden, race.hidden, race.layers)
        ours = accelerate(copy.deepcopy(rival), backend="cuda")
    x: Any = torch.randn(race.steps, race.batch, race.hidden, **where)
    if race.ragged:
        x = pack_padded_sequence(x, torch.linspace(race.steps, 1, race.batch).long())
    _data(x).requires_grad_()
    return ours.to(**where), rival.to(**where), x


def _data(value: Tensor | PackedSequence) -> Tensor:
    return value.data if isinstance(value, PackedSequence) else value


def _infer(layer: nn.Module, x: Any) -> Any:
    with torch.no_grad():
        return layer(x)


def _train(layer: nn.Module, x: Any) -> Tensors:
    y = _data(layer(x)[0])
    leaves = {"x": _data(x)} | dict(layer.named_parameters())
    gradients = torch.autograd.grad(y, list(leaves.values()), y.detach())
    return {"y": y} | dict(zip(leaves, gradients, strict=True))
