"""The interface of the back ends that run a `Recurrence`: a step with axes, over time."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from recurra.base.checks import Array
from recurra.base.threads import Threads


class GuardFailed(IndexError):
    """An index lay outside its table, or another of the recurrence's guards was not zero."""

    def __init__(self, message: str = "a look-up's index is not one of its table's") -> None:
        super().__init__(message)


class Sweep(NamedTuple):
    """The size and the direction of one call. Steps and rows may be 0."""

    steps: int
    rows: int
    lengths: Array | None = None  # int64, each within 0..steps, in any order
    reverse: bool = False  # each row runs from its own last step to step 0


class ScanProgram(Protocol):
    """A compiled recurrence. It trusts its arguments, and may be run from many threads at once.

    It is made of a recurrence, "float32" or "float64", and the names of the leaves whose gradients
    are wanted, or None for inference. Arrays are of that dtype, in the shapes that
    `graph.axes.recurrence` gives, with any strides. They are only read. Steps past a row's length
    are never read, and their outputs and gradients are zero.
    """

    def prepare(self, parameters: Mapping[str, Array]) -> Any:
        """Does ahead all the work on the VECTOR leaves alone, for calls that do not change them."""

    def tape_shapes(self, sweep: Sweep) -> Sequence[tuple[int, ...]]:
        """Of the arrays in the tape that `forward` gives."""

    def forward(
        self,
        sweep: Sweep,
        arrays: Mapping[str, Array],
        threads: Threads | None = None,
        prepared: Any = None,
        tape: list[Array] | None = None,
    ) -> tuple[dict[str, Array], list[Array]]:
        """Fresh outputs and final states by their names, and the tape. It may raise GuardFailed.

        `tape` lends it C-contiguous arrays of `tape_shapes`, in place of fresh ones.
        """

    def backward(
        self,
        sweep: Sweep,
        arrays: Mapping[str, Array],
        tape: list[Array],
        gradients: Mapping[str, Array],
        threads: Threads | None = None,
    ) -> dict[str, Array]:
        """The gradients of the states and of the wanted leaves, by the leaves' names.

        `arrays` is what `forward` was given. `gradients` has the keys of its result, but may lack
        those that are zero. The tape is only read.
        """
