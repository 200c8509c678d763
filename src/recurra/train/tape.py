"""What a forward run leaves behind, and the two backward steps that read it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import ArrayLike

from recurra.arguments import Call, State
from recurra.graph.derive import gradient_port
from recurra.graph.step import Y
from recurra.graph.trace import X, input_port
from recurra.limits import checked_choice
from recurra.schedule import RESET, Array, final_port, initial_port
from recurra.train.memory import Memory, checked_target
from recurra.train.spans import Spans
from recurra.train.wanted import Wanted
from recurra.train.whole import Arrays, Whole


class DataGradients(NamedTuple):
    """Each is laid out as the argument of that name, or is None if it was frozen."""

    x: Array | None
    state: State | None
    inputs: dict[str, Array] | None


class Tape:
    """Made by `recurra.train.forward`. Use it from one thread at a time."""

    def __init__(
        self,
        call: Call,
        wanted: Wanted,
        method: Whole | Spans,
        memory: Memory,
        weights: Arrays,
        reset: Array | None,
    ) -> None:
        self._call, self._wanted, self._method = call, wanted, method
        self._memory, self._weights = memory, weights
        self._reset = {} if reset is None else {RESET: reset.copy()}
        self._has_data = False

    def backward_data(self, dy: ArrayLike | None, dstate: State | None = None) -> DataGradients:
        """From the gradients of the output and of the final state; None stands for zeros.

        It may be called again with other gradients.
        """
        call, wanted, spec = self._call, self._wanted, self._wanted.spec
        if dy is None:
            dy = np.broadcast_to(np.zeros(spec.output_size, spec.dtype), self._output_shape)
        buffers = {gradient_port(Y): call.sequence("dy", dy, spec.output_size)}
        self._memory.check_apart({"dy": buffers[gradient_port(Y)]})
        carried = [gradient_port(state.name) for state in spec.cell.states]
        if dstate is not None:
            call.read_state("dstate", dstate, [*map(initial_port, carried)], buffers)

        def result(port: str, width: int) -> Array:
            array = call.result(f"the gradient of {port}", width)
            buffers[gradient_port(port)] = call.time_major(array)
            return array

        dx = result(X, spec.input_size) if wanted.x else None
        dinitial = call.new_state([*map(final_port, carried)], buffers) if wanted.state else None
        dinputs = None
        if wanted.inputs:
            dinputs = {name: result(input_port(name), w) for name, w in spec.cell.inputs.items()}
            for array in dinputs.values():
                array.fill(0)  # every pass adds its share

        self._memory.check_seal()
        self._has_data = False  # until the run is through, as Ctrl-C may cut it short
        kept = self._memory.arrays
        self._method.backward_data(call.extent, buffers | self._reset, kept, self._weights)
        self._has_data = True
        return DataGradients(dx, dinitial, dinputs)

    def backward_weights(
        self, into: Mapping[str, Array] | None = None, *, mode: str = "set"
    ) -> dict[str, Array]:
        """The gradients, for the latest `backward_data`, of the weights that are not frozen.

        They are fresh arrays, or those of `into`, which `mode` says to "set" or to "add" to.
        """
        checked_choice("mode", mode, ("set", "add"))
        if not self._has_data:
            raise RuntimeError("backward_weights needs backward_data to have run on this tape")
        if into is None and mode == "add":
            raise ValueError("mode='add' needs into, the gradients to add to")
        self._memory.check_seal()
        if into is None:
            gradients = {name: np.empty_like(self._weights[name]) for name in self._wanted.weights}
        else:
            gradients = self._checked_gradients(into)
        if mode == "set":
            for gradient in gradients.values():
                gradient.fill(0)
        kept = self._memory.arrays
        self._method.backward_weights(self._call.extent, kept, self._weights, gradients)
        return gradients

    def __reduce__(self) -> NoReturn:
        raise TypeError("a tape cannot be copied or pickled; run forward again")

    @property
    def _output_shape(self) -> tuple[int, ...]:
        return (*self._call.leading, self._wanted.spec.output_size)

    def _checked_gradients(self, into: Any) -> Arrays:
        if not isinstance(into, Mapping):
            raise TypeError(f"into must map names to arrays, got {type(into).__name__}")
        missing = [name for name in self._wanted.weights if name not in into]
        extra = [name for name in into if name not in self._weights]
        if missing or extra:
            raise ValueError(f"into does not fit the spec: missing {missing}, unexpected {extra}")
        gradients = {}
        for name in self._wanted.weights:
            label, weight = f"into[{name!r}]", self._weights[name]
            array = checked_target(label, into[name], self._wanted.spec.dtype, weight.shape)
            if np.may_share_memory(array, weight):
                raise ValueError(f"{label} shares memory with the weight itself")
            self._memory.check_apart({label: array})
            gradients[name] = array
        return gradients
