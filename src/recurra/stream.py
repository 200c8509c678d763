"""A net that is fed a frame or a chunk at a time."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np
from numpy import empty, ndarray
from numpy.typing import ArrayLike

from recurra.arguments import Signature, State, apart_from, as_array, checked_array, checked_out
from recurra.backend import Program
from recurra.graph.step import Y
from recurra.limits import allocate, checked_size
from recurra.schedule import RESET, Array, Extent, plain_ports

_MAX_BATCH = 1 << 40


class Stream:
    """Made by `net.stream`. It holds one state, so use it from one thread at a time."""

    def __init__(self, signature: Signature, program: Program, packed: Any, batch: int) -> None:
        spec = signature.spec
        if spec.direction != "forward" or spec.layout == "packed":
            raise ValueError(
                "a stream needs direction='forward' and a padded layout; "
                f"got direction={spec.direction!r}, layout={spec.layout!r}"
            )
        self._signature, self._program, self._packed = signature, program, packed
        self._dtype = signature.dtype
        self._allocate(checked_size("batch", batch, _MAX_BATCH, least=0))
        self.reset()

    def step(
        self,
        x: ArrayLike,
        *,
        lengths: ArrayLike | None = None,
        reset: ArrayLike | None = None,
        inputs: Mapping[str, ArrayLike] | None = None,
        out: Array | None = None,
    ) -> Array:
        """The output for a frame `[batch, input]`, or for a chunk laid out as for the net.

        A stream of one row also takes `[input]`. Rows of length 0 keep their state.
        """
        if (
            type(x) is ndarray
            and x.shape == self._plain_frame
            and x.dtype is self._dtype
            and lengths is None
            and reset is None
            and inputs is None
        ):
            if out is None:
                self._step(x, out := empty(self._output_shape, self._dtype))
                return out
            y = checked_out("out", out, self._dtype, self._output_shape)
            self._step(x.copy() if np.may_share_memory(x, y) else x, y)
            return out
        return self._run(checked_array("x", x, self._dtype), lengths, reset, inputs, out)

    @property
    def batch(self) -> int:
        return self._output_shape[0]

    @property
    def state(self) -> State:
        """A copy of the state, in the form that the net takes and returns. It can be assigned."""
        return tuple(array.copy() for array in self._state)

    @state.setter
    def state(self, state: State) -> None:
        arrays = self._signature.checked_state("state", state, self._state[0].shape[:2])
        for own, array in zip(self._state, arrays, strict=True):
            own[:] = array

    def reset(self, rows: ArrayLike | None = None) -> None:
        """Gives all rows, or those chosen by indices or a boolean mask, their initial values."""
        chosen = slice(None) if rows is None else self._rows(rows)
        for array, state in zip(self._state, self._signature.spec.cell.states, strict=True):
            array[:, chosen] = state.initial

    def reorder(self, rows: ArrayLike) -> None:
        """Row `k` takes the state of row `rows[k]`. Rows may repeat, and their count may change."""
        chosen = self._rows(rows)
        state = tuple(array[:, chosen] for array in self._state)
        if len(chosen) != self.batch:
            self._allocate(len(chosen))
        self.state = state

    def __deepcopy__(self, memo: object = None) -> Stream:
        """A stream of the same net that goes on from the same state, on its own."""
        twin = Stream(self._signature, self._program, self._packed, self.batch)
        twin.state = self.state
        return twin

    __copy__ = __deepcopy__

    def __reduce__(self) -> NoReturn:
        raise TypeError("a stream cannot be pickled; pickle its net and its .state")

    def _allocate(self, batch: int) -> None:
        signature, spec = self._signature, self._signature.spec
        shapes = [(signature.passes, batch, width) for width in spec.state_sizes]
        self._state = [allocate("the state", shape, self._dtype) for shape in shapes]
        run = self._program.bind(Extent(1, batch), plain_ports(signature.states), self._packed)
        self._step = functools.partial(run, *self._state, *self._state)
        self._plain_frame = None if signature.inputs else (batch, spec.input_size)
        self._output_shape = (batch, spec.output_size)

    def _rows(self, rows: ArrayLike) -> Array:
        array = np.atleast_1d(as_array("rows", rows))
        if array.dtype == bool:
            return np.flatnonzero(checked_array("rows", array, array.dtype, (self.batch,)))
        if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
            raise TypeError(f"rows must be a list of integers or booleans, got {rows!r}")
        if (wrong := (array < 0) | (array >= self.batch)).any():
            raise ValueError(f"rows holds {array[wrong][0]}; expected 0 to {self.batch - 1}")
        return array.astype(np.intp)

    def _run(self, x: Array, lengths: Any, reset: Any, inputs: Any, out: Any) -> Array:
        signature, spec = self._signature, self._signature.spec
        leading, axis = x.shape[:-1], 1 if signature.batch_major else 0
        frame = leading == (self.batch,) or (leading == () and self.batch == 1)
        chunk = len(leading) == 2 and leading[1 - axis] == self.batch
        if not (frame or chunk) or x.shape[-1:] != (spec.input_size,):
            axes = f"{self.batch}, steps" if axis else f"steps, {self.batch}"
            raise ValueError(
                f"x has shape {x.shape}; expected a frame ({self.batch}, {spec.input_size}) "
                f"or a chunk ({axes}, {spec.input_size})"
            )
        shape = (*leading, spec.output_size)
        if out is None:
            out = allocate("the output", shape, self._dtype)
        y = checked_out("out", out, self._dtype, shape)

        def as_chunk(array: Array) -> Array:
            return array if chunk else np.expand_dims(np.atleast_2d(array), axis)

        if frame and reset is not None:
            reset = as_chunk(
                checked_array(RESET, as_array(RESET, reset), np.dtype(bool), leading)[..., None]
            )[..., 0]
        if frame and isinstance(inputs, Mapping):
            inputs = {
                name: as_chunk(checked_array(f"inputs[{name!r}]", value, self._dtype))
                for name, value in inputs.items()
            }
        call, buffers = signature.check(as_chunk(x), None, lengths, reset, inputs)
        buffers = apart_from(y, buffers)
        buffers[Y] = call.time_major(as_chunk(y))
        # The state changes only once the whole chunk is done, so Ctrl-C leaves it as it was.
        buffers |= dict(zip(signature.initial_ports, self._state, strict=True))
        final = call.new_state(signature.final_ports, buffers)
        self._program.run(call.extent, buffers, self._packed)
        self.state = final
        return out  # type: ignore[no-any-return]
