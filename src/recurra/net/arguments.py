"""Checks a call's arguments against a spec, and binds them to a schedule's buffers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from recurra.base.checks import (
    HALVES,
    MAX_COUNT,
    States,
    as_array,
    checked_array,
    checked_lengths,
    checked_out,
    checked_packed_lengths,
)
from recurra.base.limits import checked_size, dtype_named
from recurra.base.memory import allocate
from recurra.graph.step import Y
from recurra.graph.trace import X, input_port
from recurra.net.axes import Axes, BatchMajorAxes, PackedAxes, SeqDataAxes, UnbatchedAxes
from recurra.net.binding import Binding
from recurra.net.seqdata import SeqData
from recurra.stack.schedule import RESET, Array, Extent, final_port, initial_port
from recurra.stack.spec import Spec

__all__ = ["Signature", "checked_extent", "checked_lengths"]

_BOOL = np.dtype(bool)


def checked_extent(steps: Any, batch: Any) -> Extent:
    return Extent(
        checked_size("steps", steps, MAX_COUNT, least=0),
        checked_size("batch", batch, MAX_COUNT, least=0),
    )


class Signature:
    """The arguments and results that a spec's calls have, with their checks and allocation."""

    def __init__(self, spec: Spec) -> None:
        self.spec, self.dtype = spec, dtype_named(spec.dtype)
        self.compute_dtype = np.dtype(spec.compute_dtype)
        self.half_dtypes = () if spec.dtype in HALVES else HALVES  # these widen to `dtype` exactly
        self.batch_major = spec.layout == "batch_major"
        self.passes = spec.num_layers * spec.directions
        self.inputs = dict(spec.inputs)
        self.states = [state.name for state in spec.states]
        self.initial_ports = [initial_port(name) for name in self.states]
        self.final_ports = [final_port(name) for name in self.states]
        self._widths = spec.state_sizes
        self._state_dtypes = (*self.half_dtypes, spec.compute_dtype)

    def measure(self, x: Any, lengths: Any) -> tuple[Axes, Array]:
        if isinstance(x, SeqData):
            return self._described(x, lengths)
        if type(x) is not np.ndarray or x.dtype is not self.dtype:
            x = self.checked_data("x", x)
        packed = self.spec.layout == "packed"
        return self._packed(x, lengths) if packed else self._padded(x, lengths), x

    def check(
        self, x: Any, state: Any, lengths: Any, reset: Any, inputs: Any, in_parts: bool = True
    ) -> Binding:
        """A binding of all that a forward run reads."""
        axes, x = self.measure(x, lengths)
        binding = Binding(axes, self.compute_dtype, in_parts)
        binding.read(X, axes.sequence(x))
        if state is not None:
            arrays = self.checked_state("state", state, axes.rows(), x.shape)
            binding.read_state(self.initial_ports, arrays)
        if reset is not None:
            flags = checked_array("reset", reset, _BOOL, axes.leading)
            binding.read(RESET, axes.sequence(flags[..., None]), _BOOL)
        if inputs is not None or self.inputs:
            if not isinstance(inputs, Mapping) or inputs.keys() != self.inputs.keys():
                given = list(inputs) if isinstance(inputs, Mapping) else type(inputs).__name__
                raise ValueError(f"inputs must be a dict of {list(self.inputs)}, got {given}")
            for name, width in self.inputs.items():
                view = self.sequence(axes, f"inputs[{name!r}]", inputs[name], width)
                binding.read(input_port(name), view)
        return binding

    def checked_data(self, name: str, value: Any, shape: tuple[int, ...] | None = None) -> Array:
        return checked_array(name, value, self.dtype, shape, self.half_dtypes)

    def sequence(
        self, axes: Axes, name: str, value: Any, width: int, keep: int | None = None
    ) -> Array:
        """A per-step argument, laid out as x is, with its steps first."""
        shape = (*(axes.kept(keep) if keep else axes.leading), width)
        return axes.sequence(self.checked_data(name, axes.unwrapped(name, value, keep), shape))

    def result(
        self, binding: Binding, port: str, width: int, name: str, out: Any, keep: int | None = None
    ) -> Array:
        """A per-step result with the caller's axes: `out`, which is called `name`, or a new one."""
        axes = binding.axes
        shape = (*(axes.kept(keep) if keep else axes.leading), width)
        if out is None:
            array = allocate("the output" if port == Y else "a gradient", shape, self.dtype)
        else:
            array = checked_out(name, axes.unwrapped(name, out, keep), self.dtype, shape)
            binding.claim(name, array)
        binding.write(port, axes.sequence(array))
        return array

    def output(self, binding: Binding, out: Any) -> Array:
        return self.result(binding, Y, self.spec.output_size, "out", out, self.spec.output_len)

    def finished(self, binding: Binding, y: Array, out: Any) -> Any:
        """The output in the form that x had, once the run is through."""
        binding.finish()
        return binding.axes.wrapped(y, self.spec.output_len, self.spec.fill, True, out)

    def final_state(self, binding: Binding, out: Any) -> States:
        rows = (self.passes, *binding.axes.rows())
        if out is None:  # spelled out, as every small call comes here
            state = tuple([allocate("the state", (*rows, w), self.dtype) for w in self._widths])
        else:
            state = self.state_arrays(binding, [rows] * len(self.states), "state_out", out)
        binding.write_state(self.final_ports, state)
        return state

    def state_arrays(
        self, binding: Binding, rows: Sequence[tuple[int, ...]], name: str, out: Any
    ) -> States:
        """Arrays for a state, with these leading axes: those of `out`, or new ones."""
        shapes = [(*own, width) for own, width in zip(rows, self._widths, strict=True)]
        if out is None:
            return tuple([allocate("the state", shape, self.dtype) for shape in shapes])
        self._check_tuple(name, out)
        return tuple(
            binding.claim(f"{name}[{k}]", checked_out(f"{name}[{k}]", out[k], self.dtype, shape))
            for k, shape in enumerate(shapes)
        )

    def checked_state(
        self,
        name: str,
        state: Any,
        rows: tuple[int, ...],
        x_shape: tuple[int, ...] | None = None,
        may_share: bool = True,
    ) -> list[Array]:
        """An array with no axis of rows is shared by all rows."""
        self._check_tuple(name, state)
        arrays = []
        for k, width in enumerate(self._widths):
            array = checked_array(f"{name}[{k}]", state[k], self.dtype, None, self._state_dtypes)
            if array.shape != (expected := (self.passes, *rows, width)):
                if array.shape != (self.passes, width) or not may_share:
                    cause = f" for x of shape {x_shape}" if x_shape else ""
                    shared = (
                        f", or {(self.passes, width)} for all rows" if rows and may_share else ""
                    )
                    raise ValueError(
                        f"{name}[{k}] has shape {array.shape}; expected {expected}{cause}{shared}"
                    )
                array = np.broadcast_to(array[:, None], expected)
            arrays.append(array)
        return arrays

    def _check_tuple(self, name: str, state: Any) -> None:
        if not isinstance(state, tuple | list) or len(state) != len(self.states):
            given = len(state) if isinstance(state, tuple | list) else type(state).__name__
            raise ValueError(
                f"{name} must be a tuple with an array for each of {self.states}, got {given}"
            )

    def _padded(self, x: Array, lengths: Any) -> Axes:
        shape, width = x.shape, self.spec.input_size
        if len(shape) not in (2, 3) or shape[-1] != width:
            axes = "batch, steps" if self.batch_major else "steps, batch"
            raise ValueError(f"x has shape {shape}; expected ({axes}, {width}) or (steps, {width})")
        kind: type[Axes]
        if len(shape) == 2:
            kind, steps, batch = UnbatchedAxes, shape[0], 1
            lengths = None if lengths is None else as_array("lengths", lengths).ravel()
        elif self.batch_major:
            kind, steps, batch = BatchMajorAxes, shape[1], shape[0]
        else:
            kind, steps, batch = Axes, shape[0], shape[1]
        lengths = None if lengths is None else checked_lengths(lengths, batch, steps)
        return kind(shape[:-1], Extent(steps, batch, lengths))

    def _packed(self, x: Array, lengths: Any) -> Axes:
        if x.ndim != 2 or x.shape[1] != self.spec.input_size:
            raise ValueError(f"x has shape {x.shape}; expected (total, {self.spec.input_size})")
        if lengths is None:
            raise ValueError("layout='packed' needs lengths")
        lengths, live = checked_packed_lengths(lengths, "x", len(x))
        offsets = (live.cumsum() - live).astype(np.int64)
        return PackedAxes(x.shape[:1], Extent(len(live), len(lengths), lengths, offsets))

    def _described(self, x: SeqData, lengths: Any) -> tuple[Axes, Array]:
        if lengths is not None:
            raise ValueError("lengths cannot be given with a SeqData, which has its own")
        if (width := x.sizes["vector"]) != self.spec.input_size:
            raise ValueError(f"x has vectors of size {width}; expected {self.spec.input_size}")
        axes = SeqDataAxes(x)
        # Its array is the caller's, and may have been reshaped in place since it was checked.
        checked_lengths(axes.extent.lengths, axes.extent.batch, axes.extent.steps)
        return axes, self.checked_data("x", x.data)
