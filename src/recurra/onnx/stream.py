"""A stream over a session: it feeds the model's state outputs back to its state inputs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from recurra.base.checks import Array, check_type
from recurra.loading.onnx.whole import states as pairing
from recurra.onnx.runtime import feeds


class ModelStream:
    """One stream of frames through a model. A session serves many, each in one thread at a time."""

    def __init__(
        self,
        run: Callable[[dict[str, Any]], Sequence[Any]],
        inputs: Sequence[Any],
        outputs: Sequence[Any],
        states: Mapping[str, str],
    ) -> None:
        check_type("states", states, Mapping)
        shapes = ({one.name: one.shape or () for one in side} for side in (inputs, outputs))
        pairing.check(states, *shapes)
        self._run, self._inputs = run, {one.name: one for one in inputs}
        self._carried = [(states[y.name], k) for k, y in enumerate(outputs) if y.name in states]
        self._kept = [k for k, y in enumerate(outputs) if y.name not in states]
        self._state: dict[str, Array] = {}

    def run(self, feed: Mapping[str, Any]) -> list[Any]:
        """The outputs that are not states. A state in `feed` stands in for the stream's own."""
        whole = {**self._state, **feed}
        if len(self._state) < len(self._carried):
            whole |= {
                name: self._zeros(name, whole) for name, _ in self._carried if name not in whole
            }
        results = self._run(whole)
        self._state = {name: results[k] for name, k in self._carried}
        return [results[k] for k in self._kept]

    def reset(self) -> None:
        """Goes back to zeros, whose shapes the next frame decides."""
        self._state = {}

    @property
    def state(self) -> dict[str, Array]:
        """A copy, by the inputs' names. Feed it with a frame to go back to it."""
        return {name: np.array(array) for name, array in self._state.items()}

    def _zeros(self, name: str, feed: Mapping[str, Any]) -> Array:
        given = {key: np.shape(array) for key, array in feed.items()}
        sizes, one = feeds.named_sizes(list(self._inputs.values()), given), self._inputs[name]
        shape = [sizes.get(size, size) for size in one.shape]
        if not all(isinstance(size, int) for size in shape):
            raise ValueError(
                f"the model leaves the shape of {name!r} open, as {pairing.text(shape)}: "
                "give its first value with the first frame"
            )
        return np.zeros(shape, feeds.dtype_of(one))
