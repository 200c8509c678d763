"""A Spec as a string, since that is all that an operator in a captured graph can hold.

A shipped cell is spelled out, so a saved graph runs in any process. A user's cell is named by a
digest of its maths, and is known once the process has made a layer of it.
"""

import dataclasses
import functools
import hashlib
import json
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from recurra import cells
from recurra.graph.cell import Cell
from recurra.graph.step import lower
from recurra.spec import Spec

STOCK_CELLS = {
    "LSTM": cells.LSTM(),
    "GRU": cells.GRU(),
    "RNN_TANH": cells.RNN("tanh"),
    "RNN_RELU": cells.RNN("relu"),
}
STOCK_GATES = {"LSTM": 4, "GRU": 3, "RNN_TANH": 1, "RNN_RELU": 1}
_STOCK_ORDER = ("weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr")
_user_cells: dict[str, Cell] = {}


def describe(spec: Spec) -> str:
    """The layout and the dtype are left out: each call's tensors decide them."""
    options = {
        field.name: getattr(spec, field.name)
        for field in dataclasses.fields(spec)
        if field.name not in ("layout", "dtype") and getattr(spec, field.name) != field.default
    }
    cell: Any = spec.cell
    if getattr(cells, name := type(cell).__name__, None) is type(cell):
        return json.dumps(options | {"cell": [name, dataclasses.asdict(cell)]})
    steps = [lower(spec._plain_trace(k), history=True) for k in (0, spec.num_layers - 1)]
    digest = hashlib.sha256(repr([[step.digest for step in steps], cell.inputs]).encode())
    name = f"{getattr(cell, '__name__', name)}:{digest.hexdigest()[:16]}"
    _user_cells.setdefault(name, cell)
    return json.dumps(options | {"cell": name})


def parse(description: str, **overrides: Any) -> Spec:
    options = json.loads(description)
    cell = options.pop("cell")
    if not isinstance(cell, str):
        return Spec(getattr(cells, cell[0])(**cell[1]), **options, **overrides)
    if cell not in _user_cells:
        raise RuntimeError(
            f"this graph uses the cell {cell}, which this process has not seen: "
            "make a recurra.torch.Recurrent of the same cell and sizes first"
        )
    return Spec(_user_cells[cell], **options, **overrides)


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
) -> str:
    spec = Spec(
        cells.LSTM(proj_size=proj_size) if proj_size else STOCK_CELLS[mode],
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
    return describe(spec)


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


def stock_mode(spec: Spec) -> str | None:
    """What torch.nn calls the spec's cell, if it has that cell."""
    cell = spec.cell
    if type(cell) is cells.LSTM:
        cell = dataclasses.replace(cell, proj_size=0)
    return next((mode for mode, stock in STOCK_CELLS.items() if stock == cell), None)


def weight_names(spec: Spec) -> tuple[str, ...]:
    """The order in which weights are passed: torch.nn's for its cells, else as declared."""
    if stock_mode(spec) is None:
        return tuple(spec.parameters)
    names = (
        name + spec._suffix(layer, direction)
        for layer in range(spec.num_layers)
        for direction in range(spec.directions)
        for name in _STOCK_ORDER
    )
    return tuple(name for name in names if name in spec.parameters)
