"""The `recurra` command."""

import typer

from recurra.cli.bench import bench
from recurra.cli.info import info

app = typer.Typer(
    help="Recurra compiles recurrent layers to machine code.",
    add_completion=False,
    no_args_is_help=True,
)
app.command()(info)
app.command()(bench)
