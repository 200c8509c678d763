"""`recurra convert`: a net from any file that `recurra.load` reads, written in another format."""

import io
from pathlib import Path
from typing import Annotated

import numpy as np
import safetensors.numpy
import typer
from rich.filesize import decimal

from recurra import weights
from recurra.cli.common import nets
from recurra.cli.common.output import npz_bytes
from recurra.net.net import Net
from recurra.storage.atomic import check_targets, write_files

_FOR_ONNX = "For an .onnx file"


def convert(
    source: nets.Source,
    target: Annotated[
        Path, typer.Argument(metavar="OUT", help="A .safetensors, .onnx, .npz or .pt to write.")
    ],
    system: Annotated[
        str | None,
        typer.Option(
            help=f"Write bare arrays as this system has them: {', '.join(weights.SYSTEMS)}.",
            show_default="pytorch for .npz and .pt",
        ),
    ] = None,
    with_lengths: Annotated[
        bool, typer.Option("--with-lengths", help="Take lengths.", rich_help_panel=_FOR_ONNX)
    ] = False,
    with_state: Annotated[
        bool, typer.Option("--with-state", help="Take and give states.", rich_help_panel=_FOR_ONNX)
    ] = False,
    prefix: nets.Prefix = None,
    cell: nets.CellOption = None,
    weight_dtype: nets.WeightDtype = None,
    options: nets.Options = None,
) -> None:
    """Write a net as a Recurra file, as an ONNX model, or as another system's arrays."""
    suffix = target.suffix.lower()
    if suffix not in (".safetensors", ".onnx", ".npz", ".pt", ".pth"):
        raise typer.BadParameter("OUT must end in .safetensors, .onnx, .npz or .pt")
    if suffix == ".onnx" and system:
        raise typer.BadParameter("--system is for files of bare arrays, not for .onnx")
    if suffix != ".onnx" and (with_lengths or with_state):
        raise typer.BadParameter("--with-lengths and --with-state are for .onnx")
    net = nets.opened(source, prefix, cell, options, "reference", weight_dtype)  # nothing is run
    check_targets([target], nets.files(source))
    if suffix == ".onnx":
        from recurra.onnx.writing import save

        save(net, target, lengths=with_lengths, state=with_state)
    elif suffix == ".safetensors" and not system:
        net.save(target)
    else:
        write_files([(target, _array_file(net, system or "pytorch", suffix))])
    spec = net.spec
    typer.echo(
        f"wrote {spec.num_layers} x {spec.direction} {spec.cell!r} {spec.input_size} -> "
        f"{spec.hidden_size} to {target} ({decimal(target.stat().st_size)})"
    )


def _array_file(net: Net, system: str, suffix: str) -> bytes:
    exported = weights.exported(net.spec, net.weights, system)
    arrays = {name: np.array(array, order="C") for name, array in exported.items()}
    if suffix == ".npz":
        return npz_bytes(arrays)
    if suffix == ".safetensors":
        return safetensors.numpy.save(arrays)
    import torch

    tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    torch.save(tensors, file := io.BytesIO())
    return file.getvalue()
