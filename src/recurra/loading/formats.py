"""Tells a file's format from its first bytes, whatever its name, and opens it."""

import os
import stat
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from recurra.loading import archive, safetensors_file
from recurra.loading.dataflow import Dataflow

Content = Mapping[str, Any] | Dataflow  # arrays by name, or a model's graph


class _Format(NamedTuple):
    title: str
    opened: Callable[[str], AbstractContextManager[Content]]
    needs: str | None = None  # an optional package, which only `opened` may import


def _checkpoint(path: str) -> AbstractContextManager[Content]:
    from recurra.loading import checkpoint

    return checkpoint.opened(path)


def _openvino_ir(path: str) -> AbstractContextManager[Content]:
    from recurra.loading import openvino_ir

    return openvino_ir.opened(path)


def _onnx_model(path: str) -> AbstractContextManager[Content]:
    from recurra.loading.onnx import reading

    return reading.opened(path)


_SAFETENSORS = _Format("a safetensors file", safetensors_file.opened)
_NPZ = _Format("a NumPy archive", archive.opened)
_PYTORCH = _Format("a PyTorch checkpoint", _checkpoint, "torch")
_OPENVINO = _Format("an OpenVINO IR", _openvino_ir, "openvino")
_ONNX = _Format("an ONNX model", _onnx_model, "onnx")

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
    return found.opened(path)


def files_of(path: str) -> set[Path]:
    """A model's file, and those beside it that hold its weights."""
    found = _identified(path)
    if found is _ONNX:
        from recurra.loading.onnx.graphs import OnnxModel

        return {Path(path), *OnnxModel(path).external_files()}
    return {Path(path), Path(path).with_suffix(".bin")} if found is _OPENVINO else {Path(path)}


def _identified(path: str) -> _Format:
    if not stat.S_ISREG(mode := os.stat(path).st_mode):  # opening a pipe could wait for ever
        raise ValueError(f"it is {'a folder' if stat.S_ISDIR(mode) else 'not a regular file'}")
    with open(path, "rb") as file:
        head = file.read(64)
    if head[4:9] == b"\0\0\0\0{":
        return _SAFETENSORS
    if head.startswith(b"PK"):
        return _PYTORCH if archive.is_checkpoint(path) else _NPZ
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
