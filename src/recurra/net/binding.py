"""A call's arrays as a schedule's buffers: views where strides and dtypes allow, else copies."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from recurra.base import memory
from recurra.base.checks import Array, checked_flat
from recurra.net.axes import Axes, folded
from recurra.stack.schedule import WORKSPACE

_MOST_BORROWED = 1 << 23  # bytes; a larger copy gets fresh memory


class Binding:
    """One call's buffers. Bind the inputs, then the outputs; run on `buffers`; then `finish`."""

    __slots__ = (
        "_borrowed",
        "_dtype",
        "_in_parts",
        "_staged",
        "_written",
        "axes",
        "buffers",
        "owned",
    )

    def __init__(self, axes: Axes, dtype: np.dtype[Any], in_parts: bool = False) -> None:
        """`in_parts` promises that the buffers will be used only through `run`."""
        self.axes, self._dtype, self._in_parts = axes, dtype, in_parts and axes.parts > 1
        self.buffers: dict[str, Array] = {}
        self.owned: dict[str, Array] = {}  # the caller's arrays that get written, by argument
        self._borrowed: list[Array] = []
        self._written: list[str] = []
        self._staged: list[tuple[Array, Array]] = []

    def read(self, port: str, view: Array, dtype: np.dtype[Any] | None = None) -> None:
        dtype = self._dtype if dtype is None else dtype
        buffer = view if view.ndim < 4 or self._in_parts else folded(view)
        if buffer is None or view.dtype != dtype:
            copy, buffer = self._temporary(port, view, dtype)
            copy[...] = view
        self.buffers[port] = buffer

    def write(self, port: str, view: Array) -> None:
        buffer = view if view.ndim < 4 or self._in_parts else folded(view)
        if buffer is None or view.dtype != self._dtype:
            copy, buffer = self._temporary(port, view, self._dtype)
            self._staged.append((view, copy))
        self._written.append(port)
        self.buffers[port] = buffer

    def read_state(self, ports: Sequence[str], arrays: Sequence[Array]) -> None:
        for port, array in zip(ports, arrays, strict=True):
            self.read(port, self.axes.state(array))

    def write_state(self, ports: Sequence[str], arrays: Sequence[Array]) -> None:
        for port, array in zip(ports, arrays, strict=True):
            self.write(port, self.axes.state(array))

    def claim(self, name: str, array: Array) -> Array:
        """Makes a caller's array safe to write: what is read from the same memory is copied."""
        for other, owned in self.owned.items():
            if np.may_share_memory(array, owned) and np.shares_memory(array, owned):
                raise ValueError(f"{name} shares memory with {other}")
        for port, buffer in self.buffers.items():
            if port not in self._written and np.may_share_memory(array, buffer):
                self.buffers[port] = buffer.copy()
        self.owned[name] = array
        return array

    def use_workspace(self, workspace: Any, needed: int) -> None:
        array = checked_flat(WORKSPACE, workspace, np.uint8, needed, "workspace_size")
        self.buffers[WORKSPACE] = self.claim(WORKSPACE, array)
        self._written.append(WORKSPACE)

    def check_apart(self, label: str, arrays: Mapping[str, Array]) -> None:
        for name, owned in self.owned.items():
            for key, array in arrays.items():
                if np.may_share_memory(owned, array):
                    raise ValueError(f"{name} shares memory with {label}[{key!r}]")

    def run(self, run: Callable[..., None], weights: Any) -> None:
        """Calls a program's `run`, once for each part."""
        if not self._in_parts:
            run(self.axes.extent, self.buffers, weights)
            return
        for number in range(self.axes.parts):
            extent = self.axes.part(number)
            rows = slice(number * extent.batch, (number + 1) * extent.batch)
            buffers = {
                port: array if port == WORKSPACE else array[:, number if array.ndim == 4 else rows]
                for port, array in self.buffers.items()
            }
            run(extent, buffers, weights)

    def finish(self) -> None:
        for view, copy in self._staged:
            view[...] = copy
        while self._borrowed:  # last first, so that a like call gets each for the same use
            memory.buffers.give_back(self._borrowed.pop())

    def _temporary(self, port: str, view: Array, dtype: np.dtype[Any]) -> tuple[Array, Array]:
        """An array that lasts until `finish`, in the shape of `view` and as a buffer."""
        if (size := view.size * dtype.itemsize) > _MOST_BORROWED:
            copy = memory.allocate(f"a copy of {port}", view.shape, dtype)
        else:
            self._borrowed.append(block := memory.borrow_buffer("a copy", size))
            copy = np.ndarray(view.shape, dtype, block)
        buffer = folded(copy)
        assert buffer is not None
        return copy, buffer
