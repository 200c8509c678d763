"""What every command's output shares."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else.")]


@contextmanager
def plain_errors() -> Iterator[None]:
    """The library's refusals name their cause, so they need no traceback."""
    try:
        yield
    except (ValueError, TypeError, MemoryError, RuntimeError, OSError, ImportError) as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(1) from error
