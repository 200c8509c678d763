"""Reads weights in JSON: a state dict, as GuitarML writes it, or an RTNeural model."""

import contextlib
import functools
import json
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from recurra.base.checks import Array
from recurra.loading import unread
from recurra.loading.errors import blaming
from recurra.loading.keras.layers import Layer, Model, StoredCell
from recurra.loading.named import NamedArrays

MAX_BYTES = 1 << 26
MAX_DEPTH = 16
_LONGEST_NAME = 1000  # characters
_RECURRENT = {"lstm": "LSTM", "gru": "GRU"}


@contextlib.contextmanager
def opened(path: str) -> Iterator[NamedArrays | Model]:
    if (size := os.path.getsize(path)) > MAX_BYTES:
        raise ValueError(f"it is JSON of {size:,} bytes; the limit is {MAX_BYTES:,}")
    with open(path, "rb") as file, blaming("it is not valid JSON"):
        document = json.load(file)
    if reason := unread.of_json(document):
        raise ValueError(reason)
    is_model = "in_shape" in document and isinstance(document.get("layers"), list)
    yield _rtneural(document) if is_model else _state_dict(document)


def _state_dict(document: dict[str, Any]) -> NamedArrays:
    found, pending = NamedArrays(), [("", document, 0)]
    for prefix, entries, depth in pending:  # it grows meanwhile
        for key, value in entries.items():
            if len(name := prefix + key) > _LONGEST_NAME:
                continue
            if isinstance(value, dict) and depth < MAX_DEPTH:
                pending.append((f"{name}.", value, depth + 1))
            # The norm of a whole matrix is a lone number.
            elif isinstance(value, list) or key.endswith(("_g", ".original0")):
                found.readers[name] = functools.partial(_array, name, value)
    if isinstance(about := document.get("model_data"), dict) and about.get("skip"):
        found.left_out.append("the addition of the model's input to its output (skip)")
    return found


def _rtneural(document: dict[str, Any]) -> Model:
    """A chain of layers, each with the list that Keras's `get_weights` gives."""
    model, below = Model(), None
    for position, entry in enumerate(document["layers"]):
        if not isinstance(entry, dict) or not isinstance(kind := entry.get("type"), str):
            raise ValueError(f"its layer {position} has no type")
        name = f"{position}.{kind}"
        if kind not in _RECURRENT:
            model.others.append(name)
            below = None
            continue
        if not isinstance(weights := entry.get("weights"), list):
            raise ValueError(f"its layer {name!r} has no list of weights")
        readers = [functools.partial(_array, f"{name}[{k}]", one) for k, one in enumerate(weights)]
        cell = StoredCell(readers, _RECURRENT[kind], {"reset_after": True})
        below = Layer(name, [[cell]], below=below)
        if entry.get("activation") not in (None, "", "tanh"):
            below.warnings.append(
                "names an activation other than tanh, which RTNeural ignores, and so does the "
                "net: to apply it, pass cell="
            )
        model.layers.append(below)
    if document.get("in_skip"):
        model.others.append("in_skip")
    return model


def _array(name: str, value: Any) -> Array:
    """As float32, in which these models are trained and run."""
    with blaming(f"its array {name!r} is not a regular array of numbers"):
        array = np.asarray(value, object)  # with one string among them, all would be padded to it
        if not set(map(type, array.flat)) <= {int, float}:
            raise ValueError("it has rows of different lengths, or other values")
        with np.errstate(over="raise"):
            return array.astype(np.float32)
