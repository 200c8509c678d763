"""The tensors of a PyTorch file, at any depth of its dicts and lists, under dotted names."""

import contextlib
import pickle
import re
import zipfile
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from recurra.base.limits import require_memory
from recurra.base.threads import fork_safe_lock

MAX_ENTRIES = 1 << 20
MAX_DEPTH = 16
# Plain data that training scripts keep beside their weights, and that PyTorch would refuse.
_SKIPPED = [
    *("argparse.Namespace", "types.SimpleNamespace", "datetime.datetime", "datetime.timedelta"),
    *(f"pathlib{m}.{system}Path" for m in ("", "._local") for system in ("Posix", "Windows")),
    *(f"numpy.{m}.multiarray.{f}" for m in ("core", "_core") for f in ("scalar", "_reconstruct")),
    *("numpy.dtype", "numpy.ndarray"),
]
_loading = fork_safe_lock()  # what PyTorch allows is one list for the whole process


class _Skipped:
    def __init__(self, *_: Any) -> None:
        """Takes any arguments, and keeps none."""

    def __setstate__(self, _: Any) -> None:
        """Likewise."""


class _SkippedArray(_Skipped):
    """A NumPy array, which may be a weight of the model."""


_STAND_INS: list[Any] = [
    (_SkippedArray if name.endswith("_reconstruct") else _Skipped, name) for name in _SKIPPED
]


@contextlib.contextmanager
def opened(path: str) -> Iterator[Mapping[str, Any]]:
    yield _Tensors(_loaded(path))


def _loaded(path: str) -> Any:
    mapped = _can_be_mapped(path)
    try:
        with _loading, torch.serialization.safe_globals(_STAND_INS):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)
    except Exception as error:  # whatever a damaged pickle leads to
        needed = re.search(r"GLOBAL (\S+)", str(error))
        if needed and isinstance(error, pickle.UnpicklingError):
            cause = f"it holds more than weights, and would have to run {needed[1]!r}"
        elif "TorchScript" in str(error):
            cause = "it is a TorchScript program"
        else:
            detail = str(error).rpartition("WeightsUnpickler error:")[2].strip().partition("\n")[0]
            raise ValueError(f"it is a truncated or damaged PyTorch file: {detail}") from None
        raise ValueError(f"{cause}; save the model's state_dict() instead") from None


def _can_be_mapped(path: str) -> bool:
    """Whether `mmap=True` is safe. On a re-zipped file PyTorch would map compressed bytes."""
    with open(path, "rb") as file:
        if file.read(2) != b"PK":  # from before PyTorch 1.6
            return False
        members = zipfile.ZipFile(file).infolist()
    if all(member.compress_type == zipfile.ZIP_STORED for member in members):
        return True
    require_memory("the unpacked checkpoint", sum(member.file_size for member in members))
    return False


class _Tensors(Mapping[str, Any]):
    def __init__(self, root: Any) -> None:
        self._tensors: dict[str, torch.Tensor] = {}
        self.unread: list[str] = []  # the names of the NumPy arrays
        pending = [("", root, 0)]
        for name, value, depth in pending:  # it grows meanwhile
            if isinstance(value, torch.Tensor):
                self._tensors[name[:-1]] = value
            elif isinstance(value, _SkippedArray):
                self.unread.append(name[:-1])
            elif isinstance(value, dict | list | tuple) and depth < MAX_DEPTH:
                items = value.items() if isinstance(value, dict) else enumerate(value)
                pending += (
                    (f"{name}{key}.", item, depth + 1)
                    for key, item in items
                    if isinstance(key, str | int)
                    and isinstance(item, torch.Tensor | _SkippedArray | dict | list | tuple)
                )
            if len(pending) > MAX_ENTRIES:
                raise ValueError(f"it has over {MAX_ENTRIES:,} tensors, dicts and lists")

    def __getitem__(self, name: str) -> torch.Tensor:
        tensor = self._tensors[name]
        if not tensor.is_floating_point() or tensor.layout != torch.strided or tensor.is_meta:
            raise ValueError(
                f"{name!r} is a {tensor.layout} tensor of {tensor.dtype} on {tensor.device}; "
                "expected dense floating-point data"
            )
        # A tensor with a stride of 0 can declare any size.
        require_memory(f"{name!r}, of shape {tuple(tensor.shape)},", 4 * tensor.numel())
        return tensor

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)
