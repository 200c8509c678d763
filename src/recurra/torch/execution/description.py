"""A layer as a string, since that is all that an operator in a captured graph can hold.

It is the type of device whose kernels run it, the back end and the algorithm that were asked for,
and the spec as a saved net has it. So a saved graph runs in any process, whatever its cell.
"""

import dataclasses
import functools
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from recurra import cells, storage
from recurra.backends.dispatch import table, vendor
from recurra.stack.spec import Spec, suffix

AUTO = ("auto", "auto")
Forced = tuple[str, str]  # the back end and the algorithm
STOCK_GATES = {"LSTM": 4, "GRU": 3, "RNN_TANH": 1, "RNN_RELU": 1}
_STOCK_ORDER = ("weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr")


def forced(backend: str, algorithm: str) -> Forced:
    table.check_names(backend, algorithm)
    return backend, algorithm


def spelled(choice: Forced) -> list[str]:
    """The keywords that force it."""
    pairs = zip(("backend", "algorithm"), choice, strict=True)
    return [f"{name}={value!r}" for name, value in pairs if value != "auto"]


def describe(spec: Spec, choice: Forced = AUTO) -> str:
    """The layout and the dtype are left out: each call's tensors decide them."""
    spec = dataclasses.replace(spec, layout="time_major")
    return " ".join(["cpu", *choice, storage.describe(spec)])


def parse(description: str, **overrides: Any) -> tuple[str, str, str, Spec]:
    device, backend, algorithm, text = description.split(" ", 3)
    return device, backend, algorithm, dataclasses.replace(storage.parse(text), **overrides)


def on_gpu(description: str) -> str:
    return "cuda " + description.partition(" ")[2]


@functools.lru_cache(maxsize=1024)
def _describe_stock(
    mode: str,
    input_size: int,
    hidden_size: int,
    bias: bool,
    num_layers: int = 1,
    bidirectional: bool = False,
    proj_size: int = 0,
    dropout: float = 0.0,
    input_dropout: float = 0.0,
    recurrent_dropout: float = 0.0,
    zoneout: float | tuple[float, ...] = 0.0,
    choice: Forced = AUTO,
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
    return describe(spec, choice)


def describe_stock(*options: Any) -> str:
    """The description of a layer in torch.nn's terms; see `_describe_stock` for the options."""
    if torch.compiler.is_dynamo_compiling():
        description: str = _describe_untraced(*[_constant(option) for option in options])
        return description
    return _describe_stock(*options)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _describe_untraced(*options: Any) -> str:
    return _describe_stock(*options)


def _constant(option: Any) -> Any:
    """`torch.compile(dynamic=True)` makes a symbol of every float that a module holds."""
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
