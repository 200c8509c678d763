"""What a cell declares: its states, its further inputs and the function for one step."""

from __future__ import annotations

import copy
import numbers
import reprlib
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar, overload

import numpy as np

from recurra.base.checks import Array
from recurra.base.limits import checked_shape, checked_size
from recurra.graph.nodes import Shape
from recurra.graph.value import Value

StepResult = Value | tuple[Value | tuple[Value, ...], ...]
Class = TypeVar("Class", bound=type)
_SHIPPED: dict[type, object] = {}  # each class's `step`, as it was shipped


@dataclass(frozen=True)
class State:
    """A value carried from step to step: a vector of the hidden size, unless told otherwise.

    In `shape`, None stands for the hidden size. `initial` is a number, or an array that broadcasts
    to the state.
    """

    name: str
    initial: Any = 0.0
    width: int | None = None
    shape: tuple[int | None, ...] | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise TypeError(f"a state's name must be a non-empty string, got {self.name!r}")
        if not isinstance(self.initial, numbers.Real):
            object.__setattr__(self, "initial", _checked_numbers(self.initial))
        if self.width is not None:
            object.__setattr__(self, "width", checked_size("width", self.width))
        if self.shape is not None:
            if self.width is not None:
                raise ValueError(f"state {self.name!r} has both a width and a shape; give one")
            given = self.shape if isinstance(self.shape, tuple | list) else [self.shape]
            lengths = checked_shape("shape", [1 if n is None else n for n in given])
            shape = tuple(None if a is None else b for a, b in zip(given, lengths, strict=True))
            # A vector has one spelling, the one that every version of the file format has.
            object.__setattr__(self, "shape", shape if len(shape) > 1 else None)
            object.__setattr__(self, "width", None if len(shape) > 1 else shape[0])

    def __repr__(self) -> str:
        shape = "" if self.shape is None else f", shape={self.shape}"
        return f"State(name={self.name!r}, initial={self.initial!r}, width={self.width}{shape})"


def _checked_numbers(initial: Any) -> Any:
    """An array as nested tuples, which cannot change, and can be hashed."""
    try:
        array = np.asarray(initial)
    except ValueError:
        array = np.asarray(None)
    if array.dtype.kind not in "biuf":
        given = reprlib.repr(initial)
        raise TypeError(f"initial must be a number, or a regular array of numbers; got {given}")
    checked_shape("the shape of initial", array.shape or 1)

    def nested(part: Any) -> Any:
        return tuple(map(nested, part)) if isinstance(part, list) else part

    return nested((array.astype(float) + 0.0).tolist())  # -0.0 becomes 0.0, as caches equate them


def state_shape(state: State, hidden_size: int) -> Shape:
    return tuple(length or hidden_size for length in state.shape or [state.width])


def initial_values(state: State, hidden_size: int) -> Array:
    """The state's declared value, in row-major order."""
    return np.broadcast_to(state.initial, state_shape(state, hidden_size)).reshape(-1)


@dataclass(frozen=True)
class Fixed:
    """Declares a further input that is the same at every step of a sequence."""

    shape: int | Shape

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", checked_shape("shape", self.shape))


InputForm = int | Shape | Fixed  # how a further input is declared


def checked_inputs(inputs: Mapping[str, Any]) -> dict[str, InputForm]:
    """A per-step vector is given by its width."""
    forms: dict[str, InputForm] = dict(inputs)
    for name, form in inputs.items():
        if not isinstance(form, Fixed):
            shape = checked_shape(f"inputs[{name!r}]", form)
            forms[name] = shape if len(shape) > 1 else shape[0]
    return forms


def input_shape(form: InputForm) -> Shape:
    shape = form.shape if isinstance(form, Fixed) else form
    return (shape,) if isinstance(shape, int) else shape


class Cell:
    """One step's maths. Make one with `@recurra.cell`, or subclass this.

    `step(p, x, *states, **inputs)` returns the new states in their declared order. The first is
    also the output, unless one more value, or a tuple of them, is returned ahead of them.
    """

    step: Callable[..., StepResult]

    @property
    def states(self) -> tuple[State, ...]:
        return (State("h"),)

    @property
    def inputs(self) -> Mapping[str, InputForm]:
        """The further inputs by name: a width or a shape for each, or a `Fixed`."""
        return {}


class FunctionCell(Cell):
    def __init__(
        self,
        step: Callable[..., StepResult],
        states: tuple[State, ...],
        inputs: dict[str, InputForm],
    ) -> None:
        self.step, self._states, self._inputs = step, states, inputs
        self.__name__ = getattr(step, "__name__", "cell")
        self.__module__, self.__doc__ = step.__module__, step.__doc__

    @property
    def states(self) -> tuple[State, ...]:
        return self._states

    @property
    def inputs(self) -> Mapping[str, InputForm]:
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
    states: Sequence[str | State] = ("h",), *, inputs: Mapping[str, InputForm] | None = None
) -> Callable[[Callable[..., StepResult]], Cell]: ...


def cell(states: Any = ("h",), *, inputs: Mapping[str, InputForm] | None = None) -> Any:
    """Makes a cell of `function(p, x, *states, **inputs)`; `inputs` is as a `Cell` has it."""
    if callable(states):  # as a decorator with no parentheses
        return cell(inputs=inputs)(states)
    if isinstance(states, str) or not isinstance(states, Sequence):
        raise TypeError(f'states must be a sequence, as in @cell(states=("h",)); got {states!r}')
    if not isinstance(inputs, Mapping | None):
        raise TypeError(f"inputs must map names to widths or shapes, got {inputs!r}")
    declared = tuple(s if isinstance(s, State) else State(s) for s in states)
    forms = checked_inputs(inputs or {})
    return lambda function: FunctionCell(function, declared, forms)
