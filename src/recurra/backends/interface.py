"""What every back end provides."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from recurra.base.threads import Threads
from recurra.stack.schedule import Array, Extent

Buffers = Mapping[str, Array | None]
ALGORITHMS = ("auto", "standard", "persistent_static", "persistent_dynamic")


class CannotRun(ValueError, RuntimeError):
    """A back end or an algorithm was asked for, and cannot run the call."""


class Choice(NamedTuple):
    """The algorithm that a back end uses for a call."""

    algorithm: str
    reason: str


@dataclass(frozen=True)
class Explanation:
    """What runs a call, and why. Printing it gives a short report."""

    backend: str
    backend_reason: str
    algorithm: str
    algorithm_reason: str
    others: Mapping[str, str]  # for each other back end, why not

    def __str__(self) -> str:
        lines = [
            f"back end {self.backend}: {self.backend_reason}",
            f"algorithm {self.algorithm}: {self.algorithm_reason}",
            *(f"not {name}: {reason}" for name, reason in self.others.items()),
        ]
        return "\n".join(lines)


class Program(Protocol):
    """A compiled schedule. It trusts its arguments, and may be run from many threads at once."""

    def pack(self, weights: Mapping[str, Array]) -> Any:
        """The weights in the form that runs fastest, for many calls of `run`."""

    def tape_size(self, total: int) -> int:
        """The elements of tape that `total` steps, summed over rows, need. Linear in `total`."""

    def workspace_size(
        self, extent: Extent, threads: Threads | None = None, packed: bool = True
    ) -> int:
        """The bytes of `buffers["workspace"]` with which `run` allocates nothing large."""

    def explain(self, extent: Extent, threads: Threads | None = None) -> Choice:
        """The algorithm that `run` would use."""

    def run(
        self,
        extent: Extent,
        buffers: Buffers,
        weights: Any,
        gradients: Mapping[str, Array] | None = None,
        threads: Threads | None = None,
    ) -> None:
        """`weights` comes from `pack`, or is a dict of C-contiguous arrays, read as they are now.

        The weights' gradients are added to the C-contiguous arrays of `gradients`. Without
        `threads`, the user's setting holds.
        """

    def bind(self, extent: Extent, ports: Sequence[str], weights: Any) -> Callable[..., object]:
        """`run` as a function of the buffers `ports`, with all that can be done ahead done.

        `weights` comes from `pack`. A buffer of one step may lack its first axis.
        """
