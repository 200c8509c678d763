"""`recurra export`: a net, or a whole ONNX model, as a C library."""

from pathlib import Path
from typing import Annotated

import typer

from recurra.cli.common import contents, nets
from recurra.export import c_library, targets
from recurra.export.interface import identifier
from recurra.export.library import paths
from recurra.storage.atomic import check_targets

_PANEL = "Whole models"
_TRIPLES = ", ".join(targets.PLATFORMS)
_LEVELS = ", ".join({level: None for row in targets.PLATFORMS.values() for level in row.levels})


def export(
    source: nets.Source,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="DIR", help="The folder to write to.")
    ],
    target: Annotated[
        str | None, typer.Option(metavar="TRIPLE", help=f"{_TRIPLES}. By default this machine.")
    ] = None,
    isa: Annotated[
        str | None, typer.Option(help=f"One of the target's CPU levels: {_LEVELS}.")
    ] = None,
    name: Annotated[
        str | None, typer.Option(help="Starts file names and C names. By default the file's own.")
    ] = None,
    prefix: nets.Prefix = None,
    cell: nets.CellOption = None,
    weight_dtype: nets.WeightDtype = None,
    options: nets.Options = None,
    whole: Annotated[
        bool,
        typer.Option("--whole", help="Every operator of an ONNX model.", rich_help_panel=_PANEL),
    ] = False,
    shape: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=SIZES", help=nets.SHAPE_HELP, rich_help_panel=_PANEL),
    ] = None,
    value: Annotated[
        list[str] | None,
        typer.Option(
            metavar="INPUT=NUMBER|FILE.npy",
            help="Fixes an input, which is then no argument.",
            rich_help_panel=_PANEL,
        ),
    ] = None,
    state: Annotated[
        list[str] | None,
        typer.Option(
            metavar="OUTPUT=INPUT",
            help="A state, which each frame hands to the next.",
            rich_help_panel=_PANEL,
        ),
    ] = None,
) -> None:
    """Write a net or a whole model as an object file with its weights, a header and an example."""
    machine = targets.machine(target, isa)
    name = identifier(Path(source).stem) if name is None else name
    if whole and (prefix or cell or options):
        raise ValueError("--prefix, --cell and --set choose a net, so they do not go with --whole")
    if not whole and (shape or value or state):
        raise ValueError("--shape, --value and --state go only with --whole")
    if whole:
        from recurra.cli.common import models  # slow to import

        request = models.Request.of(source, shape, value, state)
        check_targets(paths(output, name, target), request.files)
        files, note = request.exported(output, name, target, isa, weight_dtype)
    else:
        try:
            net = nets.opened(source, prefix, cell, options, weight_dtype=weight_dtype)
        except ValueError as error:
            if source.is_file() and contents.is_onnx(source):
                raise ValueError(f"{error}\nTo export all of the model, add --whole.") from error
            raise
        check_targets(paths(output, name, target), nets.files(source))
        files = c_library(net, output, name=name, target=target, isa=isa)
        has_step = net.spec.direction == "forward"
        note = (
            "" if has_step else f"There is no {name}_step: a reverse pass needs the whole sequence."
        )
    for path in files:
        print(f"{path} ({path.stat().st_size:,} bytes)")
    level = machine.isa.name
    others = ", ".join(other for other in targets.platform(target).levels if other != level)
    choices = f"; --isa also takes {others}" if others else ""
    print(f"For {machine.target.triple} with {level}{choices}.")
    if note:
        print(note)
