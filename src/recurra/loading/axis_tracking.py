"""Follows a sequence's axes through the nodes that only move its elements about.

An axis is written as what it holds: "t" steps, "n" rows, "d" directions, "v" a vector's elements,
"dv" the last two joined, and "" for an axis of size 1.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

Axes = tuple[str, ...]


class Move(NamedTuple):
    kind: str  # "transpose", "reshape", "squeeze", "unsqueeze", or "sum", which keeps its axes
    argument: tuple[int, ...] | None  # the order, shape or axes; None if computed at run time


# The nodes that make a move, by the names that ONNX and OpenVINO share.
KINDS = {name: name.lower() for name in ("Transpose", "Reshape", "Squeeze", "Unsqueeze")}
KINDS["ReduceSum"] = "sum"


def moves_of(op_type: str, argument: tuple[int, ...] | None, keeps_axes: bool) -> list[Move]:
    move = Move(KINDS[op_type], argument)
    return [move] if keeps_axes or move.kind != "sum" else [move, Move("squeeze", argument)]


def moved(axes: Axes, moves: Iterable[Move]) -> Axes | None:
    """None if a move does something else than a stack does between its layers."""
    for move in moves:
        if (result := _moved(axes, move)) is None:
            return None
        axes = result
    return axes


def _moved(axes: Axes, move: Move) -> Axes | None:
    if move.kind == "reshape":
        return _reshaped(axes, move.argument)
    rank = len(axes) + len(move.argument or ()) * (move.kind == "unsqueeze")
    if move.argument is None or not all(-rank <= k < rank for k in move.argument):
        return None
    places = [k % rank for k in move.argument]
    match move.kind:
        case _ if len(set(places)) != len(places):
            return None
        case "transpose" if len(places) in (0, rank):
            return tuple(axes[k] for k in places) or axes[::-1]
        case "squeeze" if not any(axes[k] for k in places):
            return tuple(
                axis for k, axis in enumerate(axes) if axis or (places and k not in places)
            )
        case "unsqueeze":
            rest = iter(axes)
            return tuple("" if k in places else next(rest) for k in range(rank))
        case "sum" if [axes[k] for k in places] in (["d"], [""]):
            return tuple("" if k in places else axis for k, axis in enumerate(axes))
    return None


def _reshaped(axes: Axes, shape: Sequence[int] | None) -> Axes | None:
    """A reshape is taken to keep steps and rows apart, unless its shape shows otherwise."""
    order = "".join(axes)
    if order[:2] not in ("tn", "nt") or (shape is not None and len(shape) != 3):
        return None
    result = order[0], order[1], order[2:]
    copied = [k for k, size in enumerate(shape or ()) if size == 0]
    return result if all(axes[k : k + 1] == result[k : k + 1] for k in copied) else None
