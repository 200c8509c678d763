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

# Measured by benchmarks/never_slower.py. A short call has little time loop to gain from.
TINY_STEPS = 4  # PyTorch runs so many of a plain RNN in the time that we convert a call
_MOST_ROWS = 32  # of one step, for which reading the weights in place is sure to win
_FEW_RECORDS = 16  # steps of all rows
_MANY_WEIGHTS = 150_000  # more than a short call can afford to pack or to convert
_SMALL_STEP = 500_000  # multiplications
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
    if not steps or not tensors.eager or "lengths" in tensors.arguments:
        return None
    if tensors.training and spec.dropout and spec.num_layers > 1:  # its masks are not ours
        return None
    name, passes = mode(spec), spec.num_layers * spec.directions
    weights = sum(math.prod(p.shape) for p in spec.parameters.values() if len(p.shape) == 2)
    plain_rnn, small = name in ("RNN_TANH", "RNN_RELU"), rows * weights < _SMALL_STEP
    converts = tensors.dtype != spec.compute_dtype
    if converts and (
        tensors.single_step or (steps * rows <= _FEW_RECORDS and weights > _MANY_WEIGHTS)
    ):
        return f"Recurra's kernels would convert every {tensors.dtype} weight for a short call"
    prepares = converts or "packed" in tensors.arguments
    # Converting costs more for each further pass, as PyTorch's steps do. Unpacking does not.
    most = (TINY_STEPS * passes if converts else TINY_STEPS // 2) if plain_rnn else 1
    if prepares and small and steps * passes <= most:
        return "Recurra's kernels are the slower for a tiny call of packed or 16-bit input"
    if steps > 1 or converts:
        return None
    if tensors.gradients:
        if tensors.single_step or weights >= _LEAST_TRAINED.get(name, math.inf) * passes:
            return "Recurra's kernels are the slower for one step with gradients"
    elif tensors.single_step:
        if rows > _MOST_ROWS and weights > _MANY_WEIGHTS:
            return "Recurra's kernels are the slower for one step of many rows and weights"
        if plain_rnn and small:
            return "Recurra's kernels are the slower for one small step of a plain RNN"
    return None
