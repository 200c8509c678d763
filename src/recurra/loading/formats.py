"""Tells a file's format from its first bytes, whatever its name, and opens it."""

import importlib
import os
import stat
from collections.abc import Mapping
from contextlib import AbstractContextManager
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from recurra.loading import unread, zips
from recurra.loading.dataflow import Dataflow
from recurra.loading.keras.layers import Model

Content = Mapping[str, Any] | Dataflow | Model  # arrays by name, a graph, or Keras's layers


class Format(NamedTuple):
    title: str
    module: str  # within this package. It is imported only for a file of this format
    needs: str | None = None  # an optional package
    function: str = "opened"


_SAFETENSORS = Format("a safetensors file", "safetensors_file")
_NPZ = Format("a NumPy archive", "archive")
_PYTORCH = Format("a PyTorch checkpoint", "pytorch.checkpoint")
_TORCHSCRIPT = Format("a TorchScript archive", "pytorch.checkpoint")
_AGENT = Format("a Stable-Baselines3 agent", "pytorch.checkpoint", function="opened_policy")
_JSON = Format("a JSON file", "json_file")
_KERAS = Format("a Keras model", "keras.files", "h5py", "opened_zip")
_HDF5 = Format("an HDF5 file", "keras.files", "h5py")
_OPENVINO = Format("an OpenVINO IR", "openvino_ir", "openvino")
ONNX = Format("an ONNX model", "onnx.reading", "onnx")

_OLD_PYTORCH = 0x1950A86A20F9469CFC6C  # its first pickle: as bytes, or before protocol 2 as text
_BEFORE_TEXT = b"\xef\xbb\xbf\xff\xfe\0 \t\r\n"  # byte order marks, UTF-16's zeros, and space


def opened(path: str) -> AbstractContextManager[Content]:
    found = identified(path)
    if found.needs and not find_spec(found.needs):
        raise ImportError(f"{path} is {found.title}: to read it, `pip install {found.needs}`")
    module = importlib.import_module(f"recurra.loading.{found.module}")
    content: AbstractContextManager[Content] = getattr(module, found.function)(path)
    return content


def files_of(path: str) -> set[Path]:
    """A model's file, and those beside it that hold its weights."""
    found = identified(path)
    if found is ONNX:
        from recurra.loading.onnx.graphs import OnnxModel

        return {Path(path), *OnnxModel(path).external_files()}
    return {Path(path), Path(path).with_suffix(".bin")} if found is _OPENVINO else {Path(path)}


def identified(path: str) -> Format:
    """Raises ValueError for a file that is not read, saying what it is if that is known."""
    if stat.S_ISDIR(mode := os.stat(path).st_mode):
        raise ValueError(unread.of_folder(path))
    if not stat.S_ISREG(mode):  # opening a pipe could wait for ever
        raise ValueError("it is not a regular file")
    with open(path, "rb") as file:
        head = file.read(512)
    if head[4:9] == b"\0\0\0\0{":
        return _SAFETENSORS
    if head.startswith(b"PK"):
        return _zipped(path)
    if _OLD_PYTORCH.to_bytes(10, "little") in head[:32] or head.startswith(b"L%d" % _OLD_PYTORCH):
        return _PYTORCH
    if head.startswith(b"\x89HDF"):
        return _HDF5
    if len(head) < 9 and not head.startswith(b"{"):
        raise ValueError(f"it is truncated: it has {len(head)} bytes" if head else "it is empty")
    if reason := unread.of_start(head, path):
        raise ValueError(reason)
    if (text := head.lstrip(_BEFORE_TEXT)).startswith((b"<?xml", b"<net")):
        return _OPENVINO
    if text.startswith(b"{"):
        return _JSON
    # Field 1, the IR version, comes first by custom only.
    if (head[0] == 0x08 and head[1] < 0x40) or path.endswith(".onnx"):
        return ONNX
    raise ValueError(
        "it is no safetensors, .npz, PyTorch, Keras, JSON or ONNX file, nor the .xml of an "
        f"OpenVINO IR: it starts with {head[:12]!r}"
    )


def _zipped(path: str) -> Format:
    with zips.opened(path) as archive:
        members = archive.namelist()
    names = {member.rpartition("/")[2] for member in members}
    if reason := unread.of_zip(members):
        raise ValueError(reason)
    if "data.pkl" in names:
        return _TORCHSCRIPT if "constants.pkl" in names else _PYTORCH
    if "policy.pth" in members:
        return _AGENT
    return _KERAS if "model.weights.h5" in members else _NPZ
