"""A stack of recurrent layers with its weights, ready to run."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike

from recurra import storage
from recurra.backends import dispatch
from recurra.backends.interface import Explanation
from recurra.base.checks import States, check_type
from recurra.net.arguments import Signature, checked_extent
from recurra.net.axes import Axes
from recurra.net.seqdata import SeqData
from recurra.net.stream import Stream
from recurra.stack import schedule, weight_dtypes
from recurra.stack.schedule import Array
from recurra.stack.spec import Spec, has_axes
from recurra.stack.weights import checked_weights

_SMALL_OUTPUT = 1 << 18  # elements; the checks of a larger call cost next to nothing
_MOST_FAST_PATHS = 32


class Net:
    """Immutable: the weights are copied and packed once. Many threads may call one net."""

    __slots__ = (
        "__weakref__",
        "_algorithm",
        "_backend",
        "_fast_paths",
        "_packed",
        "_program",
        "_signature",
        "_weights",
    )

    def __init__(
        self,
        spec: Spec,
        weights: Mapping[str, ArrayLike],
        *,
        backend: str = "auto",
        algorithm: str = "auto",
    ) -> None:
        check_type("spec", spec, Spec)
        self._signature, self._backend, self._algorithm = Signature(spec), backend, algorithm
        self._weights = weight_dtypes.rounded(spec, checked_weights(spec, weights, copy=True))
        for array in self._weights.values():
            array.flags.writeable = False
        self._program = dispatch.program(schedule.inference(spec), backend, algorithm)
        self._packed = self._program.pack(self._weights)
        self._fast_paths: dict[tuple[int, ...], Callable[..., tuple[Array, States] | None]] = {}

    @property
    def spec(self) -> Spec:
        return self._signature.spec

    @property
    def weights(self) -> Mapping[str, Array]:
        return MappingProxyType(self._weights)

    @overload
    def __call__(
        self, x: SeqData, state: States | None = None, **options: Any
    ) -> tuple[SeqData, States]: ...

    @overload
    def __call__(
        self, x: ArrayLike, state: States | None = None, **options: Any
    ) -> tuple[Array, States]: ...

    def __call__(  # type: ignore[misc]
        self,
        x: ArrayLike | SeqData,
        state: States | None = None,
        *,
        lengths: ArrayLike | None = None,
        reset: ArrayLike | None = None,
        inputs: Mapping[str, ArrayLike | SeqData] | None = None,
        out: Array | SeqData | None = None,
        state_out: States | None = None,
        workspace: Array | None = None,
    ) -> tuple[Array | SeqData, States]:
        """The output at every step, and the state after each row's last step.

        A cell with several outputs gives a tuple of them.
        """
        plain = lengths is None and inputs is None and type(x) is np.ndarray
        if plain and reset is None and out is None and state_out is None and workspace is None:
            fast_path = self._fast_paths.get(x.shape)  # type: ignore[union-attr]
            if fast_path and (result := fast_path(x, state)):
                return result
        signature = self._signature
        binding = signature.check(x, state, lengths, reset, inputs)
        y = signature.output(binding, out)
        final = signature.final_state(binding, state_out)
        if workspace is not None:
            binding.use_workspace(workspace, self._program.workspace_size(binding.axes.extent))
        binding.run(self._program.run, self._packed)
        if plain and y.ndim == 3 and y.size <= _SMALL_OUTPUT and y.dtype == signature.compute_dtype:
            self._add_fast_path(binding.axes, y, final)
        return signature.finished(binding, y, out), final

    def stream(self, batch: int = 1) -> Stream:
        """A stream of `batch` rows that keeps its state from call to call."""
        return Stream(self, self._signature, self._program, self._packed, batch)

    def explain(self, x: ArrayLike | SeqData, *, lengths: ArrayLike | None = None) -> Explanation:
        """Which back end and algorithm would run this call, and why. Nothing is run."""
        extent = self._signature.measure(x, lengths)[0].part(0)
        stack = schedule.inference(self.spec)
        return dispatch.explain(stack, extent, self._backend, self._algorithm)

    def workspace_size(self, steps: int, batch: int) -> int:
        """The bytes of `workspace` for any call of at most this size, at today's thread count."""
        return self._program.workspace_size(checked_extent(steps, batch))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the spec and the weights as one safetensors file, which `recurra.load` reads."""
        storage.save(path, self.spec, self._weights)

    def _add_fast_path(self, axes: Axes, y: Array, final: States) -> None:
        """Caches a bound call for this shape of x, so that later small calls skip most checks."""
        shape = (*axes.leading, self.spec.input_size)
        if shape in self._fast_paths or has_axes(self.spec):
            return
        ports = schedule.plain_ports(self._signature.states)
        run, empty = self._program.bind(axes.extent, ports, self._packed), np.empty
        dtype, swap, output_shape = y.dtype, self._signature.batch_major, y.shape
        shapes, absent = [array.shape for array in final], [None] * len(final)

        def fast_path(x: Array, state: Any) -> tuple[Array, States] | None:
            if x.dtype is not dtype:
                return None
            if state is None:
                state = absent
            elif type(state) is not tuple or shapes != [
                type(a) is np.ndarray and a.dtype is dtype and a.shape for a in state
            ]:
                return None
            y, final = empty(output_shape, dtype), tuple([empty(s, dtype) for s in shapes])
            if swap:
                run(*state, *final, x.swapaxes(0, 1), y.swapaxes(0, 1))
            else:
                run(*state, *final, x, y)
            return y, final

        if len(self._fast_paths) >= _MOST_FAST_PATHS:
            self._fast_paths.clear()
        self._fast_paths[shape] = fast_path

    def __reduce__(self) -> tuple[Any, ...]:
        spec = storage.PortableSpec(self.spec, main_by_name=False)
        return _rebuilt, (spec, self._weights, self._backend, self._algorithm)

    def __deepcopy__(self, memo: object = None) -> Net:
        return self

    __copy__ = __deepcopy__

    def __repr__(self) -> str:
        return f"Net({self.spec})"


def _rebuilt(spec: Spec, weights: Mapping[str, Array], backend: str, algorithm: str) -> Net:
    return Net(spec, weights, backend=backend, algorithm=algorithm)
