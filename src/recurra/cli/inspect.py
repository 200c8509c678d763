"""`recurra inspect`: a file's recurrent layers, and whether an ONNX model gains from Recurra."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Column, Table

from recurra.base.limits import MAX_THREADS
from recurra.base.timing import in_turns
from recurra.cli.benchmark.report import duration
from recurra.cli.common import contents
from recurra.cli.common.nets import SHAPE_HELP, pairs
from recurra.cli.common.output import JsonFlag


def inspect(
    model: Annotated[Path, typer.Argument(metavar="FILE", exists=True)],
    shape: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=SIZES", help=SHAPE_HELP),
    ] = None,
    value: Annotated[
        list[str] | None,
        typer.Option(
            metavar="INPUT=NUMBER|FILE.npy",
            show_default="random reals, and integers of 1",
            help="What an input holds.",
        ),
    ] = None,
    threads: Annotated[
        int | None, typer.Option(min=1, max=MAX_THREADS, show_default="ONNX Runtime's")
    ] = None,
    weight_dtype: Annotated[str | None, typer.Option(help="float16, bfloat16 or int8.")] = None,
    seconds: Annotated[float, typer.Option(min=0, max=3600, help="Spent timing each.")] = 1.0,
    as_json: JsonFlag = False,
) -> None:
    """Show a file's recurrent layers. Time an ONNX model with and without Recurra."""
    if not contents.is_onnx(model):
        if shape or value:
            raise ValueError(f"--shape and --value are for ONNX models, and {model} is none")
        return contents.describe(model, weight_dtype, as_json)
    from recurra.onnx.runtime import feeds, trial

    subject = trial.Trial(model, threads or 0, weight_dtype)
    facts: dict[str, Any] = {"nodes": subject.nodes()}
    console = Console(markup=False, highlight=False, emoji=False, quiet=as_json)
    _print_nodes(console, facts["nodes"])
    shapes, values = pairs("--shape", shape), pairs("--value", value)
    try:
        feed = feeds.made(subject.ours.get_inputs(), shapes, values, subject.length_inputs())
    except (ValueError, TypeError) as error:
        if facts["nodes"] or shapes or values:
            raise
        console.print(f"It was not run: {error}", soft_wrap=True)
    else:
        facts |= subject.compared(feed)
        facts["seconds"] = in_turns(subject.runs(feed), seconds)
        _print_run(console, facts)
    if as_json:
        print(json.dumps(facts, indent=2))


def _table(*headers: str) -> Table:
    return Table(*(Column(header, overflow="fold") for header in headers), box=None, pad_edge=False)


def _print_nodes(console: Console, nodes: list[dict[str, Any]]) -> None:
    if not nodes:
        console.print("The model has no RNN, GRU or LSTM node.")
    for node in nodes:
        sizes = " -> ".join(str(node[size] or "?") for size in ("input_size", "hidden_size"))
        options = [f"{name}={value}" for name, value in node["attributes"].items()]
        verdict = "taken" if node["taken"] else f"left, as {node['reason']}"
        console.print(f"{node['op_type']} {node['name']!r}", style="bold", soft_wrap=True)
        facts = [sizes, *options, "inputs " + " ".join(node["inputs"])]
        console.print(f"  {', '.join(facts)}\n  {verdict}", soft_wrap=True)


def _print_run(console: Console, facts: dict[str, Any]) -> None:
    times, summary = facts["seconds"], Table.grid(Column(style="bold"), "", padding=(0, 2))
    if facts["ran"]:
        table = _table("Ran", "X", "Calls", "Share")
        for node in facts["ran"]:
            table.add_row(
                repr(node["name"]), str(node["x"]), str(node["calls"]), f"{node['share']:.0%}"
            )
        console.print("", table)
    rows = {
        "Inputs": ", ".join(f"{name!r} {shape}" for name, shape in facts["inputs"].items()),
        "Threads": str(facts["threads"]),
    }
    if whole := facts["whole"]:
        rows["Whole model"] = "compiled" if whole["taken"] else f"left, as {whole['reason']}"
    if "stock" in times:
        rows["Recurrent nodes"] = f"{facts['share']:.0%} of ONNX Runtime's time"
        rows["ONNX Runtime"] = duration(times["stock"])
        ratio = times["stock"] / times["recurra"]
        rows["With Recurra"] = f"{duration(times['recurra'])}, {ratio:.2f}x as fast"
        rows["Largest difference"] = (
            f"{facts['difference']:.1e}, in outputs of up to {facts['magnitude']:.3g}"
        )
    else:
        rows["ONNX Runtime"] = f"cannot run it: {facts['stock_error']}"
        rows["With Recurra"] = duration(times["recurra"])
    for row in rows.items():
        summary.add_row(*row)
    console.print("", summary)
