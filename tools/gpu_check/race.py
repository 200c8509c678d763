"""Times our kernels against cuDNN's through torch.nn, and a custom cell against a PyTorch loop."""

import copy
import itertools
import statistics
from types import SimpleNamespace

import torch
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

from recurra import cells
from recurra.backends.dispatch.record import OTHER_CELLS, Race
from recurra.cli.benchmark.contenders.loop import LayerNormLoop
from recurra.torch import Recurrent, accelerate, explain
from tools.gpu_check.accuracy import TOLERANCES, worst_error
from tools.gpu_check.results import FAILED, LOST, PASSED, WON, Case, Outcome

_STEPS, _ROUNDS, _ROUND_SECONDS = 100, 5, 0.008
_HIDDEN, _BATCHES, _STOCK = (64, 128, 256, 512, 1024), (1, 16, 64), ("LSTM", "GRU")


def cases(small: bool) -> list[Case]:
    """One precision after another, so that a run that is cut short has whole ones."""
    shapes = list(itertools.product(_STOCK, [(False, 1)], _HIDDEN, _BATCHES))
    shapes += itertools.product(["LSTM"], [(False, 3), (True, 1)], (128, 512), _BATCHES[1:])
    shapes += itertools.product([OTHER_CELLS], [(False, 1)], _HIDDEN, [16])
    races = [
        Race(cell, precision, True, ragged, layers, _STEPS, hidden, batch)
        for precision in TOLERANCES
        for cell, (ragged, layers), hidden, batch in shapes
    ]
    if small:
        races = [Race(c, "float32", True, c == "GRU", 1, 3, 20, 3) for c in ("GRU", OTHER_CELLS)]
    return [Case(_label(race), timed, (race,), None, race.dtype) for race in races]


def _label(race: Race) -> str:
    cell = "LayerNorm LSTM" if race.cell == OTHER_CELLS else race.cell
    kind = "ragged " * race.ragged + f"{race.layers}-layer " * (race.layers > 1)
    return f"{kind}{cell} {race.dtype} hidden {race.hidden} batch {race.batch}"


def compiled(machine, race: Race) -> Outcome:
    """Leaves the race's kernels in the disk cache. Many processes can do this at once."""
    ours, _, x = _entrants(machine, race)
    _infer(ours, x), _train(ours, x)
    return Outcome(PASSED)


def timed(machine, race: Race) -> Outcome:
    ours, rival, x = _entrants(machine, race)
    error, name = worst_error(_train(ours, x), _train(rival, x))
    # A loop is no oracle: it rounds its state at every step, and the norms magnify that.
    if race.cell != OTHER_CELLS and error > max(2 * TOLERANCES[race.dtype], 1e-3):
        return Outcome(FAILED, f"differs from the rival by {error:.1e} in {name}")
    speedups, details = [], []
    for mode, run in ("forward", _infer), ("with backward", _train):
        mine, theirs = _medians(machine, [lambda m=m, run=run: run(m, x) for m in (ours, rival)])
        speedups.append(theirs / mine)
        details.append(f"{mode} {theirs / mine:.2f}x ({mine * 1e3:.2f} / {theirs * 1e3:.2f} ms)")
    method = explain(ours, x)[0].algorithm_reason.split(";")[0].split()[0]
    name = "cuDNN" if torch.cudnn_is_acceptable(_data(x)) else "ATen"
    name = "a loop" if race.cell == OTHER_CELLS else name
    detail = f"{method} / {name}: {', '.join(details)}"
    return Outcome(WON if min(speedups) > 1 else LOST, detail, tuple(speedups))


def _medians(machine, functions) -> list[float]:
    """The entrants take turns, so that a change of clock speed meets both."""
    warm = [min(machine.seconds(function, 1) for _ in range(2)) for function in functions]
    counts = [max(1, round(_ROUND_SECONDS / seconds)) for seconds in warm]
    rounds = [list(map(machine.seconds, functions, counts)) for _ in range(_ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def _entrants(machine, race: Race):
    where = {"device": machine.device, "dtype": machine.use(race.dtype)}
    if race.cell == OTHER_CELLS:
        ours = Recurrent(cells.LayerNormLSTM(), race.hidden, race.hidden, backend="cuda")
        job = SimpleNamespace(suffixes=[["_l0"]], spec=ours.spec, weights=ours.state_dict())
        rival = LayerNormLoop(job)
        rival.load_state_dict(ours.state_dict())
    else:
        rival = getattr(torch.nn, race.cell)(race.hidden, race.hidden, race.layers)
        ours = accelerate(copy.deepcopy(rival), backend="cuda")
    x = torch.randn(race.steps, race.batch, race.hidden, **where)
    if race.ragged:
        x = pack_padded_sequence(x, torch.linspace(race.steps, 1, race.batch).long())
    _data(x).requires_grad_()
    return ours.to(**where), rival.to(**where), x


def _data(value):
    return value.data if isinstance(value, PackedSequence) else value


def _infer(layer, x):
    with torch.no_grad():
        return layer(x)


def _train(layer, x) -> dict[str, torch.Tensor]:
    y = _data(layer(x)[0])
    leaves = {"x": _data(x)} | dict(layer.named_parameters())
    gradients = torch.autograd.grad(y, list(leaves.values()), y.detach())
    return {"y": y} | dict(zip(leaves, gradients, strict=True))
