"""What a forward run leaves behind, and the two backward steps that read it."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import ArrayLike

from recurra.base.checks import States, check_names, checked_flat, checked_target
from recurra.base.limits import checked_choice
from recurra.base.memory import WORTH_HUGE_PAGES, allocate, lease
from recurra.graph.derive import gradient_port
from recurra.graph.step import Y
from recurra.graph.trace import X, input_port
from recurra.net.binding import Binding
from recurra.net.seqdata import SeqData
from recurra.stack.schedule import RESET, TAPE, Array, Extent, final_port, initial_port
from recurra.train.trainer import Trainer

Arrays = dict[str, Array]
_STAMP = 16  # elements


class DataGradients(NamedTuple):
    """Each is laid out as the argument of that name, or is None if it was frozen."""

    x: Any
    state: States | None
    inputs: dict[str, Any] | None


_FRESH = DataGradients(None, None, None)


class TapeBuffer:
    """A tape's memory, which may be the caller's. A random stamp in front shows any reuse of it."""

    def __init__(self, trainer: Trainer, extent: Extent, buffer: Any = None) -> None:
        needed, dtype = self.size(trainer, extent), trainer.spec.compute_dtype
        if buffer is None:
            large = needed * np.dtype(dtype).itemsize >= WORTH_HUGE_PAGES  # fresh pages are slow
            source = lease if large else allocate
            buffer = source("the tape (recompute= makes it smaller)", (needed,), dtype)
        self._buffer = checked_flat("buffer", buffer, dtype, needed, "tape_size")[:needed]
        self._head, self.tape = self._buffer[:_STAMP].view(np.uint8), self._buffer[_STAMP:]
        self._stamp = os.urandom(len(self._head))

    @staticmethod
    def size(trainer: Trainer, extent: Extent) -> int:
        return _STAMP + trainer.forward.tape_size(extent)

    def check_apart(self, arrays: Mapping[str, Array]) -> None:
        for name, array in arrays.items():
            if np.may_share_memory(array, self._buffer):
                raise ValueError(f"{name} shares memory with the tape's buffer")

    def stamp(self) -> None:
        self._head[:] = np.frombuffer(self._stamp, np.uint8)

    def check_stamp(self) -> None:
        if self._head.tobytes() != self._stamp:
            raise RuntimeError("the tape's buffer has been overwritten since its forward call")


class Tape:
    """Made by `recurra.train.forward`. Use it from one thread at a time."""

    def __init__(
        self,
        forward: Binding,
        trainer: Trainer,
        memory: TapeBuffer,
        weights: Arrays,
        shared: Sequence[int],
    ) -> None:
        self._signature, self._axes = trainer.signature, forward.axes
        self._trainer, self._memory, self._weights = trainer, memory, weights
        self._shared = shared  # the states whose initial value all rows had in common
        self._reset = {RESET: forward.buffers[RESET].copy()} if RESET in forward.buffers else {}
        self._has_data = False

    def backward_data(
        self,
        dy: ArrayLike | SeqData | Sequence[ArrayLike | SeqData | None] | None,
        dstate: States | None = None,
        *,
        out: DataGradients | None = None,
        workspace: Array | None = None,
    ) -> DataGradients:
        """From the gradients of the output and of the final state; None stands for zeros.

        `out` holds arrays to write to, or None where a fresh one will do. This may be called again
        with other gradients.
        """
        signature, axes, trainer = self._signature, self._axes, self._trainer
        binding, out = self._reading(dy, dstate), self._checked_out(out)
        dx, targets = None, out.inputs or {}
        if trainer.x:
            dx = signature.result(
                binding, gradient_port(X), trainer.spec.input_size, "out.x", out.x
            )
        dinputs = {
            name: signature.input_gradient(binding, name, targets.get(name))
            for name in (signature.inputs if trainer.inputs else ())
        }
        dinitial, each_row = self._state_result(binding, out.state) if trainer.state else ((), ())
        self._use_workspace(binding, workspace, {})
        self._memory.check_stamp()

        self._has_data = False  # until the run is through, as Ctrl-C may cut it short
        for name in dinputs:
            binding.buffers[gradient_port(input_port(name))].fill(0)  # every pass adds its share
        buffers = binding.buffers | self._reset | {TAPE: self._memory.tape}
        trainer.backward_data.run(axes.extent, buffers, self._weights)
        self._has_data = True

        binding.finish()
        for total, rows in zip(dinitial, each_row, strict=True):
            if total is not rows:
                total[...] = rows.sum(1)
        for name in dinputs.keys() - signature.fixed:
            dinputs[name] = axes.wrapped(dinputs[name], None, 0.0, False, targets.get(name))
        dx = None if dx is None else axes.wrapped(dx, None, 0.0, False, out.x)
        return DataGradients(dx, dinitial or None, dinputs or None)

    def backward_weights(
        self,
        into: Mapping[str, Array] | None = None,
        *,
        mode: str = "set",
        workspace: Array | None = None,
    ) -> dict[str, Array]:
        """The gradients, for the latest `backward_data`, of the weights that are not frozen.

        They are fresh arrays, or those of `into`, which `mode` says to "set" or to "add" to.
        """
        checked_choice("mode", mode, ("set", "add"))
        if not self._has_data:
            raise RuntimeError("backward_weights needs backward_data to have run on this tape")
        if into is None and mode == "add":
            raise ValueError("mode='add' needs into, the gradients to add to")
        self._memory.check_stamp()
        if into is None:
            gradients = {name: np.empty_like(self._weights[name]) for name in self._trainer.weights}
        else:
            gradients = self._checked_gradients(into)
        buffers = {TAPE: self._memory.tape}
        if workspace is not None:
            binding = Binding(self._axes, self._signature.compute_dtype)
            self._use_workspace(binding, workspace, gradients)
            buffers |= binding.buffers
        if mode == "set":
            for gradient in gradients.values():
                gradient.fill(0)
        if program := self._trainer.backward_weights:
            program.run(self._axes.extent, buffers, self._weights, gradients)
        return gradients

    def __reduce__(self) -> NoReturn:
        raise TypeError("a tape cannot be copied or pickled; run forward again")

    def _reading(self, dy: Any, dstate: Any) -> Binding:
        signature, axes = self._signature, self._axes
        binding, view = Binding(axes, signature.compute_dtype), signature.output_gradient(axes, dy)
        self._memory.check_apart({"dy": view})
        binding.read(gradient_port(Y), view)
        if dstate is not None:
            arrays = signature.checked_state("dstate", dstate, axes.rows(), may_share=False)
            binding.read_state([initial_port(gradient_port(s)) for s in signature.states], arrays)
        return binding

    def _checked_out(self, out: Any) -> DataGradients:
        if out is None:
            return _FRESH
        if not isinstance(out, tuple) or len(out) != len(DataGradients._fields):
            raise TypeError(f"out must be a tuple (x, state, inputs), got {type(out).__name__}")
        checked, names = DataGradients(*out), self._signature.inputs.keys()
        for group, given in checked._asdict().items():
            if given is not None and not getattr(self._trainer, group):
                raise ValueError(f"out.{group} must be None, as there is no gradient of {group}")
        if checked.inputs is not None and not (
            isinstance(checked.inputs, Mapping) and checked.inputs.keys() <= names
        ):
            raise ValueError(f"out.inputs must be a dict of {list(names)}")
        return checked

    def _state_result(self, binding: Binding, out: Any) -> tuple[States, Sequence[Array]]:
        """The gradients as the caller gets them, and those of each row, where they differ."""
        signature, shapes = self._signature, self._trainer.spec.state_shapes
        whole = (signature.passes, *self._axes.rows())
        rows = [whole[:1] if k in self._shared else whole for k in range(len(shapes))]
        totals = signature.state_arrays(binding, rows, "out.state", out)
        each_row = list(totals)
        for k in self._shared:
            each_row[k] = allocate("the state", whole + shapes[k], signature.compute_dtype)
        ports = [final_port(gradient_port(state)) for state in signature.states]
        binding.write_state(ports, signature.flat(each_row))
        return totals, each_row

    def _use_workspace(self, binding: Binding, workspace: Any, gradients: Arrays) -> None:
        """Also checks that nothing that the caller wants written is in use."""
        if workspace is not None:
            binding.use_workspace(workspace, self._trainer.workspace_size(self._axes.extent))
        if binding.owned:
            binding.check_apart("weights", self._weights)
            binding.check_apart("into", gradients)
            self._memory.check_apart(binding.owned)

    def _checked_gradients(self, into: Any) -> Arrays:
        if not isinstance(into, Mapping):
            raise TypeError(f"into must map names to arrays, got {type(into).__name__}")
        check_names("into does not fit the spec", into, self._trainer.weights, self._weights)
        gradients = {}
        for name in self._trainer.weights:
            label, weight = f"into[{name!r}]", self._weights[name]
            array = checked_target(label, into[name], weight.dtype, weight.shape)
            if np.may_share_memory(array, weight):
                raise ValueError(f"{label} shares memory with the weight itself")
            self._memory.check_apart({label: array})
            gradients[name] = array
        return gradients
