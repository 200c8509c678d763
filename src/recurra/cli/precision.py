"""`recurra precision`: each weight precision's error, size and speed on the user's data."""

import dataclasses
import json
from typing import Annotated

import typer

from recurra.base.threads import set_num_threads
from recurra.cli.common import calls, nets
from recurra.cli.common.output import JsonFlag
from recurra.precision import compare


def precision(
    source: nets.Source,
    x: calls.Input,
    seconds: Annotated[
        float, typer.Option(min=0, max=3600, help="Spent timing each precision.")
    ] = 0.3,
    as_json: JsonFlag = False,
    prefix: nets.Prefix = None,
    cell: nets.CellOption = None,
    options: nets.Options = None,
    state: calls.StateFile = None,
    lengths: calls.Lengths = None,
    reset: calls.Reset = None,
    inputs: calls.Inputs = None,
    threads: calls.Threads = None,
) -> None:
    """Show what float16, bfloat16 and int8 weights cost and gain on your data."""
    if threads:
        set_num_threads(threads)
    net = nets.opened(source, prefix, cell, options)
    arguments = calls.arguments(net.spec, x, state, lengths, reset, inputs)
    comparison = compare(net, **arguments, seconds=seconds)
    typer.echo(json.dumps(dataclasses.asdict(comparison), indent=2) if as_json else comparison)
