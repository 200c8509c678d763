"""Works out a spec from arrays that carry PyTorch's names."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from recurra.base.checks import Weights, as_weight
from recurra.base.limits import checked_size
from recurra.cells import GRU, LSTM
from recurra.graph.cell import Cell
from recurra.graph.trace import TraceError, trace
from recurra.stack.spec import CHOICES, Spec
from recurra.weights import reparametrized

Shapes = dict[str, tuple[int, ...]]

_MOST_GATES = 8
_LAYERED = re.compile(r"(?P<stem>\w+)_l(?P<layer>\d+)(?P<reverse>_reverse)?")
_PARAMETRIZED = re.compile(r"parametrizations\.(\w+)\..*")
_FIRST_WEIGHT_PART = re.compile(rf"(weight_ih(?:_l0)?){reparametrized.SUFFIXES}$")
_STOCK_LAYER = re.compile(r"(.*)weight_ih(?:_l0)?")
_ANY_LAYER = re.compile(r"(.*\.|)\w+_l0")
_STOCK_NAMES = re.compile(r"(weight|bias)_(ih|hh)|weight_hr|peephole_[ifo]")


def read_state_dict(
    arrays: Mapping[str, Any], prefix: str, cell: Cell | None, overrides: Mapping[str, Any]
) -> tuple[Spec, Weights]:
    weights = _selected(arrays, prefix, any_names=cell is not None)
    parts = {name: match for name in weights if (match := _LAYERED.fullmatch(name))}
    if not parts:
        raise ValueError(f"the arrays at prefix {prefix!r} have no weight's name: {list(weights)}")
    first = {
        match["stem"]: weights[name].shape
        for name, match in parts.items()
        if match["layer"] == "0" and not match["reverse"]
    }
    options: dict[str, Any] = {
        "num_layers": 1 + max(int(match["layer"]) for match in parts.values()),
        "direction": "bidirectional" if any(m["reverse"] for m in parts.values()) else "forward",
        "dtype": "float64" if any(a.dtype == np.float64 for a in weights.values()) else "float32",
    }
    cell = _stock_cell(first) if cell is None else cell
    return Spec(cell, **options | _fitting_options(cell, first, overrides) | {**overrides}), weights


def layer_prefixes(names: Iterable[str]) -> list[str]:
    """The prefixes at which a state dict with these names holds a recurrent layer."""
    plain = list(map(_plain, names))
    stock = {match[1] for match in map(_STOCK_LAYER.fullmatch, plain) if match}
    modules = {prefix[: prefix.rfind(".") + 1] for prefix in stock}
    others = {match[1] for match in map(_ANY_LAYER.fullmatch, plain) if match}
    return sorted(stock | (others - modules))


def _selected(arrays: Mapping[str, Any], prefix: str, any_names: bool) -> Weights:
    """The arrays of the module at `prefix`, but not of its children, each with a layer suffix."""
    if not isinstance(arrays, Mapping):
        raise TypeError(f"arrays must map names to arrays, got {type(arrays).__name__}")
    if not isinstance(prefix, str):
        raise TypeError(f"prefix must be a string, got {prefix!r}")
    keys = [key for key in arrays if isinstance(key, str)]
    below = [key.removeprefix(prefix) for key in keys if key.startswith(prefix)]
    names = [name for name in below if "." not in name or name.startswith("parametrizations.")]
    plain = set(map(_plain, names))
    layered = any(name.endswith("_l0") for name in plain)
    if not (layered or "weight_ih" in plain or (names and any_names)):
        found = layer_prefixes(keys)
        hint = f"try prefix={' or '.join(map(repr, found))}" if found else "nor at any other"
        raise ValueError(f"there are no recurrent weights at prefix {prefix!r}; {hint}")
    stored = {name: as_weight(prefix + name, arrays[prefix + name]) for name in names}
    ending = "" if layered else "_l0"
    return {name + ending: array for name, array in reparametrized.computed(stored).items()}


def _plain(name: str) -> str:
    """For a part of a parametrized or pruned weight that shows a layer, the weight's own name."""
    return _FIRST_WEIGHT_PART.sub(r"\1", _PARAMETRIZED.sub(r"\1", name))


def _stock_cell(shapes: Shapes) -> Cell:
    recurrent, projection = shapes.get("weight_hh", ()), shapes.get("weight_hr")
    if len(recurrent) == 2 and recurrent[1] and all(map(_STOCK_NAMES.fullmatch, shapes)):
        rows, columns = recurrent
        if projection or rows == 4 * columns:
            return LSTM(peepholes="peephole_i" in shapes, proj_size=columns if projection else 0)
        if rows == 3 * columns:
            return GRU()
        if rows == columns:
            raise ValueError(
                "weights with one gate do not tell tanh from ReLU: "
                'pass cell=recurra.cells.RNN("tanh") or cell=recurra.cells.RNN("relu")'
            )
    raise ValueError(f"the first layer's weights {shapes} are not an LSTM's or a GRU's: pass cell=")


def _fitting_options(cell: Cell, shapes: Shapes, given: Mapping[str, Any]) -> dict[str, Any]:
    """The best fit to one layer's shapes. What still differs is for the weights' check to name."""
    if not isinstance(cell, Cell):
        raise TypeError(f"cell must be a cell such as recurra.cells.LSTM(), got {cell!r}")
    sizes = _fitting_sizes(cell, shapes, given)
    declared = _declared(cell, sizes)
    for name, size in sizes.items():
        if name not in given and _attempted(cell, sizes | {name: 2 * size}) == declared:
            raise ValueError(f"the weights of {cell!r} do not tell its {name}: pass {name}=")

    def differences(bias: str) -> int:
        return len(_declared(cell, sizes, bias).keys() ^ shapes.keys())

    return {**sizes, "bias": min(CHOICES["bias"], key=differences)}


def _fitting_sizes(cell: Cell, shapes: Shapes, given: Mapping[str, Any]) -> dict[str, int]:
    best, most, failure = None, -1, None
    for sizes in _candidates(cell, shapes, given):
        try:
            declared = _declared(cell, sizes)
        except TraceError as error:  # a cell may accept only some sizes
            failure = failure or error
            continue
        fits = [declared[name] == shape for name, shape in shapes.items() if name in declared]
        if not fits and declared:
            raise ValueError(f"{cell!r} has the weights {list(declared)}; got {list(shapes)}")
        if all(fits):
            return sizes
        if sum(fits) > most:
            best, most = sizes, sum(fits)
    if best is None:
        raise ValueError(
            f"found no sizes at which {cell!r} has weights of shapes {shapes}: "
            "pass input_size= and hidden_size="
        ) from failure
    return best


def _candidates(cell: Cell, shapes: Shapes, given: Mapping[str, Any]) -> Iterator[dict[str, int]]:
    """A width may hold several gates, or the input joined to other values."""

    def choices(name: str, guesses: list[int]) -> list[int]:
        if name in given:
            return [checked_size(name, given[name])]
        return [size for size in dict.fromkeys(guesses) if size > 0]

    widths = [shape[axis] for axis in (1, 0) for shape in shapes.values() if len(shape) > axis]
    parts = [w // gates for gates in range(1, _MOST_GATES + 1) for w in widths if w % gates == 0]
    for hidden in choices("hidden_size", parts):
        square = _attempted(cell, {"input_size": hidden, "hidden_size": hidden})
        corrected = [
            hidden + found - declared
            for name, shape in shapes.items()
            for found, declared in zip(shape, square.get(name, ()), strict=False)
        ]
        skips = given.get("input_mode") == "skip"
        for width in choices("input_size", [hidden] if skips else [*widths, *corrected, hidden]):
            yield {"input_size": width, "hidden_size": hidden}


def _declared(cell: Cell, sizes: Mapping[str, int], bias: str = "both") -> Shapes:
    traced = trace(cell, sizes["input_size"], sizes["hidden_size"], bias)
    return {parameter.name: parameter.shape for parameter in traced.parameters}


def _attempted(cell: Cell, sizes: Mapping[str, int]) -> Shapes:
    try:
        return _declared(cell, sizes)
    except TraceError:
        return {}
