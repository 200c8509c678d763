"""Training that tapes every step once, and computes nothing twice."""

from recurra import dispatch, schedule
from recurra.limits import allocate
from recurra.schedule import TAPE, Array, Extent
from recurra.train.wanted import Wanted

Arrays = dict[str, Array]


class Whole:
    def __init__(self, wanted: Wanted, backend: str) -> None:
        forward = schedule.inference(wanted.spec, True)
        self._untaped, self._training = wanted.training(forward, bool(wanted.weights))
        self._backend = backend
        self._taping = dispatch.program(self._training.forward, backend)
        self.header_size = self._taping.tape_size(0)

    def kept_shapes(self, extent: Extent) -> dict[str, tuple[int, ...]]:
        """The arrays that last from the forward run to the backward runs."""
        return {TAPE: (self._taping.tape_size(extent.total),)}

    def forward(self, extent: Extent, buffers: Arrays, kept: Arrays, weights: Arrays) -> None:
        if self._untaped.passes:
            buffers = buffers | {
                name: allocate("a layer's output", extent.shape(width), self._untaped.dtype)
                for name, width in self._untaped.spares.items()
            }
            dispatch.program(self._untaped, self._backend).run(extent, buffers, weights)
        self._taping.run(extent, buffers | kept, weights)

    def backward_data(self, extent: Extent, buffers: Arrays, kept: Arrays, weights: Arrays) -> None:
        program = dispatch.program(self._training.backward, self._backend)
        program.run(extent, buffers | kept, weights)

    def backward_weights(
        self, extent: Extent, kept: Arrays, weights: Arrays, gradients: Arrays
    ) -> None:
        if self._training.weights:
            program = dispatch.program(self._training.weights, self._backend)
            program.run(extent, kept, weights, gradients)
