"""Turns the errors of other libraries' parsers into refusals that name their cause."""

import contextlib
from collections.abc import Iterator

_LONGEST_DETAIL = 500  # characters; an error may quote the file


class Refusal(ValueError):
    """The file may well be sound, but is past a limit or uses a feature that is not read."""


@contextlib.contextmanager
def blaming(what: str) -> Iterator[None]:
    """On damaged data, zipfile, zlib, h5py and NumPy raise errors of a dozen types."""
    try:
        yield
    except (MemoryError, Refusal):
        raise
    except Exception as error:
        raise ValueError(f"{what}: {str(error)[:_LONGEST_DETAIL]}") from None
