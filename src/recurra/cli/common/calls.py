"""The options that name a call's data files (x, state, lengths), and their reading."""

from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from recurra.cli.common.nets import pairs
from recurra.loading import archive
from recurra.stack.schedule import Array
from recurra.stack.spec import Spec


def _file(*flags: str, **settings: Any) -> Any:
    return typer.Option(*flags, rich_help_panel="The call", **settings)


Input = Annotated[Path, typer.Argument(metavar="X.npy", help="The input, in the net's layout.")]
StateFile = Annotated[Path | None, _file(help="A .npz with an array for each state, by its name.")]
Lengths = Annotated[Path | None, _file(help="A .npy with each row's length.")]
Reset = Annotated[Path | None, _file(help="A .npy with a boolean for each step and row.")]
Inputs = Annotated[
    list[str] | None, _file("--input", metavar="NAME=FILE.npy", help="A further input of the cell.")
]
Threads = Annotated[int | None, _file(min=1, show_default="all cores")]


def arguments(
    spec: Spec,
    x: Path,
    state: Path | None,
    lengths: Path | None,
    reset: Path | None,
    inputs: list[str] | None,
) -> dict[str, Any]:
    """What `Net.__call__` takes. Data is converted, since a .npy file is usually float64."""
    further = {n: _cast(spec, archive.read_npy(f), f) for n, f in pairs("--input", inputs).items()}
    return {
        "x": _cast(spec, archive.read_npy(x), x),
        "state": state and _state(spec, state),
        "lengths": lengths and archive.read_npy(lengths),
        "reset": reset and archive.read_npy(reset),
        "inputs": further or None,
    }


def _state(spec: Spec, path: Path) -> tuple[Array, ...]:
    names = [state.name for state in spec.states]
    try:
        with archive.opened(path) as arrays:
            if set(arrays) != set(names):
                raise ValueError(f"it holds the arrays {list(arrays)}; expected {names}")
            return tuple(_cast(spec, arrays[name], name) for name in names)
    except ValueError as error:
        raise ValueError(f"cannot read a state from {path}: {error}") from None


def _cast(spec: Spec, array: Array, name: object) -> Array:
    with np.errstate(over="ignore"):
        result = array.astype(spec.dtype, copy=False)
    if (overflow := np.isinf(result) & ~np.isinf(array)).any():
        raise ValueError(f"{name} holds {array[overflow][0]}, which is beyond {spec.dtype}")
    return result
