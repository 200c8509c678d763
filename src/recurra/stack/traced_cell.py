"""A cell as it was when a Spec was made.

A cell's Python can read attributes, closures and globals that change later, and its `==` need not
know of them. So a Spec runs it once for each of its layers' sizes, and keeps the graphs.
"""

from __future__ import annotations

import functools
import itertools
import warnings
from collections.abc import Hashable
from typing import Any

from recurra.graph import stored
from recurra.graph.cell import Cell, Class, InputForm, State, shipped_copy
from recurra.graph.mistakes import declarations
from recurra.graph.trace import Setting, Trace, trace


class _CellChanged(Exception):
    """A replaced spec needs a further graph of a cell whose Python now gives other maths."""


def keeps_traces(spec_class: Class) -> Class:
    """Decides which of a spec's graphs, in `_traced`, `dataclasses.replace` hands on.

    A cell that the caller names is traced again, even if it is the same object. `replace` passes
    the caller's arguments first and then the other fields in order, so with `_traced` as the first
    field, the keywords ahead of it are the caller's.
    """
    init = vars(spec_class)["__init__"]

    @functools.wraps(init)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        if "_traced" not in kwargs:
            return init(self, *args, **kwargs)  # type: ignore[no-any-return]
        named = {id(kwargs[name]) for name in itertools.takewhile("_traced".__ne__, kwargs)}
        kept = tuple(one for one in kwargs.pop("_traced") if id(one.cell) not in named)
        try:
            init(self, *args, **kwargs, _traced=kept)
        except _CellChanged as change:
            warnings.warn(str(change), stacklevel=3)
            vars(self).clear()
            init(self, *args, **kwargs)

    spec_class.__init__ = __init__  # type: ignore[misc]
    return spec_class


class TracedCell:
    """It is filled while its Spec is being made, and never changes afterwards.

    With `earlier`, which is the same cell in another Spec, it has the maths that it has there.
    """

    states: tuple[State, ...]
    inputs: dict[str, InputForm]

    def __init__(self, cell: Cell, earlier: TracedCell | None = None) -> None:
        self.cell, self._earlier = cell, earlier
        self.name: str = earlier.name if earlier else _name(cell)
        self.shipped: Cell | None = earlier.shipped if earlier else shipped_copy(cell)
        declared = (earlier.states, earlier.inputs) if earlier else declarations(cell)
        self.states, self.inputs = declared
        self.traces: dict[Setting, Trace] = {}

    @classmethod
    def decoded(cls, cell: Cell, data: dict[str, Any]) -> TracedCell:
        """`cell` with the graphs that `encoded` gave, whatever its Python would give now."""
        graphs = stored.StoredCell(data, trusted=True)
        result = cls(graphs)
        result.cell, result.traces = cell, {s: trace(graphs, *s) for s in graphs.recordings}
        return result

    def encoded(self) -> dict[str, Any]:
        return stored.encoded(self.name, self.states, self.inputs, self.traces)

    def add(self, setting: Setting) -> Trace:
        if setting not in self.traces:
            self.traces[setting] = self._traced(setting)
        return self.traces[setting]

    def finish(self) -> None:
        self._earlier = None  # or a chain of replaced specs would never be freed

    def key(self) -> tuple[object, ...]:
        """Equal only for cells of one class that have the same graphs."""
        traces = tuple(map(_key, self.traces.values()))
        return type(self.cell), self.shipped, repr((self.states, self.inputs)), traces

    def _traced(self, setting: Setting) -> Trace:
        if self._earlier and setting in self._earlier.traces:
            return self._earlier.traces[setting]
        if self.shipped is not None:
            return trace(self.shipped, *setting)
        if self._earlier and self._earlier._has_changed():
            raise _CellChanged(
                f"{self.cell!r} has changed since this Spec was made. These options need it traced "
                "again, so the new Spec has the maths that it has now. If that is what you want, "
                "pass the cell to `replace` too"
            )
        return trace(self.cell, *setting)

    def _has_changed(self) -> bool:
        if repr(declarations(self.cell)) != repr((self.states, self.inputs)):
            return True
        try:
            return any(_key(trace(self.cell, *s)) != _key(old) for s, old in self.traces.items())
        except Exception:  # it no longer fits the old sizes
            return True


def _name(cell: Cell) -> str:
    return str(getattr(cell, "__name__", type(cell).__name__))


def _key(one: Trace) -> Hashable:
    """Nodes are interned. Numbers go by their text, where NaN equals NaN and -0.0 is not 0."""
    return tuple(one.roots), repr(one.parameters)
