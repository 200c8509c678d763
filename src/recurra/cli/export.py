"""`recurra export`: a net as a C library."""

from pathlib import Path
from typing import Annotated

import typer

from recurra.cli.common import nets
from recurra.export import c_library, targets
from recurra.export.interface import identifier
from recurra.export.library import paths
from recurra.storage.atomic import check_targets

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
) -> None:
    """Write a net as an object file with its weights, a C header and an example."""
    machine = targets.machine(target, isa)
    name = identifier(Path(source).stem) if name is None else name
    net = nets.opened(source, prefix, cell, options, weight_dtype=weight_dtype)
    check_targets(paths(output, name, target), nets.files(source))
    files = c_library(net, output, name=name, target=target, isa=isa)
    for path in files:
        print(f"{path} ({path.stat().st_size:,} bytes)")
    level = machine.isa.name
    others = ", ".join(other for other in targets.platform(target).levels if other != level)
    choices = f"; --isa also takes {others}" if others else ""
    print(f"For {machine.target.triple} with {level}{choices}.")
    if net.spec.direction != "forward":
        print(f"There is no {name}_step: a reverse pass needs the whole sequence.")
