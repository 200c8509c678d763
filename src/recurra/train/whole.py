"""Training that tapes every step once, and computes nothing twice."""

from recurra.backends import dispatch
from recurra.backends.interface import Program
from recurra.stack import schedule
from recurra.stack.schedule import TAPE, Array, Extent, Schedule
from recurra.train import memory
from recurra.train.wanted import Wanted

Arrays = dict[str, Array]


class Whole:
    def __init__(self, wanted: Wanted, backend: str, algorithm: str) -> None:
        forward = schedule.inference(wanted.spec, True)
        self._untaped, self._training = wanted.training(forward, bool(wanted.weights))
        self._choices = backend, algorithm
        self._taping = self._program(self._training.forward)
        self.header_size = self._taping.tape_size(0)

    def kept_shapes(self, extent: Extent) -> dict[str, tuple[int, ...]]:
        """The arrays that last from the forward run to the backward runs."""
        return {TAPE: (self._taping.tape_size(extent.total),)}

    def workspace_size(self, extent: Extent) -> int:
        runs = [one for one in (self._untaped, *self._training) if one and one.passes]
        own = memory.transient_bytes(self._handed_on(extent), self._untaped.dtype)
        return own + max(self._program(one).workspace_size(extent, packed=False) for one in runs)

    def forward(self, extent: Extent, buffers: Arrays, kept: Arrays, weights: Arrays) -> None:
        if self._untaped.passes:
            buffers = memory.with_transient(buffers, self._handed_on(extent), self._untaped.dtype)
            self._program(self._untaped).run(extent, buffers, weights)
        self._taping.run(extent, buffers | kept, weights)

    def backward_data(self, extent: Extent, buffers: Arrays, kept: Arrays, weights: Arrays) -> None:
        self._program(self._training.backward).run(extent, buffers | kept, weights)

    def backward_weights(
        self, extent: Extent, kept: Arrays, weights: Arrays, gradients: Arrays
    ) -> None:
        if self._training.weights:
            self._program(self._training.weights).run(extent, kept, weights, gradients)

    def _handed_on(self, extent: Extent) -> memory.Shapes:
        """The buffers through which the layers that keep no tape reach those that do."""
        spares = self._untaped.spares if self._untaped.passes else {}
        return {name: extent.shape(width) for name, width in spares.items()}

    def _program(self, one: Schedule) -> Program:
        return dispatch.program(one, *self._choices)
