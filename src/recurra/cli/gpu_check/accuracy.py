"""Each way to run the time loop, forward and backward, against autograd in float64."""

import copy
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch

from recurra import cells
from recurra.backends.cuda.plan import METHODS
from recurra.cli.gpu_check.machine import Machine, Tensors
from recurra.cli.gpu_check.results import Case, Outcome, verdict
from recurra.torch import Recurrent, accelerate
from recurra.torch.execution.gpu import TensorDevice

CELLS = {
    "LSTM": cells.LSTM(),
    "GRU": cells.GRU(),
    "reset-before GRU": cells.GRU(reset="before"),
    "RNN": cells.RNN(),
    "LayerNorm LSTM": cells.LayerNormLSTM(),
}
# Of the error's norm over the reference's, for each tensor: some 20 times the rounding of the
# 16-bit and TF32 operands, and for float32 what long sums and the gates' approximations leave.
# They are checked in this order, which starts with what PyTorch uses by default.
TOLERANCES = {"tf32": 1e-2, "float16": 1e-2, "bfloat16": 8e-2, "float32": 5e-5}
_LARGEST = {"stepwise": 1024, "block": 64, "cluster": 256, "grid": 1024}
_LARGEST_IN_32_BITS = _LARGEST | {"grid": 512}


class Problem(NamedTuple):
    cell: str
    precision: str
    algorithm: str  # or a method
    hidden: int
    batch: int
    steps: int
    everything: bool  # two layers, two directions, dropout, lengths and resets


def cases(full: bool) -> list[Case]:
    kinds = list(itertools.product(METHODS, TOLERANCES))
    if not full:  # the races compare larger sizes with cuDNN
        pair = "LSTM", "LayerNorm LSTM"
        return [case(Problem(c, p, m, 37, 11, 9, c == "LSTM")) for c in pair for m, p in kinds]
    problems = [Problem(c, p, m, 37, 11, 9, True) for c in CELLS for m, p in kinds]
    for cell, (method, precision) in itertools.product(("LSTM", "GRU"), kinds):
        hidden = (_LARGEST if "16" in precision else _LARGEST_IN_32_BITS)[method]
        problems.append(Problem(cell, precision, method, hidden, 64, 30, False))
    problems += [Problem("LSTM", p, "persistent_dynamic", 100, 5, 9, False) for p in TOLERANCES]
    return [case(problem) for problem in problems]


def case(problem: Problem) -> Case:
    cell, precision, algorithm, hidden, batch, _, everything = problem
    label = f"{algorithm} {cell} {precision} hidden {hidden} batch {batch}"
    label += " with every option" * everything
    return Case("accuracy", label, compare, (problem,), precision)


def compare(machine: Machine, problem: Problem) -> Outcome:
    dtype, options = machine.use(problem.precision), {}
    shape = problem.steps, problem.batch
    stack: dict[str, Any] = {"num_layers": 2, "bidirectional": True, "dropout": 0.25}
    stack = stack if problem.everything else {}
    layer = Recurrent(CELLS[problem.cell], problem.hidden, problem.hidden, dtype=dtype, **stack)
    reference = accelerate(copy.deepcopy(layer).double(), backend="torch_ops")
    layer._force(("cuda", problem.algorithm))  # the methods have no public names
    spec = layer.spec
    x = torch.randn(*shape, problem.hidden).to(dtype)
    passes = spec.num_layers * spec.directions
    state = [torch.randn(passes, problem.batch, width).to(dtype) for width in spec.state_sizes]
    if problem.everything:
        options["lengths"] = torch.arange(problem.batch) * 5 % (problem.steps + 1)
        options["reset"] = torch.rand(shape) < 0.15
    options = {name: tensor.to(machine.device) for name, tensor in options.items()}
    operands = [tensor.to(machine.device) for tensor in (x, *state)]
    found = trained(layer.to(machine.device), operands, options)
    # Thousands of tiny launches crawl on a GPU that many processes share, the more so if sanitised.
    place = "cpu" if problem.everything else machine.device
    options = {name: tensor.to(place) for name, tensor in options.items()}
    expected = trained(reference.to(place), [t.to(place).double() for t in operands], options)
    error, name = worst_error(found, expected)
    return verdict(error <= TOLERANCES[problem.precision], f"error {error:.1e} in {name}")


def trained(layer: torch.nn.Module, operands: Sequence[torch.Tensor], options: Tensors) -> Tensors:
    """The results and all gradients, with one seed for dropout and with NaN in fresh scratch."""
    x, *state = (tensor.detach().requires_grad_() for tensor in operands)
    empty = TensorDevice.empty
    with (
        mock.patch.object(TensorDevice, "empty", lambda *call: empty(*call).fill_(torch.nan)),
        mock.patch("torch.randint", lambda *_, device: torch.tensor(2**40 + 7, device=device)),
    ):
        y, final = layer(x, state, **options)
        results = [y, *final] if isinstance(final, tuple) else [y, final]
        leaves = {"x": x} | {f"hx[{k}]": s for k, s in enumerate(state)}
        leaves |= dict(layer.named_parameters())
        generator = torch.Generator().manual_seed(1)
        # Rounded to the narrowest type, so that every layer gets the same values.
        cotangents = [torch.randn(r.shape, generator=generator).bfloat16().to(r) for r in results]
        gradients = torch.autograd.grad(results, list(leaves.values()), cotangents)
    names = ["y", *(f"final[{k}]" for k in range(len(state))), *(f"d {n}" for n in leaves)]
    return dict(zip(names, [*results, *gradients], strict=True))


def worst_error(found: Tensors, expected: Tensors) -> tuple[float, str]:
    def error(name: str) -> float:
        right = expected[name].detach().double()
        ours = found[name].detach().to(right)
        return float(((ours - right).norm() / right.norm()).nan_to_num(torch.inf))

    return max((error(name), name) for name in expected)
