"""The JavaScript module that runs a WebAssembly export: the net's facts, and `stream.mjs`."""

import itertools
import json
from collections.abc import Mapping
from importlib import resources

import numpy as np

from recurra.export.interface import Interface, Scratch
from recurra.export.objects import ObjectFile, wasm_imports


def module(interface: Interface, scratch: Scratch, code: ObjectFile) -> str:
    """A cell's own names get in only as JSON strings."""
    spec, edges = interface.spec, itertools.pairwise(interface.state_starts())
    facts = {
        "name": interface.name,
        "bytes": np.dtype(spec.dtype).itemsize,
        "pages": wasm_imports(code.content).pages,
        "inputs": [
            {"name": name, "width": item.width, "fixed": item.is_fixed}
            for name, item in zip(("x", *spec.inputs), interface.inputs, strict=True)
        ],
        "states": [
            {"name": item.key, "start": start, "stop": stop}
            for item, (start, stop) in zip(interface.states, edges, strict=True)
        ],
        "outputSize": spec.output_size,
        "outputLength": spec.output_len or None,
        "scratch": scratch.sequence,
        "scratchPerStep": scratch.sequence_per_step,
    }
    return source(facts, "stream.mjs")


def source(facts: Mapping[str, object], stream_file: str) -> str:
    """The facts, the code that loads any export, and a `Stream` class."""
    folder = resources.files("recurra.export")
    code = "".join((folder / name).read_text("utf-8") for name in ("loader.mjs", stream_file))
    heading = f"// Exported by Recurra. Runs {facts['name']}.wasm in a browser or in Node.js."
    return f"{heading}\nconst NET = {json.dumps(facts)};\n{code}"
