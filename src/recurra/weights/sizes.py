"""Finds the sizes and the bias option at which any cell declares parameters of given shapes."""

from collections.abc import Iterator, Mapping
from typing import Any

from recurra.base.limits import checked_size
from recurra.graph.cell import Cell
from recurra.graph.trace import TraceError, trace
from recurra.stack.spec import CHOICES

Shapes = dict[str, tuple[int, ...]]

_MOST_GATES = 8


def fitting_options(cell: Cell, shapes: Shapes, given: Mapping[str, Any]) -> dict[str, Any]:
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
