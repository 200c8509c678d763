"""What every back end provides."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from recurra.schedule import Array, Extent
from recurra.threads import Threads

Buffers = Mapping[str, Array | None]
ALGORITHMS = ("auto", "standard", "persistent_static", "persistent_dynamic")


class Program(Protocol):
    """A compiled schedule. It trusts its arguments, and may be run from many threads at once."""

    def pack(self, weights: Mapping[str, Array]) -> Any:
        """The weights in the form that runs fastest, for many calls of `run`."""

    def tape_size(self, total: int) -> int:
        """The elements of tape that `total` steps, summed over rows, need. Linear in `total`."""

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
