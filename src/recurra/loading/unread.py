"""Names the formats that are known and not read, each with the way forward."""

import os
from collections.abc import Collection, Mapping
from typing import Any

_VIA_ONNX = "load the model that it was converted from, or convert it to ONNX"
_TENSORFLOW = "save the model from Keras as .keras or .h5, or convert it to ONNX with tf2onnx"
_STATE_DICT = "load it in PyTorch, and save the model's state_dict() with torch.save"
_SAVED_MODEL = f"it is a TensorFlow SavedModel, which Recurra does not read: {_TENSORFLOW}"

_SIGNATURES = {  # by their offset and bytes
    (0, b"version https://git-lfs"): (
        "it is a Git LFS pointer, not the file itself: run `git lfs pull`"
    ),
    (0, b"<!doctype html"): "it is a web page, perhaps from a download that failed",
    (0, b"\x93NUMPY"): "it is a .npy file, which holds one array and no names",
    (4, b"TFL3"): (
        "it is a TensorFlow Lite (TFLite, LiteRT) model, which Recurra does not read: "
        f"{_VIA_ONNX} with `python -m tf2onnx.convert --tflite`"
    ),
    (4, b"ET12"): f"it is an ExecuTorch program, which Recurra does not read: {_VIA_ONNX}",
    (4, b"ORTM"): "it is in ONNX Runtime's .ort format: load the .onnx file that it was made from",
    (0, b"GGUF"): f"it is a GGUF file, which Recurra does not read: {_VIA_ONNX}",
    (0, b"\x08\x01\x12"): _SAVED_MODEL,  # an ONNX model starts alike, but with 3 or more
    (0, b"\x1f\x8b"): "it is compressed with gzip: unpack it first",
    (0, b"BZh"): "it is compressed with bzip2: unpack it first",
    (0, b"\xfd7zXZ"): "it is compressed with xz: unpack it first",
    (0, b"\x28\xb5\x2f\xfd"): "it is compressed with Zstandard: unpack it first",
    (
        257,
        b"ustar",
    ): "it is a tar archive, as a .nemo file is: unpack it, and load the model inside",
    (0, b"\x80"): (
        "it is a pickle, but not one that torch.save wrote: if you trust it, unpickle it and "
        "pass its arrays to recurra.from_state_dict"
    ),
}
_SUFFIXES = {  # of formats with no signature
    ".mlmodel": f"it is a Core ML model, which Recurra does not read: {_VIA_ONNX}",
    ".index": f"it is a TensorFlow checkpoint, which Recurra does not read: {_TENSORFLOW}",
}
_EXPORTED = f"it is a .pt2 archive from torch.export, which Recurra does not read: {_STATE_DICT}"
_MEMBERS = {  # of a zip file
    "archive_format": _EXPORTED,
    "serialized_exported_program.json": _EXPORTED,
    "extern_modules": f"it is a torch.package archive, which Recurra does not read: {_STATE_DICT}",
    "model.weights.npz": "it is a .keras file with pickled weights: save it with the defaults",
}
_KEYS = {  # of a JSON object
    ("architecture", "config", "weights"): (
        "it is a Neural Amp Modeler (.nam) file, which Recurra does not read: if the model is an "
        "LSTM, load the .ckpt checkpoint that it was exported from"
    ),
    ("class_name", "config"): (
        "it is a Keras model's configuration, with no weights: load the .keras or .h5 file"
    ),
    ("weightsManifest",): f"it is a TensorFlow.js model, which Recurra does not read: {_VIA_ONNX}",
    ("weight_map",): "it is an index of shards: load the shard that holds the layer",
}


def of_start(head: bytes, path: str) -> str | None:
    for (offset, signature), reason in _SIGNATURES.items():
        if head[offset:].lower().startswith(signature.lower()):
            return reason
    suffix = os.path.splitext(path)[1]
    if suffix == ".pb" and head.startswith(b"\n"):  # field 1, a node
        return f"it is a frozen TensorFlow graph, which Recurra does not read: {_TENSORFLOW}"
    return _SUFFIXES.get(suffix)


def of_zip(members: Collection[str]) -> str | None:
    found = (_MEMBERS.get(member.rpartition("/")[2]) for member in members)
    return next(filter(None, found), None)


def of_json(document: Mapping[str, Any]) -> str | None:
    return next((why for keys, why in _KEYS.items() if document.keys() >= set(keys)), None)


def of_folder(path: str) -> str:
    is_saved_model = os.path.exists(os.path.join(path, "saved_model.pb"))
    return _SAVED_MODEL if is_saved_model else "it is a folder"
