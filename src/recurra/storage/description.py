"""A spec as JSON. Options at their defaults are left out, so that older versions can read more.

A shipped cell is `{"type": name, "options": {...}}`, and any other is `{"graph": {...}}`.
"""

import copy
import dataclasses
import json
import numbers
import pickle
import reprlib
from typing import Any

from recurra import cells
from recurra.graph.cell import chosen_options
from recurra.graph.stored import StoredCell
from recurra.stack.spec import Spec, has_axes, traced_cells
from recurra.stack.traced_cell import TracedCell

VERSION = 2  # of a cell with axes. Any other is written as version 1, which every release reads
MAX_TEXT = 4 << 20  # characters
_SHIPPED = {name: getattr(cells, name) for name in cells.__all__}


def describe(spec: Spec) -> str:
    traced = zip(("cell", "reverse_cell"), traced_cells(spec), strict=False)
    options = _encoded_options(chosen_options(spec) | dict(traced))
    version = VERSION if has_axes(spec) else 1
    return json.dumps({"version": version, "spec": options}, separators=(",", ":"))


def parse(text: str) -> Spec:
    """Runs no code of the text's choosing, and raises only ValueError."""
    if len(text) > MAX_TEXT:
        raise ValueError(f"the spec has {len(text):,} characters, and the limit is {MAX_TEXT:,}")
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the spec is not valid JSON: {error}") from None
    version = document.get("version") if isinstance(document, dict) else None
    if type(version) is not int or version < 1:
        raise ValueError(f"the spec has no valid format version: {reprlib.repr(version)}")
    if version > VERSION:
        raise ValueError(
            f"the format version is {reprlib.repr(version)}, and this Recurra reads up to "
            f"{VERSION}: upgrade Recurra"
        )
    try:
        spec: Spec = _made(Spec, document.get("spec"))
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise ValueError(f"the spec is invalid: {error}") from None
    return spec


@dataclasses.dataclass(frozen=True)
class PortableSpec:
    """Unpickles as its spec. A cell that `pickle` cannot name travels as its graph alone."""

    spec: Spec
    main_by_name: bool = True  # False: so does a cell of `__main__`, which other processes lack

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            data = pickle.dumps(self.spec)
        except (pickle.PicklingError, AttributeError, TypeError):
            return parse, (describe(self.spec),)
        if b"_main__" in data and not self.main_by_name:  # __main__, or a worker's __mp_main__
            return parse, (describe(self.spec),)
        return copy.copy, (self.spec,)

    def __deepcopy__(self, memo: object = None) -> Spec:
        return self.spec


def _encoded_options(options: dict[str, Any]) -> dict[str, Any]:
    return {name: _encoded(value) for name, value in options.items()}


def _encoded(value: Any) -> Any:
    if isinstance(value, TracedCell):
        if value.shipped is not None:
            return _encoded(value.shipped)
        StoredCell(graph := value.encoded())  # what could not be read back is never written
        return {"graph": graph}
    if _SHIPPED.get(name := type(value).__name__) is type(value):
        return {"type": name, "options": _encoded_options(chosen_options(value))}
    if isinstance(value, tuple | list):
        return list(map(_encoded, value))
    if isinstance(value, numbers.Real) and not isinstance(value, bool):  # perhaps NumPy's
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    return value


def _made(kind: Any, options: Any) -> Any:
    if not isinstance(options, dict):
        raise ValueError(f"expected the options of {kind.__name__}, got {reprlib.repr(options)}")
    known = {field.name for field in dataclasses.fields(kind)}
    if unknown := [name for name in options if name not in known]:
        raise ValueError(
            f"{kind.__name__} has no option {reprlib.repr(unknown[0])} in this version of Recurra"
        )
    return kind(**{name: _decoded(value) for name, value in options.items()})


def _decoded(value: Any) -> Any:
    match value:
        case {"graph": graph}:
            return StoredCell(graph)
        case {"type": str(name), "options": options}:
            if name not in _SHIPPED:
                raise ValueError(f"this version of Recurra has no cell {reprlib.repr(name)}")
            return _made(_SHIPPED[name], options)
        case dict():
            raise ValueError(f"a value is malformed: {reprlib.repr(value)}")
        case list():
            return tuple(map(_decoded, value))
    return value
