"""Tells a file's format from its first bytes, whatever its name, and opens it."""

import os
import stat
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

from recurra.loading.archive import is_checkpoint
from recurra.loading.stacks import Layer

Content = Mapping[str, Any] | Sequence[Layer]  # arrays by name, or a graph's recurrent nodes


class _Format(NamedTuple):
    title: str
    module: str  # has the context manager `opened(path)`; imported on first use, with what it needs
    needs: str | None = None


_SAFETENSORS = _Format("a safetensors file", "recurra.storage.tensors")
_NPZ = _Format("a NumPy archive", "recurra.loading.archive")
_PYTORCH = _Format("a PyTorch checkpoint", "recurra.loading.checkpoint", "torch")
_OPENVINO = _Format("an OpenVINO IR", "recurra.loading.openvino_ir", "openvino")
_ONNX = _Format("an ONNX model", "recurra.loading.onnx.reading", "onnx")

_OLD_PYTORCH = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")  # the first number in its pickle
_FOREIGN = {
    b"version https://git-lfs": "it is a Git LFS pointer, not the file itself: run `git lfs pull`",
    b"\x93NUMPY": "it is a .npy file, which holds one array and no names",
    b"\x89HDF": "it is an HDF5 file: read its arrays with h5py, and see recurra.weights.imported",
    b"\x1f\x8b": "it is compressed with gzip: unpack it first",
    b"\x80": "it is a pickle, which cannot be read without running code",
    b"<!DOCTYPE html": "it is a web page, perhaps from a download that failed",
}


def opened(path: str) -> AbstractContextManager[Content]:
    found = _identified(path)
    if found.needs and not find_spec(found.needs):
        raise ImportError(f"{path} is {found.title}: to read it, `pip install {found.needs}`")
    content: AbstractContextManager[Content] = import_module(found.module).opened(path)
    return content


def _identified(path: str) -> _Format:
    if not stat.S_ISREG(mode := os.stat(path).st_mode):  # opening a pipe could wait for ever
        raise ValueError(f"it is {'a folder' if stat.S_ISDIR(mode) else 'not a regular file'}")
    with open(path, "rb") as file:
        head = file.read(64)
    if head[4:9] == b"\0\0\0\0{":
        return _SAFETENSORS
    if head.startswith(b"PK"):
        return _PYTORCH if is_checkpoint(path) else _NPZ
    if head.startswith(b"\x80") and _OLD_PYTORCH in head:
        return _PYTORCH
    if len(head) < 9:
        raise ValueError(f"it is truncated: it has {len(head)} bytes" if head else "it is empty")
    if head.removeprefix(b"\xef\xbb\xbf").lstrip().startswith((b"<?xml", b"<net")):
        return _OPENVINO
    if head[0] == 0x08 and head[1] < 0x40:  # field 1, the IR version
        return _ONNX
    for start, reason in _FOREIGN.items():
        if head.lower().startswith(start.lower()):
            raise ValueError(reason)
    raise ValueError(
        "it is no safetensors, .npz, PyTorch or ONNX file, nor the .xml of an OpenVINO IR: "
        f"it starts with {head[:12]!r}"
    )
