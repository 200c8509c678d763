"""What PyTorch's own recurrent operators can express. They lead to cuDNN, MIOpen, MPS or oneDNN."""

import dataclasses
import math

from recurra import cells
from recurra.backends.dispatch.request import Request, Tensors
from recurra.stack.spec import Spec, traced_cells

CELLS = {
    "LSTM": cells.LSTM(),
    "GRU": cells.GRU(),
    "RNN_TANH": cells.RNN("tanh"),
    "RNN_RELU": cells.RNN("relu"),
}
# Any other option must have its default, so a new one is refused until it is listed here.
_FREE_OPTIONS = {"cell", "input_size", "hidden_size", "num_layers", "layout", "dtype", "dropout"}
_FREE_OPTIONS |= {"matmul_precision"}  # it only permits
_OTHER_VALUES = {"direction": "bidirectional", "bias": "none"}
_TRAINING_OPTIONS = {"input_dropout", "recurrent_dropout"}

# Measured. A single step has no time loop to gain from, and our kernels must pack for one use.
_MOST_ROWS = 32  # of one step, for which reading the weights in place is sure to win
_MOST_PACKED = 150_000  # weights that one step of many rows can afford to pack
_LEAST_RNN_WORK = 500_000  # multiplications; PyTorch's plain RNN step is only four calls
# Weights in a layer. PyTorch's LSTM has no entry, as it too packs them at every call.
_LEAST_TRAINED: dict[str | None, int] = {"RNN_TANH": 0, "RNN_RELU": 0, "GRU": 300_000}


def mode(spec: Spec) -> str | None:
    """What torch.nn calls the spec's cell, if it has that cell."""
    cell = traced_cells(spec)[0].shipped
    if type(cell) is cells.LSTM:
        return "LSTM" if cell == cells.LSTM(proj_size=cell.proj_size) else None
    return next((name for name, stock in CELLS.items() if stock == cell), None)


def lacking(request: Request, tensors: Tensors) -> str | None:
    """The first thing that the call has and those operators lack."""
    spec, arguments = tensors.spec, tensors.arguments
    if mode(spec) is None:
        return "this cell"
    for field in dataclasses.fields(spec):
        name, value = field.name, getattr(spec, field.name)
        if name in _FREE_OPTIONS or (name in _TRAINING_OPTIONS and not tensors.training):
            continue
        if name == "compute_dtype" and value == tensors.dtype:
            continue
        if value not in (field.default, _OTHER_VALUES.get(name, field.default)):
            return f"{name}={value!r}"
    absent = {
        "reset": "reset" in arguments,
        "recompute": "recompute" in arguments,
        "all_states": "all_states" in arguments,
        "lengths in a captured graph": "lengths" in arguments and tensors.compiling,
        "empty input": 0 in (request.size or ()) and not tensors.single_step,
    }
    return next((what for what, present in absent.items() if present), None)


def advantage(request: Request, tensors: Tensors) -> str | None:
    """Why those operators beat our CPU kernels, for a call that both can run."""
    spec, (steps, rows) = tensors.spec, request.size or (0, 0)
    if steps != 1 or not tensors.eager or "lengths" in tensors.arguments:
        return None
    name, passes = mode(spec), spec.num_layers * spec.directions
    weights = sum(math.prod(p.shape) for p in spec.parameters.values() if len(p.shape) == 2)
    if tensors.gradients:
        plain = tensors.dtype == spec.compute_dtype and not (tensors.training and spec.dropout)
        least = _LEAST_TRAINED.get(name, math.inf) * passes
        if tensors.single_step or (plain and weights >= least):
            return "Recurra's kernels are the slower for one step with gradients"
    elif tensors.single_step:
        if tensors.dtype != spec.compute_dtype:
            return f"Recurra's kernels would convert every weight for one step in {tensors.dtype}"
        if rows > _MOST_ROWS and weights > _MOST_PACKED:
            return "Recurra's kernels are the slower for one step of many rows and weights"
        if name in ("RNN_TANH", "RNN_RELU") and rows * weights < _LEAST_RNN_WORK:
            return "Recurra's kernels are the slower for one small step of a plain RNN"
    return None
