"""Checks a cell's declarations, and words tracing errors in its author's terms."""

import inspect
import re
import traceback
from collections.abc import Mapping, Sequence

from recurra.graph.cell import Cell, InputForm, State, checked_inputs


def declarations(cell: Cell) -> tuple[tuple[State, ...], dict[str, InputForm]]:
    """Checked copies of the cell's states and inputs. -0.0 becomes 0.0, as caches equate them."""
    states, inputs = cell.states, cell.inputs
    if not isinstance(states, Sequence) or not all(isinstance(s, State) for s in states):
        raise TypeError(
            f'the states of {cell!r} must be a tuple such as (recurra.State("h"),); got {states!r}'
        )
    if not isinstance(inputs, Mapping):
        raise TypeError(f"the inputs of {cell!r} must map names to widths, got {inputs!r}")
    initials = (s.initial if type(s.initial) is tuple else float(s.initial) + 0.0 for s in states)
    pairs = zip(states, initials, strict=True)
    return tuple(State(s.name, i, s.width, shape=s.shape) for s, i in pairs), checked_inputs(inputs)


def check_signature(cell: Cell) -> None:
    """States are passed by position, so the right names in another order would run wrongly."""
    if not callable(getattr(cell, "step", None)):
        raise TypeError("it has no method step(self, p, x, *states, **inputs)")
    signature, expected = inspect.signature(cell.step), ["p", "x", *(s.name for s in cell.states)]
    names, wanted = list(signature.parameters), ", ".join([*expected, *cell.inputs])
    problem = f"it takes ({', '.join(names)}); expected ({wanted}), by its `states` and `inputs`"
    try:
        signature.bind(*expected, **cell.inputs)
    except TypeError:
        raise TypeError(problem) from None
    for start in (1, 2):  # from x, and from the first state
        given, order = names[start : len(expected)], expected[start:]
        if given != order and sorted(given) == sorted(order):
            raise TypeError(problem)


def explained(cell: Cell, error: Exception) -> str:
    message = f"cannot trace {cell!r}: {error}"
    if re.search(r"\bValue\b", str(error)):  # Python, NumPy or PyTorch has met one
        message += (
            "; a cell's values are not arrays or tensors, so use p.linear, the functions of "
            "recurra.math, .split(parts) and .shape"
        )
    return message + _culprit(cell, error)


def _culprit(cell: Cell, error: Exception) -> str:
    """The last line of the cell's own file that ran, or else the line that defines it."""
    code = getattr(getattr(cell, "step", None), "__code__", None)
    if code is None:
        return ""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if frame.filename == code.co_filename]
    frame = own[-1] if own else traceback.FrameSummary(code.co_filename, code.co_firstlineno, "")
    return f'\n  File "{frame.filename}", line {frame.lineno}\n    {frame.line}'
