"""Checks a call's arguments against a spec, and binds them to a schedule's buffers."""

from __future__ import annotations

import itertools
import math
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
from recurra.graph.derive import gradient_port
from recurra.graph.nodes import Shape
from recurra.graph.step import Y
from recurra.graph.trace import X, input_port
from recurra.net.axes import Axes, BatchMajorAxes, PackedAxes, SeqDataAxes, UnbatchedAxes
from recurra.net.binding import Binding
from recurra.net.seqdata import SeqData, unchecked
from recurra.stack.schedule import RESET, Array, Extent, final_port, initial_port
from recurra.stack.spec import Spec, fixed_inputs, input_shapes, output_sizes

__all__ = ["Signature", "checked_extent", "checked_lengths"]

_BOOL = np.dtype(bool)


def checked_extent(steps: Any, batch: Any) -> Extent:
    return Extent(
        checked_size("steps", steps, MAX_COUNT, least=0),
        checked_size("batch", batch, MAX_COUNT, least=0),
    )


def _flat(array: Array, shape: Shape) -> Array:
    """With one axis for its last ones, which have `shape`."""
    return (
        array if len(shape) == 1 else array.reshape(*array.shape[: -len(shape)], math.prod(shape))
    )


def _check_is_view(name: str, view: Array, array: Array) -> None:
    if view is not array and array.size and not np.may_share_memory(view, array):
        raise ValueError(f"{name} must be C-contiguous within each row")


class Signature:
    """The arguments and results that a spec's calls have, with their checks and allocation."""

    def __init__(self, spec: Spec) -> None:
        self.spec, self.dtype = spec, dtype_named(spec.dtype)
        self.compute_dtype = np.dtype(spec.compute_dtype)
        self.half_dtypes = () if spec.dtype in HALVES else HALVES  # these widen to `dtype` exactly
        self.batch_major = spec.layout == "batch_major"
        self.passes = spec.num_layers * spec.directions
        self.inputs, self.fixed = input_shapes(spec), fixed_inputs(spec)
        edges = itertools.accumulate(output_sizes(spec), initial=0)
        self.outputs = [slice(*pair) for pair in itertools.pairwise(edges)]  # their columns
        self.states = [state.name for state in spec.states]
        self.initial_ports = [initial_port(name) for name in self.states]
        self.final_ports = [final_port(name) for name in self.states]
        self._shapes = spec.state_shapes
        self._has_shaped_states = any(len(shape) > 1 for shape in self._shapes)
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
            for name, shape in self.inputs.items():
                label, value, is_fixed = f"inputs[{name!r}]", inputs[name], name in self.fixed
                if len(shape) == 1 and not is_fixed:
                    view = self.sequence(axes, label, value, shape[0])
                else:
                    value = value if is_fixed else axes.unwrapped(label, value, None)
                    array = self.checked_data(label, value, self._input_shape(axes, name))
                    view = self._input_view(axes, name, array)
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

    def input_gradient(self, binding: Binding, name: str, out: Any) -> Array:
        """The gradient of a further input, with the caller's axes: `out`, or a new array."""
        axes, label = binding.axes, f"out.inputs[{name!r}]"
        shape = self._input_shape(axes, name)
        if out is None:
            array = allocate("a gradient", shape, self.dtype)
        else:
            given = out if name in self.fixed else axes.unwrapped(label, out, None)
            array = binding.claim(label, checked_out(label, given, self.dtype, shape))
        view = self._input_view(axes, name, array)
        _check_is_view(label, view, array)
        binding.write(gradient_port(input_port(name)), view)
        return array

    def output_gradient(self, axes: Axes, dy: Any) -> Array:
        """With its steps first. None stands for zeros, and several outputs have a tuple."""
        keep, count = self.spec.output_len, len(self.outputs)
        if count > 1 and dy is not None and (not isinstance(dy, tuple | list) or len(dy) != count):
            given = len(dy) if isinstance(dy, tuple | list) else type(dy).__name__
            raise ValueError(
                f"dy must be a tuple with an array for each of {count} outputs, got {given}"
            )
        views = []
        for k, part in enumerate(dy if count > 1 and dy is not None else [dy] * count):
            width = self.outputs[k].stop - self.outputs[k].start
            if part is None:
                shape = (*(axes.kept(keep) if keep else axes.leading), width)
                views.append(
                    axes.sequence(np.broadcast_to(np.zeros(width, self.compute_dtype), shape))
                )
            else:
                views.append(
                    self.sequence(axes, f"dy[{k}]" if count > 1 else "dy", part, width, keep)
                )
        return np.concatenate(views, -1, dtype=self.compute_dtype) if count > 1 else views[0]

    def output(self, binding: Binding, out: Any) -> Array:
        return self.result(binding, Y, self.spec.output_size, "out", out, self.spec.output_len)

    def finished(self, binding: Binding, y: Array, out: Any) -> Any:
        """The output in the form that x had, once the run is through."""
        binding.finish()
        whole = binding.axes.wrapped(y, self.spec.output_len, self.spec.fill, True, out)
        return whole if len(self.outputs) == 1 else self.separated(whole)

    def separated(self, y: Any) -> tuple[Any, ...]:
        """A view of each output, from all of them side by side."""
        if isinstance(y, SeqData):
            return tuple(unchecked(y.data[..., k], y.axes, y.lengths, y.fill) for k in self.outputs)
        return tuple(y[..., columns] for columns in self.outputs)

    def final_state(self, binding: Binding, out: Any) -> States:
        rows = (self.passes, *binding.axes.rows())
        if out is None:  # spelled out, as every small call comes here
            state = tuple([allocate("the state", rows + s, self.dtype) for s in self._shapes])
        else:
            state = self.state_arrays(binding, [rows] * len(self.states), "state_out", out)
        binding.write_state(self.final_ports, self.flat(state))
        return state

    def flat(self, state: Sequence[Array]) -> Sequence[Array]:
        """Each array with one axis for its state's own."""
        return list(map(_flat, state, self._shapes)) if self._has_shaped_states else state

    def state_arrays(
        self, binding: Binding, rows: Sequence[tuple[int, ...]], name: str, out: Any
    ) -> States:
        """Arrays for a state, with these leading axes: those of `out`, or new ones."""
        shapes = [own + shape for own, shape in zip(rows, self._shapes, strict=True)]
        if out is None:
            return tuple([allocate("the state", shape, self.dtype) for shape in shapes])
        self._check_tuple(name, out)
        arrays = tuple(
            binding.claim(f"{name}[{k}]", checked_out(f"{name}[{k}]", out[k], self.dtype, shape))
            for k, shape in enumerate(shapes)
        )
        for k, view in enumerate(self.flat(arrays)):
            _check_is_view(f"{name}[{k}]", view, arrays[k])
        return arrays

    def checked_state(
        self,
        name: str,
        state: Any,
        rows: tuple[int, ...],
        x_shape: tuple[int, ...] | None = None,
        may_share: bool = True,
    ) -> list[Array]:
        """The arrays, made `flat`. One with no axis of rows is shared by all rows."""
        self._check_tuple(name, state)
        arrays = []
        for k, shape in enumerate(self._shapes):
            array = checked_array(f"{name}[{k}]", state[k], self.dtype, None, self._state_dtypes)
            if array.shape != (expected := (self.passes, *rows, *shape)):
                if array.shape != (self.passes, *shape) or not may_share:
                    cause = f" for x of shape {x_shape}" if x_shape else ""
                    shared = (
                        f", or {(self.passes, *shape)} for all rows" if rows and may_share else ""
                    )
                    raise ValueError(
                        f"{name}[{k}] has shape {array.shape}; expected {expected}{cause}{shared}"
                    )
                array = np.broadcast_to(array[:, None], expected)
            arrays.append(array if len(shape) == 1 else _flat(array, shape))
        return arrays

    def _input_shape(self, axes: Axes, name: str) -> Shape:
        """A SeqData holds vectors, so beside one a per-step input is flat."""
        shape = self.inputs[name]
        if name in self.fixed:
            return axes.rows() + shape
        return axes.leading + ((math.prod(shape),) if isinstance(axes, SeqDataAxes) else shape)

    def _input_view(self, axes: Axes, name: str, array: Array) -> Array:
        if name in self.fixed:
            return axes.state(_flat(array, self.inputs[name])[None])
        return axes.sequence(_flat(array, array.shape[len(axes.leading) :]))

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
