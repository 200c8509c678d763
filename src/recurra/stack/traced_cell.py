"""A cell as it was when a Spec was made.

A cell's Python can read attributes, closures and globals that change later, and its `==` need not
know of them. So a Spec runs it once for each of its layers' sizes, and keeps the graphs.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from recurra.graph import stored
from recurra.graph.cell import Cell, State, shipped_copy
from recurra.graph.mistakes import declarations
from recurra.graph.trace import Setting, Trace, TraceError, trace


class TracedCell:
    """It is filled while its Spec is being made, and never changes afterwards.

    With `earlier`, which is the same cell in another Spec, it has the maths that it has there.
    """

    states: tuple[State, ...]
    inputs: dict[str, int]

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
            raise TraceError(
                f"{self.cell!r} no longer computes what it did when this Spec was made, as "
                "something that it reads has changed, so it cannot be traced for other sizes or "
                "options. For the maths that it has now, make a new recurra.Spec(cell, ...)"
            )
        return trace(self.cell, *setting)

    def _has_changed(self) -> bool:
        if repr(declarations(self.cell)) != repr((self.states, self.inputs)):
            return True
        return any(_key(trace(self.cell, *s)) != _key(old) for s, old in self.traces.items())


def _name(cell: Cell) -> str:
    return str(getattr(cell, "__name__", type(cell).__name__))


def _key(one: Trace) -> Hashable:
    """Nodes are interned. Numbers go by their text, where NaN equals NaN and -0.0 is not 0."""
    return tuple(one.roots), repr(one.parameters)
