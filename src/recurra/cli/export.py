"""`recurra export`: a net as a C library."""

from pathlib import Path
from typing import Annotated

import typer

from recurra.cli.common.nets import CellOption, Options, Prefix, Source, opened
from recurra.cli.common.output import plain_errors
from recurra.export import c_library, targets
from recurra.export.interface import identifier

_TRIPLES = ", ".join(targets.TRIPLES)
_LEVELS = "; ".join(f"{name}: {', '.join(targets.levels(name))}" for name in targets.USUAL_LEVELS)


def export(
    source: Source,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="DIR", help="The folder to write to.")
    ],
    target: Annotated[
        str | None, typer.Option(metavar="TRIPLE", help=f"{_TRIPLES}. By default this machine.")
    ] = None,
    isa: Annotated[str | None, typer.Option(help=f"The CPU level. {_LEVELS}.")] = None,
    name: Annotated[
        str | None, typer.Option(help="Starts file names and C names. By default the file's own.")
    ] = None,
    prefix: Prefix = None,
    cell: CellOption = None,
    options: Options = None,
) -> None:
    """Write a net as an object file with its weights, a C header and an example."""
    with plain_errors():
        machine = targets.machine(target, isa)
        name = identifier(Path(source).stem) if name is None else name
        net = opened(source, prefix, cell, options)
        files = c_library(net, output, name=name, target=target, isa=isa)
    for path in files:
        print(f"{path} ({path.stat().st_size:,} bytes)")
    level = machine.isa
    others = ", ".join(other for other in targets.levels(level.architecture) if other != level.name)
    print(f"For {machine.target.triple} with {level.name}; --isa also takes {others}.")
    if net.spec.direction != "forward":
        print(f"There is no {name}_step: a reverse pass needs the whole sequence.")
