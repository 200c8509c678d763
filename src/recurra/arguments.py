"""Checks a call's arguments, and lays them out as a schedule's buffers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from recurra.graph.trace import X, input_port
from recurra.limits import allocate, require_memory
from recurra.schedule import RESET, Array, Extent, final_port, initial_port
from recurra.spec import Spec

State = tuple[Array, ...]
_BOOL = np.dtype(bool)


def as_array(name: str, value: Any) -> Array:
    if isinstance(value, np.ndarray) and hasattr(value, "mask"):
        raise TypeError(f"{name} is a masked array; use lengths to leave steps out")
    try:
        return np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is not a regular array of numbers: {error}") from None


def checked_array(
    name: str, value: Any, dtype: np.dtype[Any], shape: tuple[int, ...] | None = None
) -> Array:
    """Lists are converted. Arrays are not, as a silent cast would cost time or precision."""
    is_list = isinstance(value, list | tuple)
    if not is_list and not hasattr(value, "__array__"):
        raise TypeError(f"{name} must be an array, got {type(value).__name__}")
    array = as_array(name, value)
    if is_list and (not array.size or np.can_cast(array.dtype, dtype, "same_kind")):
        array = array.astype(dtype)
    if array.dtype != dtype:
        raise TypeError(f"{name} has dtype {array.dtype}; expected {dtype}")
    if shape is not None and array.shape != shape:
        raise ValueError(f"{name} has shape {array.shape}; expected {shape}")
    return array


def checked_out(name: str, out: Any, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
    if not isinstance(out, np.ndarray):
        raise TypeError(f"{name} must be a NumPy array, got {type(out).__name__}")
    array = checked_array(name, out, dtype, shape)
    if not array.flags.writeable:
        raise ValueError(f"{name} is read-only")
    if not array.flags.forc and _overlaps_itself(array):
        raise ValueError(f"{name} is a broadcast or overlapping view: its elements share memory")
    return array


def _overlaps_itself(array: Array) -> bool:
    covered = array.itemsize
    for stride, size in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if size > 1 and stride < covered:
            return True
        covered += stride * (size - 1)
    return False


def apart_from(out: Array, buffers: dict[str, Array]) -> dict[str, Array]:
    """The buffers that a call reads, with copies of those that writing `out` could change."""
    return {k: a.copy() if np.may_share_memory(a, out) else a for k, a in buffers.items()}


def checked_weights(spec: Spec, weights: Any, copy: bool) -> dict[str, Array]:
    """The weights as C-contiguous arrays of the spec's dtype."""
    if not isinstance(weights, Mapping):
        raise TypeError(f"weights must map names to arrays, got {type(weights).__name__}")
    missing = [name for name in spec.parameters if name not in weights]
    extra = [name for name in weights if name not in spec.parameters]
    if missing or extra:
        raise ValueError(f"weights do not fit the spec: missing {missing}, unexpected {extra}")
    arrays = {name: as_array(f"weights[{name!r}]", weights[name]) for name in spec.parameters}
    for name, array in arrays.items():
        if not np.can_cast(array.dtype, spec.dtype, "same_kind"):
            raise TypeError(f"weights[{name!r}] has dtype {array.dtype}; expected real numbers")
        if array.shape != (shape := spec.parameters[name].shape):
            raise ValueError(f"weights[{name!r}] has shape {array.shape}; expected {shape}")
    size = sum(array.size for array in arrays.values()) * np.dtype(spec.dtype).itemsize
    require_memory("the weights, with their packed copy,", 2 * size)
    return {n: np.array(a, spec.dtype, order="C", copy=copy or None) for n, a in arrays.items()}


def checked_lengths(lengths: Any, batch: int | None, steps: int) -> Array:
    array = as_array("lengths", lengths)
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"lengths has dtype {array.dtype}; expected integers")
    if array.ndim != 1 or batch not in (None, len(array)):
        raise ValueError(f"lengths has shape {array.shape}; expected ({batch or 'batch'},)")
    if (wrong := (array < 0) | (array > steps)).any():
        row = int(wrong.argmax())
        raise ValueError(f"lengths[{row}] is {array[row]}; expected 0 to {steps}, the steps in x")
    return array.astype(np.int64)


class Call(NamedTuple):
    """The checked shape of one call, and the way between the user's axes and a schedule's."""

    signature: Signature
    extent: Extent
    leading: tuple[int, ...]  # the shape of x without its last axis
    unbatched: bool

    def time_major(self, array: Array) -> Array:
        if self.unbatched:
            return array[:, None]
        return array.swapaxes(0, 1) if self.signature.batch_major else array

    def sequence(self, name: str, value: Any, width: int) -> Array:
        shape = (*self.leading, width)
        return self.time_major(checked_array(name, value, self.signature.dtype, shape))

    def result(self, name: str, width: int, out: Any = None) -> Array:
        """A per-step array with the user's axes."""
        shape, dtype = (*self.leading, width), self.signature.dtype
        return (
            allocate(name, shape, dtype) if out is None else checked_out("out", out, dtype, shape)
        )

    def read_state(
        self, name: str, state: Any, ports: Sequence[str], buffers: dict[str, Any]
    ) -> None:
        arrays = self.signature.checked_state(name, state, self._rows(), self.leading)
        for port, array in zip(ports, arrays, strict=True):
            buffers[port] = array[:, None] if self.unbatched else array

    def new_state(self, ports: Sequence[str], buffers: dict[str, Any]) -> State:
        state, rows, dtype = [], self._rows(), self.signature.dtype
        for port, width in zip(ports, self.signature.spec.state_sizes, strict=True):
            state.append(array := allocate("the state", (*rows, width), dtype))
            buffers[port] = array[:, None] if self.unbatched else array
        return tuple(state)

    def _rows(self) -> tuple[int, ...]:
        passes = self.signature.passes
        return (passes,) if self.unbatched else (passes, self.extent.batch)


class Signature:
    """What a spec asks of each call."""

    def __init__(self, spec: Spec) -> None:
        self.spec, self.dtype = spec, np.dtype(spec.dtype)
        self.batch_major = spec.layout == "batch_major"
        self.passes = spec.num_layers * spec.directions
        self.inputs = dict(spec.cell.inputs)
        self.states = [state.name for state in spec.cell.states]
        self.initial_ports = [initial_port(name) for name in self.states]
        self.final_ports = [final_port(name) for name in self.states]

    def measure(self, x: Any, lengths: Any) -> tuple[Call, Array]:
        if type(x) is not np.ndarray or x.dtype is not self.dtype:
            x = checked_array("x", x, self.dtype)
        packed = self.spec.layout == "packed"
        return self._packed(x, lengths) if packed else self._padded(x, lengths), x

    def check(
        self, x: Any, state: Any, lengths: Any, reset: Any, inputs: Any
    ) -> tuple[Call, dict[str, Any]]:
        """The call, and the buffers that it reads."""
        call, x = self.measure(x, lengths)
        buffers = {X: call.time_major(x)}
        if state is not None:
            call.read_state("state", state, self.initial_ports, buffers)
        if reset is not None:
            flags = checked_array("reset", reset, _BOOL, call.leading)
            buffers[RESET] = call.time_major(flags[..., None])
        if inputs is not None or self.inputs:
            if not isinstance(inputs, Mapping) or inputs.keys() != self.inputs.keys():
                given = list(inputs) if isinstance(inputs, Mapping) else type(inputs).__name__
                raise ValueError(f"inputs must be a dict of {list(self.inputs)}, got {given}")
            for name, width in self.inputs.items():
                buffers[input_port(name)] = call.sequence(f"inputs[{name!r}]", inputs[name], width)
        return call, buffers

    def checked_state(
        self, name: str, state: Any, rows: tuple[int, ...], leading: tuple[int, ...] | None = None
    ) -> list[Array]:
        if not isinstance(state, tuple | list) or len(state) != len(self.states):
            given = len(state) if isinstance(state, tuple | list) else type(state).__name__
            raise ValueError(
                f"{name} must be a tuple with an array for each of {self.states}, got {given}"
            )
        arrays = []
        for k, width in enumerate(self.spec.state_sizes):
            arrays.append(array := checked_array(f"{name}[{k}]", state[k], self.dtype))
            if array.shape != (expected := (*rows, width)):
                cause = f" for x of shape {(*leading, self.spec.input_size)}" if leading else ""
                raise ValueError(f"{name}[{k}] has shape {array.shape}; expected {expected}{cause}")
        return arrays

    def _padded(self, x: Array, lengths: Any) -> Call:
        shape, width = x.shape, self.spec.input_size
        if len(shape) not in (2, 3) or shape[-1] != width:
            axes = "batch, steps" if self.batch_major else "steps, batch"
            raise ValueError(f"x has shape {shape}; expected ({axes}, {width}) or (steps, {width})")
        if unbatched := len(shape) == 2:
            steps, batch = shape[0], 1
        else:
            steps, batch = (shape[1], shape[0]) if self.batch_major else shape[:2]
        if lengths is not None:
            lengths = checked_lengths(
                as_array("lengths", lengths).ravel() if unbatched else lengths, batch, steps
            )
        return Call(self, Extent(steps, batch, lengths), shape[:-1], unbatched)

    def _packed(self, x: Array, lengths: Any) -> Call:
        if x.ndim != 2 or x.shape[1] != self.spec.input_size:
            raise ValueError(f"x has shape {x.shape}; expected (total, {self.spec.input_size})")
        if lengths is None:
            raise ValueError("layout='packed' needs lengths")
        lengths = checked_lengths(lengths, None, len(x))
        if (lengths[1:] > lengths[:-1]).any():
            raise ValueError("lengths must not increase from row to row with layout='packed'")
        if lengths.sum() != len(x):
            raise ValueError(f"lengths add up to {lengths.sum()}; expected {len(x)}, the rows of x")
        steps = int(lengths[0]) if len(lengths) else 0
        live = len(lengths) - np.bincount(lengths).cumsum()[:steps]
        offsets = (live.cumsum() - live).astype(np.int64)
        return Call(self, Extent(steps, len(lengths), lengths, offsets), x.shape[:1], False)
