"""What every command's output shares: the JSON flag, plain errors, and array files."""

import io
import sys
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated

import numpy as np
import typer

from recurra.stack.schedule import Array

JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else.")]


@contextmanager
def plain_errors() -> Iterator[None]:
    """Prints a refusal or a failed write as one line. They name their cause, so no traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a path may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        yield
        print(end="", flush=True)
    except (typer.Exit, BrokenPipeError):  # Typer ends quietly on these
        raise
    except (ValueError, TypeError, MemoryError, RuntimeError, OSError, ImportError) as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(1) from error


def npy_bytes(array: Array) -> bytes:
    """Given a real file, NumPy writes through C's stdio and misses an error in the last block."""
    np.save(file := io.BytesIO(), array, allow_pickle=False)
    return file.getvalue()


def npz_bytes(arrays: Mapping[str, Array]) -> bytes:
    """As `numpy.savez`, but for any names: there, "file" is taken."""
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, array in arrays.items():
            archive.writestr(zipfile.ZipInfo(f"{name}.npy"), npy_bytes(array))
    return file.getvalue()
