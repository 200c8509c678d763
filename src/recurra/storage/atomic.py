"""Writes files so that none is lost: a reader, or a crash, finds the old file or the new one."""

import contextlib
import errno
import itertools
import os
import stat
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

FilePath = str | os.PathLike[str]


def check_targets(targets: Sequence[FilePath], inputs: Collection[FilePath] = ()) -> None:
    """Refuses a path to write to that is read-only, one of `inputs`, or given twice."""
    for target in targets:
        name = os.fsdecode(target)
        if os.path.isdir(target):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), name)
        # A rename needs no right to the file, and the superuser has every right.
        if os.path.isfile(target) and not (
            os.stat(target).st_mode & 0o222 and os.access(target, os.W_OK)
        ):
            raise PermissionError(errno.EACCES, "The file is read-only", name)
        for source in inputs:
            if _same_file(target, source):
                raise ValueError(
                    f"{name} is the same file as the input {os.fsdecode(source)}, "
                    "which would be lost"
                )
    for one, other in itertools.combinations(map(os.fsdecode, targets), 2):
        if _same_file(one, other) and not _same_file(one, os.devnull):
            raise ValueError(f"{one} and {other} are the same file, so one result would be lost")


def write_files(contents: Sequence[tuple[FilePath, bytes]]) -> None:
    """Writes each file beside its path, and renames them only when all are whole on the disk."""
    check_targets([path for path, _ in contents])
    staged = []
    with contextlib.ExitStack() as cleanup:
        for path, content in contents:
            with _naming(path):
                if os.path.exists(path) and not os.path.isfile(path):  # a pipe or a device
                    Path(path).write_bytes(content)
                    continue
                target = Path(os.path.realpath(os.fsdecode(path)))  # a link stays a link
                temporary = target.with_name(f".{target.name[:40]}.{os.urandom(4).hex()}.partial")
                with temporary.open("xb") as file:
                    cleanup.callback(temporary.unlink, missing_ok=True)
                    if target.exists():
                        temporary.chmod(stat.S_IMODE(target.stat().st_mode))
                    file.write(content)
                    file.flush()
                    os.fsync(file.fileno())
                staged.append((path, temporary, target))
        for path, temporary, target in staged:
            with _naming(path):
                temporary.replace(target)


def _same_file(one: FilePath, other: FilePath) -> bool:
    if os.path.exists(one) != os.path.exists(other):
        return False
    if os.path.exists(one):
        return os.path.samefile(one, other)
    return os.path.realpath(one) == os.path.realpath(other)


@contextlib.contextmanager
def _naming(path: FilePath) -> Iterator[None]:
    """Makes an error name the user's path, not the temporary file."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
