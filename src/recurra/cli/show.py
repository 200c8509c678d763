"""`recurra show`: a cell's staged step, its tape, its plan and its assembly."""

import pkgutil
import re
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from recurra import report
from recurra.cli.common import nets
from recurra.graph.cell import Cell
from recurra.stack.spec import Spec

_SIZES: dict[str, Any] = {"input_size": 32, "hidden_size": 64}
_Size = Annotated[int | None, typer.Option(min=1, show_default="32 and 64 for a cell")]


def show(
    source: Annotated[
        str,
        typer.Argument(
            metavar="NET|CELL",
            help="A file that holds a net, a shipped cell such as gru or 'LSTM(peepholes=True)', "
            "or your own cell as module:name.",
        ),
    ],
    input_size: _Size = None,
    hidden_size: _Size = None,
    training: Annotated[
        bool, typer.Option("--training", help="Add the tape and the backward step.")
    ] = False,
    steps: Annotated[int, typer.Option(min=1, help="Of the call to plan.")] = 100,
    batch: Annotated[int, typer.Option(min=1, help="Of the call to plan.")] = 1,
    threads: Annotated[int | None, typer.Option(min=1, show_default="all cores")] = None,
    assembly: Annotated[bool, typer.Option("--assembly", help="Add the machine code.")] = False,
    prefix: nets.Prefix = None,
    cell: nets.CellOption = None,
    weight_dtype: nets.WeightDtype = None,
    options: nets.Options = None,
) -> None:
    """Show what the compiler makes of a cell: its step, its tape and its plan."""
    given = {"input_size": input_size, "hidden_size": hidden_size}
    options = [*(f"{name}={size}" for name, size in given.items() if size), *(options or ())]
    named = None if Path(source).is_file() else _named_cell(source)
    if named is None:
        spec = nets.opened(Path(source), prefix, cell, options, "reference", weight_dtype).spec
    elif prefix or cell:
        raise ValueError(f"--prefix and --cell are for a file, and {source} is a cell")
    else:
        spec = Spec(named, **_SIZES | nets.overrides(options, weight_dtype))
    report.show(
        spec, training=training, steps=steps, batch=batch, threads=threads, assembly=assembly
    )


def _named_cell(text: str) -> Any:
    """None if the text can only be a path."""
    if re.fullmatch(r"\w+(\(.*\))?", text, re.DOTALL):
        return nets.shipped_cell(text)
    if not re.fullmatch(r"[\w.]+:[\w.]+", text):
        return None
    sys.path.insert(0, "")  # as `python -m` does, for a module in the working directory
    try:
        found = pkgutil.resolve_name(text)
    except (ImportError, AttributeError) as error:
        raise ValueError(f"cannot import {text}: {error}") from None
    finally:
        sys.path.remove("")
    return found() if isinstance(found, type) and issubclass(found, Cell) else found
