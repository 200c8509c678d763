"""`recurra gpu-check`: checks and times the CUDA kernels, and records where "auto" takes them."""

import importlib.util
from typing import Annotated

import typer

from recurra.base.threads import get_num_threads

_MOST_PROCESSES = 6  # unless more are asked for: each holds a CUDA context


def gpu_check(
    full: Annotated[bool, typer.Option("--full", help="More cells and more sizes.")] = False,
    only: Annotated[str, typer.Option(help="Run only the cases whose names hold this text.")] = "",
    minutes: Annotated[
        float | None,
        typer.Option(min=0, max=1440, help="The limit for the run.", show_default="3; 8 if full"),
    ] = None,
    processes: Annotated[
        int | None,
        typer.Option(min=1, max=64, help="Workers.", show_default="one a core, up to 6"),
    ] = None,
) -> None:
    """Check the CUDA kernels on this GPU, race them against cuDNN, and record the results."""
    if minutes != minutes:
        raise ValueError("--minutes must be a number, got nan")
    if not importlib.util.find_spec("torch"):
        raise ImportError("gpu-check needs PyTorch: install Recurra's `torch` and `cuda` extras")
    from recurra.cli.gpu_check import run
    from recurra.cli.gpu_check.machine import Machine

    cases = run.chosen([part.cases(full) for part in run.PARTS.values()], only)
    title = run.title()
    seconds = 60 * ((8 if full else 3) if minutes is None else minutes)
    rows = run.outcomes(
        cases, Machine, processes or min(get_num_threads(), _MOST_PROCESSES), seconds
    )
    print(run.text(title, rows))
    print(run.update_record(rows, whole=not only))
    raise typer.Exit(run.exit_code(rows))
