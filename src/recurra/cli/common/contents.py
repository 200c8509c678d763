"""What `recurra inspect` says of a file that is no ONNX model: the nets that `load` finds in it."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from recurra.cli.common.nets import overrides
from recurra.loading import formats, layers_in
from recurra.loading.selection import Selection


def is_onnx(path: Path) -> bool:
    with _naming(path):
        return formats.identified(str(path)) is formats.ONNX


def describe(path: Path, weight_dtype: str | None, as_json: bool) -> None:
    with _naming(path):
        title = formats.identified(str(path)).title
        found = layers_in(str(path), overrides(None, weight_dtype))
    layers = [{"prefix": prefix, **_facts(layer)} for prefix, layer in found.items()]
    if as_json:
        print(json.dumps({"format": title, "layers": layers}, indent=2))
        return
    print(f"{path} is {title}, with {len(layers)} recurrent layer{'s' * (len(layers) > 1)}.")
    for layer in layers:
        print(f"\n--prefix {layer['prefix']!r}" if layer["prefix"] else "")
        if "error" in layer:
            print(f"  not loaded: {layer['error']}")
        if "spec" in layer:
            print(f"  {layer['spec']}\n  {layer['parameters']:,} parameters")
        for label, key in ("warning", "warnings"), ("left out", "left_out"):
            for line in layer.get(key, ()):
                print(f"  {label}: {line}")


def _facts(layer: Selection | ValueError | None) -> dict[str, Any]:
    if not isinstance(layer, Selection):
        return {"error": str(layer)} if layer else {}
    spec = layer.spec
    return {
        "spec": repr(spec),
        **{name: getattr(spec, name) for name in ("input_size", "hidden_size", "num_layers")},
        "parameters": sum(array.size for array in layer.weights.values()),
        "warnings": list(layer.warnings),
        "left_out": list(layer.left_out),
    }


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"cannot read {path}: {error}") from None
