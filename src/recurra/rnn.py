"""A stack of recurrent layers with its weights, ready to run."""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from recurra import dispatch, schedule
from recurra.arguments import Signature, State, checked_weights
from recurra.graph.step import Y
from recurra.schedule import Array
from recurra.spec import Spec
from recurra.stream import Stream


class Net:
    """Immutable: the weights are copied and packed once. Many threads may call one net."""

    __slots__ = ("__weakref__", "_backend", "_packed", "_program", "_signature", "_weights")

    def __init__(
        self, spec: Spec, weights: Mapping[str, ArrayLike], *, backend: str = "auto"
    ) -> None:
        if not isinstance(spec, Spec):
            raise TypeError(f"spec must be a recurra.Spec, got {type(spec).__name__}")
        self._signature, self._backend = Signature(spec), backend
        self._weights = checked_weights(spec, weights, copy=True)
        for array in self._weights.values():
            array.flags.writeable = False
        self._program = dispatch.program(schedule.inference(spec), backend)
        self._packed = self._program.pack(self._weights)

    @property
    def spec(self) -> Spec:
        return self._signature.spec

    @property
    def weights(self) -> Mapping[str, Array]:
        return MappingProxyType(self._weights)

    def __call__(
        self,
        x: ArrayLike,
        state: State | None = None,
        *,
        lengths: ArrayLike | None = None,
        reset: ArrayLike | None = None,
        inputs: Mapping[str, ArrayLike] | None = None,
        out: Array | None = None,
    ) -> tuple[Array, State]:
        """The output at every step, and the state after each row's last step."""
        signature = self._signature
        call, buffers = signature.check(x, state, lengths, reset, inputs)
        y = call.result("the output", signature.spec.output_size, out)
        if out is not None:
            buffers = {k: a.copy() if np.may_share_memory(a, y) else a for k, a in buffers.items()}
        buffers[Y] = call.time_major(y)
        final = call.new_state(signature.final_ports, buffers)
        self._program.run(call.extent, buffers, self._packed)
        return y if out is None else out, final

    def stream(self, batch: int = 1) -> Stream:
        """A stream of `batch` rows that keeps its state from call to call."""
        return Stream(self._signature, self._program, self._packed, batch)

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuilt, (self.spec, self._weights, self._backend)

    def __repr__(self) -> str:
        return f"Net({self.spec})"


def _rebuilt(spec: Spec, weights: Mapping[str, Array], backend: str) -> Net:
    return Net(spec, weights, backend=backend)
