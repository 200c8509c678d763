"""A net that is fed a frame or a chunk at a time."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping
from typing import Any, Protocol, overload

import numpy as np
from numpy import empty, ndarray
from numpy.typing import ArrayLike

from recurra.backends.interface import NumpyProgram
from recurra.base.checks import States, as_array, checked_array, checked_out
from recurra.base.limits import checked_size
from recurra.base.memory import allocate
from recurra.graph.cell import initial_values
from recurra.net.arguments import Signature
from recurra.net.seqdata import SeqData
from recurra.stack.schedule import RESET, Array, Extent, plain_ports
from recurra.stack.spec import has_axes

_MAX_BATCH = 1 << 40


class _StreamSource(Protocol):
    def stream(self, batch: int) -> Stream: ...


class Stream:
    """Made by `net.stream`. It holds one state, so use it from one thread at a time.

    The states lie side by side in one array. So each change to them is a single assignment, which
    Ctrl-C cannot cut in two.
    """

    def __init__(
        self,
        net: _StreamSource,
        signature: Signature,
        program: NumpyProgram,
        packed: Any,
        batch: int,
    ) -> None:
        spec = signature.spec
        if spec.direction != "forward" or spec.layout == "packed":
            raise ValueError(
                "a stream needs direction='forward' and a padded layout; "
                f"got direction={spec.direction!r}, layout={spec.layout!r}"
            )
        self._signature, self._program, self._packed = signature, program, packed
        self._net, self._dtype = net, signature.compute_dtype
        edges = itertools.accumulate(spec.state_sizes, initial=0)
        self._columns = [slice(*pair) for pair in itertools.pairwise(edges)]
        declared = [initial_values(state, spec.hidden_size) for state in spec.states]
        self._initial = np.concatenate(declared, dtype=self._dtype)
        rows = checked_size("batch", batch, _MAX_BATCH, least=0)
        self._hold(allocate("the state", (signature.passes, rows, len(self._initial)), self._dtype))
        self.reset()

    @overload
    def step(self, x: SeqData, **options: Any) -> SeqData: ...

    @overload
    def step(self, x: ArrayLike, **options: Any) -> Array: ...

    def step(  # type: ignore[misc]
        self,
        x: ArrayLike | SeqData,
        *,
        lengths: ArrayLike | None = None,
        reset: ArrayLike | None = None,
        inputs: Mapping[str, ArrayLike | SeqData] | None = None,
        out: Array | SeqData | None = None,
    ) -> Array | SeqData:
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
        if not isinstance(x, SeqData):
            x = self._signature.checked_data("x", x)
            if x.ndim != 3:
                y = self._frame(x, lengths, reset, inputs, out)
                return y if len(self._signature.outputs) == 1 else self._signature.separated(y)  # type: ignore[return-value]
        return self._chunk(x, lengths, reset, inputs, out)

    @property
    def batch(self) -> int:
        return int(self._output_shape[0])

    @property
    def state(self) -> States:
        """A copy of the state, in the net's form and its compute type. It can be assigned."""
        pairs = zip(self._split(self._state), self._signature.spec.state_shapes, strict=True)
        return tuple(array.copy().reshape(array.shape[:2] + shape) for array, shape in pairs)

    @state.setter
    def state(self, state: States) -> None:
        arrays = self._signature.checked_state("state", state, (self.batch,))
        new = np.empty_like(self._state)
        for own, array in zip(self._split(new), arrays, strict=True):
            own[:] = array
        self._state[:] = new

    def reset(self, rows: ArrayLike | None = None) -> None:
        """Gives all rows, or those chosen by indices or a boolean mask, their initial values."""
        if rows is None:
            self._reset(slice(None))
        elif len(chosen := self._rows(rows)) == len(set(chosen.tolist())):
            self._reset(chosen)
        else:
            raise ValueError("rows names a row twice; if it is a mask, make it boolean")

    def reorder(self, rows: ArrayLike) -> None:
        """Row `k` takes the state of row `rows[k]`. Rows may repeat, and their count may change."""
        state = self._state.take(self._rows(rows), axis=1)
        if state.shape == self._state.shape:
            self._state[:] = state
        else:
            self._hold(state)

    def __deepcopy__(self, memo: object = None) -> Stream:
        """A stream of the same net that goes on from the same state, on its own."""
        return _resumed(self._net, self.batch, self.state)

    __copy__ = __deepcopy__

    def __reduce__(self) -> tuple[Any, ...]:
        return _resumed, (self._net, self.batch, self.state)

    def _split(self, state: Array) -> list[Array]:
        return [state[..., columns] for columns in self._columns]

    def _hold(self, state: Array) -> None:
        """Makes `state` the stream's own, and binds the step of one frame to it."""
        signature, spec, batch = self._signature, self._signature.spec, state.shape[1]
        run = self._program.bind(Extent(1, batch), plain_ports(signature.states), self._packed)
        step = functools.partial(run, *self._split(state) * 2)
        plain = (
            not signature.inputs and len(signature.outputs) == 1 and signature.dtype == self._dtype
        )
        # Native code trusts these to agree, so none changes until nothing more can fail.
        self._state, self._step, self._output_shape = state, step, (batch, spec.output_size)
        self._plain_frame = (batch, spec.input_size) if plain else None

    def _reset(self, rows: Array | slice) -> None:
        self._state[:, rows] = self._initial

    def _rows(self, rows: ArrayLike) -> Array:
        array = np.atleast_1d(as_array("rows", rows))
        if array.dtype == bool:
            return np.flatnonzero(checked_array("rows", array, array.dtype, (self.batch,)))
        if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
            raise TypeError(f"rows must be a list of integers or booleans, got {rows!r}")
        if (wrong := (array < 0) | (array >= self.batch)).any():
            raise ValueError(f"rows holds {array[wrong][0]}; expected 0 to {self.batch - 1}")
        return array.astype(np.intp)

    def _frame(self, x: Array, lengths: Any, reset: Any, inputs: Any, out: Any) -> Array:
        signature, spec, leading = self._signature, self._signature.spec, x.shape[:-1]
        fits = leading == (self.batch,) or (leading == () and self.batch == 1)
        if not fits or x.shape[-1:] != (spec.input_size,):
            raise self._wrong_shape(x.shape)
        shape = (*leading, spec.output_size)
        if out is None:
            y = out = allocate("the output", shape, signature.dtype)
        else:
            y = checked_out("out", out, signature.dtype, shape)
        if reset is not None:
            reset = checked_array(RESET, as_array(RESET, reset), np.dtype(bool), leading)
        # A reset made here would outlast a look-up that fails.
        at_once = reset is None or not has_axes(spec)
        if lengths is None and inputs is None and not signature.inputs and at_once:
            if reset is not None:
                self._reset(reset.reshape(-1))
            wide = empty(self._output_shape, self._dtype)
            self._step(np.array(x, self._dtype, ndmin=2), wide)
            y[...] = wide
            return out  # type: ignore[no-any-return]

        def as_chunk(array: Array, name: str | None = None) -> Array:
            """`name` is a further input's."""
            rank = len(signature.inputs[name]) if name in signature.inputs else 1
            rows = array[(None,) * (1 + rank - array.ndim)]
            if name in signature.fixed:
                return rows
            return rows[:, None] if signature.batch_major else rows[None]

        if reset is not None:
            reset = as_chunk(reset[..., None])[..., 0]
        if isinstance(inputs, Mapping):
            inputs = {
                name: as_chunk(signature.checked_data(f"inputs[{name!r}]", value), name)
                for name, value in inputs.items()
            }
        self._chunk(as_chunk(x), lengths, reset, inputs, as_chunk(y))
        return out  # type: ignore[no-any-return]

    def _chunk(
        self, x: Array | SeqData, lengths: Any, reset: Any, inputs: Any, out: Any
    ) -> Array | SeqData:
        signature = self._signature
        if isinstance(x, SeqData):
            if x.lengths.size != self.batch:
                raise ValueError(
                    f"x has {x.lengths.size} rows, batch by beam; expected {self.batch}"
                )
        elif (x.shape[1 - signature.batch_major], x.shape[2]) != (
            self.batch,
            signature.spec.input_size,
        ):
            raise self._wrong_shape(x.shape)
        binding = signature.check(x, None, lengths, reset, inputs)
        binding.read_state(signature.initial_ports, self._split(self._state))
        y = signature.output(binding, out)
        # The state changes only once the whole chunk is done, so Ctrl-C leaves it as it was.
        binding.write_state(signature.final_ports, self._split(final := np.empty_like(self._state)))
        binding.run(self._program.run, self._packed)
        result: Array | SeqData = signature.finished(binding, y, out)
        self._state[:] = final
        return result

    def _wrong_shape(self, shape: tuple[int, ...]) -> ValueError:
        width = self._signature.spec.input_size
        axes = f"{self.batch}, steps" if self._signature.batch_major else f"steps, {self.batch}"
        return ValueError(
            f"x has shape {shape}; expected a frame ({self.batch}, {width}) "
            f"or a chunk ({axes}, {width})"
        )


def _resumed(net: _StreamSource, batch: int, state: States) -> Stream:
    stream = net.stream(batch)
    stream.state = state
    return stream
