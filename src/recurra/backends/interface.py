"""The interface that every back end implements."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from recurra.base.threads import Threads
from recurra.stack.schedule import Array, Extent, is_batched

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
    """A compiled schedule. It trusts its arguments, and may be run from many threads at once.

    `host` is what the caller lends it to run on: `Threads` on the CPU, where None means the user's
    setting, or a `cuda.device.Device`. Arrays are of that host's kind.
    """

    def tape_size(self, extent: Extent, /) -> int:
        """The elements of tape for a call. Without lengths, steps and batch may be symbolic.

        It is then enough for any lengths too. Neither holds for a cell with axes.
        Unless the weights' gradients are deferred, a forward run writes every one of them. A
        backward run stays within its arrays whatever they hold.
        """

    def explain(self, extent: Extent, host: Any = None, /) -> Choice:
        """The algorithm that `run` would use."""

    def run(
        self,
        extent: Extent,
        buffers: Mapping[str, Any],
        weights: Any,
        gradients: Mapping[str, Any] | None = None,
        host: Any = None,
        /,
    ) -> None:
        """`weights` is a dict of C-contiguous arrays, which are read as they are now.

        The weights' gradients are added to the C-contiguous arrays of `gradients`.
        """


class NumpyProgram(Program, Protocol):
    """A program for NumPy arrays, which a `Net` can also prepare ahead of its calls."""

    def pack(self, weights: Mapping[str, Array]) -> Any:
        """The weights in the form that runs fastest, for many calls of `run`."""

    def workspace_size(
        self, extent: Extent, threads: Threads | None = None, packed: bool = True
    ) -> int:
        """The bytes of `buffers["workspace"]` with which `run` allocates nothing large."""

    def bind(
        self,
        extent: Extent,
        ports: Sequence[str],
        weights: Any = None,
        threads: Threads | None = None,
    ) -> Callable[..., object]:
        """`run` as a function of the arrays `ports`, with all that can be done ahead done.

        `weights` comes from `pack`. Without it, `ports` names each weight too, and every call reads
        them as they are then. A buffer may be None, and one of a single step or pass may lack its
        first axis.
        """


def bound_run(
    program: Program, extent: Extent, ports: Sequence[str], weights: Any, threads: Threads | None
) -> Callable[..., None]:
    """`NumpyProgram.bind` with nothing done ahead."""
    axes = {port: 2 if extent.offsets is None and is_batched(port) else None for port in ports}

    def run(*arrays: Any) -> None:
        named = {
            port: array[None] if array is not None and np.ndim(array) == axes[port] else array
            for port, array in zip(ports, arrays, strict=True)
        }
        program.run(extent, named, named if weights is None else weights, None, threads)

    return run
