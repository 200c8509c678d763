"""The `recurra` command."""

import typer

from recurra.cli.bench import bench
from recurra.cli.common.output import plain_errors
from recurra.cli.convert import convert
from recurra.cli.export import export
from recurra.cli.gpu_check import gpu_check
from recurra.cli.info import info
from recurra.cli.inspect import inspect
from recurra.cli.precision import precision
from recurra.cli.run import run
from recurra.cli.show import show

app = typer.Typer(
    help="Recurra compiles recurrent layers to machine code.",
    add_completion=False,
    no_args_is_help=True,
)
for command in (info, bench, run, convert, precision, inspect, export, show, gpu_check):
    app.command()(plain_errors()(command))
