"""What a cell declares: its states, its further inputs and the function for one step."""

from __future__ import annotations

import copy
import numbers
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, TypeVar, overload

from recurra.base.limits import checked_size
from recurra.graph.value import Value

StepResult = Value | tuple[Value, ...]
Class = TypeVar("Class", bound=type)
_SHIPPED: dict[type, object] = {}  # each class's `step`, as it was shipped


@dataclass(frozen=True)
class State:
    """A value carried from step to step. Its width is the hidden size unless given."""

    name: str
    initial: float = 0.0
    width: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise TypeError(f"a state's name must be a non-empty string, got {self.name!r}")
        if not isinstance(self.initial, numbers.Real):
            raise TypeError(f"initial must be a number, got {self.initial!r}")
        if self.width is not None:
            object.__setattr__(self, "width", checked_size("width", self.width))


class Cell:
    """One step's maths. Make one with `@recurra.cell`, or subclass this.

    `step(p, x, *states, **inputs)` returns the new states in their declared order. The first is
    also the output, unless one more value is returned ahead of them.
    """

    step: Callable[..., StepResult]

    @property
    def states(self) -> tuple[State, ...]:
        return (State("h"),)

    @property
    def inputs(self) -> Mapping[str, int]:
        """The widths of the further per-step inputs, by name."""
        return {}


class FunctionCell(Cell):
    def __init__(
        self, step: Callable[..., StepResult], states: tuple[State, ...], inputs: dict[str, int]
    ) -> None:
        self.step, self._states, self._inputs = step, states, inputs
        self.__name__ = getattr(step, "__name__", "cell")
        self.__module__, self.__doc__ = step.__module__, step.__doc__

    @property
    def states(self) -> tuple[State, ...]:
        return self._states

    @property
    def inputs(self) -> Mapping[str, int]:
        return self._inputs

    def __repr__(self) -> str:
        return f"<cell {self.__name__}>"

    def __deepcopy__(self, memo: dict[int, Any]) -> FunctionCell:
        return self

    def __reduce__(self) -> str | tuple[Any, ...]:
        if getattr(sys.modules.get(self.__module__), self.__name__, None) is self:
            return str(self.__name__)  # the decorator took over the function's name
        return FunctionCell, (self.step, self._states, self._inputs)


def shipped(kind: Class) -> Class:
    """Marks one of Recurra's own frozen dataclasses, whose fields say all about its maths."""
    _SHIPPED[kind] = getattr(kind, "step", None)
    return kind


def shipped_copy(cell: Cell) -> Cell | None:
    """A copy of a shipped cell. None for any other, be it a subclass or a patched instance.

    Only such a copy may be stored by name, or be mapped to another library's operator.
    """
    if type(cell) not in _SHIPPED or getattr(cell.step, "__func__", 0) is not _SHIPPED[type(cell)]:
        return None
    if any(callable(value) and type(value) not in _SHIPPED for value in vars(cell).values()):
        return None  # such as a subclass of Activation
    return copy.copy(cell)


def chosen_options(instance: Any) -> dict[str, Any]:
    """The fields of a cell, or of a spec, that are not at their defaults."""
    return {
        field.name: value
        for field in fields(instance)
        if isinstance(value := getattr(instance, field.name), Cell) or value != field.default
    }


def spelled(instance: Any) -> str:
    """The constructor call that makes a cell or a spec, without the default options."""
    options = (f"{name}={value!r}" for name, value in chosen_options(instance).items())
    return f"{type(instance).__name__}({', '.join(options)})"


@overload
def cell(states: Callable[..., StepResult], /) -> Cell: ...


@overload
def cell(
    states: Sequence[str | State] = ("h",), *, inputs: Mapping[str, int] | None = None
) -> Callable[[Callable[..., StepResult]], Cell]: ...


def cell(states: Any = ("h",), *, inputs: Mapping[str, int] | None = None) -> Any:
    """Makes a cell of `function(p, x, *states, **inputs)`; `inputs` maps names to widths."""
    if callable(states):  # as a decorator with no parentheses
        return cell(inputs=inputs)(states)
    if isinstance(states, str) or not isinstance(states, Sequence):
        raise TypeError(f'states must be a sequence, as in @cell(states=("h",)); got {states!r}')
    if not isinstance(inputs, Mapping | None):
        raise TypeError(f"inputs must map names to widths, got {inputs!r}")
    declared = tuple(s if isinstance(s, State) else State(s) for s in states)
    widths = {name: checked_size(f"inputs[{name!r}]", w) for name, w in (inputs or {}).items()}
    return lambda function: FunctionCell(function, declared, widths)
