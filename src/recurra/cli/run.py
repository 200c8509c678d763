"""`recurra run`: a net on the data in a .npy file."""

from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from recurra.base.threads import set_num_threads
from recurra.cli.common import calls, nets
from recurra.cli.common.output import npy_bytes, npz_bytes
from recurra.stack.schedule import Array
from recurra.storage.atomic import check_targets, write_files

_FORMATS = (  # endings that promise a format; any other, or none, is the user's own business
    *(".npy", ".npz", ".csv", ".tsv", ".txt", ".json", ".jsonl", ".xls", ".xlsx", ".parquet"),
    *(".mat", ".h5", ".hdf5", ".pt", ".pth", ".pkl", ".safetensors", ".onnx", ".wav", ".gz"),
)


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
    weight_dtype: nets.WeightDtype = None,
    options: nets.Options = None,
    state: calls.StateFile = None,
    lengths: calls.Lengths = None,
    reset: calls.Reset = None,
    inputs: calls.Inputs = None,
    threads: calls.Threads = None,
) -> None:
    """Run a net on the data in a .npy file."""
    _check_suffix("--output", output, ".npy")
    _check_suffix("--state-out", state_out, ".npz")
    if threads:
        set_num_threads(threads)
    net = nets.opened(source, prefix, cell, options, backend, weight_dtype)
    read = [*nets.files(source), x, lengths, reset, *nets.pairs("--input", inputs).values()]
    check_targets([*filter(None, [output, state_out])], [*filter(None, read)])
    if output and state:  # --state-out may be --state: that carries a stream from run to run
        check_targets([output], [state])
    y, final = net(**calls.arguments(net.spec, x, state, lengths, reset, inputs))
    if isinstance(y, tuple):  # several outputs go side by side
        y = np.concatenate(y, -1)
    results = [(output, npy_bytes(_storable(y)))] if output else []
    if state_out:
        names = (each.name for each in net.spec.states)
        results.append((state_out, npz_bytes(dict(zip(names, map(_storable, final), strict=True)))))
    write_files(results)
    if output:
        typer.echo(f"wrote y of shape {y.shape} to {output}", err=True)
    else:
        typer.echo(f"y has shape {y.shape}", err=True)
        typer.echo(_storable(y))


def _check_suffix(flag: str, path: Path | None, written: str) -> None:
    if path and (suffix := path.suffix.lower()) in _FORMATS and suffix != written:
        raise ValueError(
            f"{flag} writes only NumPy's {written} format, not {suffix}: "
            f"name the file {path.with_suffix(written)}"
        )


def _storable(array: Array) -> Array:
    """A .npy file has no bfloat16."""
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array
