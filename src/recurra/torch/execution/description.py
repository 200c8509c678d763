"""A layer as a string, since that is all that an operator in a captured graph can hold.

It is the type of device whose kernels run it, the back end and the algorithm that were asked for,
the `recompute` interval if there is one, and the spec as a saved net has it. So a saved graph runs
in any process, whatever its cell.
"""

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from recurra import cells, storage
from recurra.backends.dispatch import table, vendor
from recurra.base.checks import MAX_COUNT
from recurra.base.limits import checked_size
from recurra.stack.spec import CHOICES, Spec, suffix
from recurra.torch.execution.errors import ArgumentError

AUTO = ("auto", "auto")
Forced = tuple[str, str]  # the back end and the algorithm
STOCK_GATES = {"LSTM": 4, "GRU": 3, "RNN_TANH": 1, "RNN_RELU": 1}
_STOCK_ORDER = ("weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr")


def forced(backend: str, algorithm: str) -> Forced:
    table.check_names(backend, algorithm)
    return backend, algorithm


def spelled(choice: Forced) -> list[str]:
    """The keyword arguments, as text, that force this back end and algorithm."""
    pairs = zip(("backend", "algorithm"), choice, strict=True)
    return [f"{name}={value!r}" for name, value in pairs if value != "auto"]


def describe(spec: Spec, choice: Forced = AUTO, recompute: int | None = None) -> str:
    """A layer's description. It omits the layout and the dtype, which each call decides."""
    interval = [] if recompute is None else [str(checked_size("recompute", recompute, MAX_COUNT))]
    spec = dataclasses.replace(spec, layout="time_major")
    return " ".join(["cpu", *choice, *interval, storage.describe(spec)])


def parse(description: str, **overrides: Any) -> tuple[str, str, str, int | None, Spec]:
    """The device, the back end, the algorithm, the `recompute` interval and the spec."""
    start = description.index("{")
    device, backend, algorithm, *interval = description[:start].split()
    recompute = checked_size("recompute", int(interval[0]), MAX_COUNT) if interval else None
    spec = dataclasses.replace(storage.parse(description[start:]), **overrides)
    return device, backend, algorithm, recompute, spec


@functools.lru_cache(maxsize=1024)
def permitting(description: str, precision: str) -> str:
    """The same layer, whose products may be as coarse as that `matmul_precision` at the least."""
    start, order = description.index("{"), CHOICES["matmul_precision"]
    spec = storage.parse(description[start:])
    coarser = max(spec.matmul_precision, precision, key=order.index)
    return description[:start] + storage.describe(
        dataclasses.replace(spec, matmul_precision=coarser)
    )


def on_gpu(description: str) -> str:
    return "cuda " + description.partition(" ")[2]


@functools.lru_cache(maxsize=1024, typed=True)
def _describe_stock(
    mode: str,
    input_size: int,
    hidden_size: int,
    bias: bool,
    num_layers: int = 1,
    bidirectional: bool = False,
    proj_size: int = 0,
    dropout: float = 0.0,
    choice: Forced = AUTO,
    input_dropout: float = 0.0,
    recurrent_dropout: float = 0.0,
    zoneout: float | tuple[float, ...] = 0.0,
    recompute: int | None = None,
) -> str:
    spec = Spec(
        cells.LSTM(proj_size=proj_size) if proj_size else vendor.CELLS[mode],
        input_size,
        hidden_size,
        num_layers,
        direction="bidirectional" if bidirectional else "forward",
        bias="both" if bias else "none",
        dropout=dropout,
        input_dropout=input_dropout,
        recurrent_dropout=recurrent_dropout,
        zoneout=zoneout,
    )
    return describe(spec, choice, recompute)


def describe_stock(*options: Any) -> str:
    """The description of a layer in torch.nn's terms; see `_describe_stock` for the options."""
    if torch.compiler.is_dynamo_compiling():
        description: str = _describe_untraced(*[_constant(option) for option in options])
        return description
    return _describe_stock(*options)


def describe_operator(
    mode: str,
    weights: Sequence[torch.Tensor],
    bias: bool,
    num_layers: int,
    dropout: float,
    bidirectional: bool,
    choice: Forced = AUTO,
) -> str:
    """The description of a call of `torch.lstm` or its kin, whose weights give the sizes."""
    passes, each = num_layers * (2 if bidirectional else 1), 4 if bias else 2
    projected = mode == "LSTM" and len(weights) == passes * (each + 1)
    if passes < 1 or (len(weights) != passes * each and not projected):
        raise ArgumentError(
            f"params has {len(weights)} tensors; expected {each} for each of "
            f"{passes} layers and directions"
        )
    try:
        (_, inputs), (rows, width) = weights[0].shape, weights[1].shape
    except (AttributeError, ValueError):
        message = "params must start with the matrices weight_ih_l0 and weight_hh_l0"
        raise ArgumentError(message) from None
    inputs, width = operator.index(inputs), operator.index(width)  # a compiler's are symbols
    hidden, projection = (operator.index(rows) // 4, width) if projected else (width, 0)
    options = bias, num_layers, bidirectional, projection, dropout, choice
    try:
        return describe_stock(mode, inputs, hidden, *options)
    except ValueError as error:
        raise ArgumentError(str(error)) from None


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _describe_untraced(*options: Any) -> str:
    return _describe_stock(*options)


def _constant(option: Any) -> Any:
    """An option's value, where `torch.compile(dynamic=True)` has made its floats symbolic."""
    if isinstance(option, tuple):
        return tuple([_constant(each) for each in option])
    return guard_scalar(option) if isinstance(option, float) else option


def weight_names(spec: Spec) -> tuple[str, ...]:
    """The order in which weights are passed: torch.nn's for its cells, else as declared."""
    if vendor.mode(spec) is None or spec.reverse_cell:
        return tuple(spec.parameters)
    names = (
        name + suffix(layer, direction)
        for layer in range(spec.num_layers)
        for direction in range(spec.directions)
        for name in _STOCK_ORDER
    )
    return tuple(name for name in names if name in spec.parameters)
