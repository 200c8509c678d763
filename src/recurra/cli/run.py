"""`recurra run`: a net on the data in a .npy file."""

from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from recurra.base.threads import set_num_threads
from recurra.cli.common import calls, nets
from recurra.cli.common.output import plain_errors
from recurra.loading import archive
from recurra.stack.schedule import Array
from recurra.storage.atomic import replacing


def run(
    source: nets.Source,
    x: calls.Input,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A .npy for y.", show_default="print it")
    ] = None,
    state_out: Annotated[Path | None, typer.Option(help="A .npz for the final state.")] = None,
    backend: Annotated[str, typer.Option(help="As for recurra.Net.")] = "auto",
    prefix: nets.Prefix = None,
    cell: nets.CellOption = None,
    options: nets.Options = None,
    state: calls.StateFile = None,
    lengths: calls.Lengths = None,
    reset: calls.Reset = None,
    inputs: calls.Inputs = None,
    threads: calls.Threads = None,
) -> None:
    """Run a net on the data in a .npy file."""
    with plain_errors():
        if threads:
            set_num_threads(threads)
        net = nets.opened(source, prefix, cell, options, backend)
        y, final = net(**calls.arguments(net.spec, x, state, lengths, reset, inputs))
        if output:
            with replacing(output) as file:
                np.save(file, _storable(y))
        if state_out:
            names = (each.name for each in net.spec.states)
            archive.write(state_out, dict(zip(names, map(_storable, final), strict=True)))
    if output:
        typer.echo(f"wrote y of shape {y.shape} to {output}", err=True)
    else:
        typer.echo(f"y has shape {y.shape}", err=True)
        typer.echo(_storable(y))


def _storable(array: Array) -> Array:
    """A .npy file has no bfloat16."""
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array
