"""`recurra bench`: Recurra against the peers that are installed."""

import json
from collections.abc import Iterator
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import Progress

from recurra.backends.cpu.peak import measure_peak
from recurra.base.limits import checked_choice
from recurra.base.system import system
from recurra.base.threads import get_num_threads, set_num_threads
from recurra.cli.benchmark.contenders import PEERS, installed_peers, ours
from recurra.cli.benchmark.measure import measure
from recurra.cli.benchmark.report import Report
from recurra.cli.benchmark.workloads import SUITES, CellName, Task, Workload
from recurra.cli.common.output import JsonFlag
from recurra.cli.info import machine


def _shape(*flags: str, **settings: Any) -> Any:
    return typer.Option(*flags, rich_help_panel="One shape, in place of suites", **settings)


def bench(
    suites: Annotated[list[str] | None, typer.Argument(help=", ".join(SUITES))] = None,
    cell: Annotated[CellName | None, _shape(show_default="lstm")] = None,
    input_size: Annotated[int | None, _shape(min=1, show_default="the hidden size")] = None,
    hidden_size: Annotated[int | None, _shape(min=1, show_default="128")] = None,
    layers: Annotated[int | None, _shape(min=1, show_default="1")] = None,
    steps: Annotated[int | None, _shape(min=1, show_default="100; 1 for a stream")] = None,
    batch: Annotated[int | None, _shape(min=1, show_default="1")] = None,
    task: Annotated[Task | None, _shape(show_default="infer")] = None,
    bidirectional: Annotated[bool, _shape("--bidirectional")] = False,
    ragged: Annotated[bool, _shape("--ragged", help="Rows of different lengths.")] = False,
    weight_dtype: Annotated[str | None, _shape(help="float16, bfloat16 or int8.")] = None,
    threads: Annotated[int, typer.Option(min=1, help="For every contender.")] = 1,
    peers: Annotated[
        str | None,
        typer.Option(
            help=f"A comma-separated list of {', '.join(PEERS)}; or none.",
            show_default="all that are installed",
        ),
    ] = None,
    seconds: Annotated[
        float, typer.Option(min=0, max=3600, help="Spent timing each contender on each workload.")
    ] = 0.3,
    as_json: JsonFlag = False,
) -> None:
    """Time named suites, or one shape, against the installed peers. Results are checked first."""
    shape = cell, input_size, hidden_size, layers, steps, batch, task, bidirectional, ragged
    if suites and (any(shape) or weight_dtype):
        raise typer.BadParameter("give either suites or the options of one shape, not both")
    for name in suites or ():
        checked_choice("a suite", name, tuple(SUITES))
    one = Workload(
        name="",
        cell=cell or CellName.LSTM,
        input_size=input_size or hidden_size or 128,
        hidden_size=hidden_size or 128,
        steps=steps or (1 if task is Task.STREAM else 100),
        batch=batch or 1,
        layers=layers or 1,
        bidirectional=bidirectional,
        ragged=ragged,
        task=task or Task.INFER,
        weight_dtype=weight_dtype,
    )
    plan = {name: SUITES[name] for name in suites} if suites else {str(one.task): [one]}
    for workloads in plan.values():
        ours(workloads[0])  # refuses now what would fail after minutes of other suites
    _run(plan, _chosen_peers(peers), threads, seconds, as_json)


def _chosen_peers(listed: str | None) -> list[str]:
    if listed is None:
        return list(installed_peers())
    names = [] if listed == "none" else list(dict.fromkeys(listed.split(",")))
    for name in names:
        checked_choice("a peer", name, tuple(PEERS))
        if not PEERS[name].installed:
            raise ValueError(f"the peer {name} needs {' and '.join(PEERS[name].needs)} installed")
    return names


def _confine(threads: int) -> None:
    """JAX has no setting for its threads, so the process gives up its other cores."""
    if threads > (cores := get_num_threads()):
        raise ValueError(f"--threads is {threads}, but this process may use {cores} core(s)")
    set_num_threads(threads)
    system.confine(threads)


def _run(
    plan: dict[str, list[Workload]], peers: list[str], threads: int, seconds: float, as_json: bool
) -> None:
    _confine(threads)
    facts, peak = machine(), measure_peak() * threads
    reports = _reports(plan, peers, threads, seconds)
    if as_json:
        suites = [report.as_json() for report in reports]
        print(json.dumps({"machine": facts, "peak_flops": peak, "suites": suites}, indent=2))
        return
    console = Console(highlight=False)
    console.print(f"{facts['cpu']}, {facts['isa']}, {threads} thread(s): {peak / 1e9:.0f} GFLOP/s")
    for report in reports:
        console.print("", report.as_table())
        for result in report.results:
            for name, reason in result.left_out.items():
                console.out(f"{name} was left out of {result.workload.shape}: {reason}")


def _reports(
    plan: dict[str, list[Workload]], peers: list[str], threads: int, seconds: float
) -> Iterator[Report]:
    console = Console(stderr=True)
    for suite, workloads in plan.items():
        report = Report(suite, [])
        # Drawn only between workloads: a thread that redrew it would disturb the timings.
        with Progress(
            console=console, auto_refresh=False, transient=True, disable=not console.is_terminal
        ) as progress:
            bar = progress.add_task(suite, total=len(workloads))
            for done, workload in enumerate(workloads):
                label = f"{suite}: {workload.shape}"
                progress.update(bar, description=label, completed=done, refresh=True)
                report.results.append(measure(workload, peers, threads, seconds))
        yield report
