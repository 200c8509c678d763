"""What a forward run leaves behind, and the two backward steps that read it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import ArrayLike

from recurra.base.checks import States, check_names, checked_target
from recurra.base.limits import allocate, checked_choice
from recurra.graph.derive import gradient_port
from recurra.graph.step import Y
from recurra.graph.trace import X, input_port
from recurra.net.binding import Binding
from recurra.net.seqdata import SeqData
from recurra.stack.schedule import RESET, Array, final_port, initial_port
from recurra.train.memory import Memory
from recurra.train.spans import Spans
from recurra.train.wanted import Wanted
from recurra.train.whole import Arrays, Whole


class DataGradients(NamedTuple):
    """Each is laid out as the argument of that name, or is None if it was frozen."""

    x: Any
    state: States | None
    inputs: dict[str, Any] | None


_FRESH = DataGradients(None, None, None)


class Tape:
    """Made by `recurra.train.forward`. Use it from one thread at a time."""

    def __init__(
        self,
        forward: Binding,
        wanted: Wanted,
        method: Whole | Spans,
        memory: Memory,
        weights: Arrays,
        shared: Sequence[int],
    ) -> None:
        self._signature, self._axes = wanted.signature, forward.axes
        self._wanted, self._method, self._memory, self._weights = wanted, method, memory, weights
        self._shared = shared  # the states whose initial value all rows had in common
        self._reset = {RESET: forward.buffers[RESET].copy()} if RESET in forward.buffers else {}
        self._has_data = False

    def backward_data(
        self,
        dy: ArrayLike | SeqData | None,
        dstate: States | None = None,
        *,
        out: DataGradients | None = None,
        workspace: Array | None = None,
    ) -> DataGradients:
        """From the gradients of the output and of the final state; None stands for zeros.

        `out` holds arrays to write to, or None where a fresh one will do. This may be called again
        with other gradients.
        """
        signature, axes, wanted = self._signature, self._axes, self._wanted
        binding, out = self._reading(dy, dstate), self._checked_out(out)
        targets = {X: ("out.x", wanted.spec.input_size, out.x)} if wanted.x else {}
        for name, width in signature.inputs.items() if wanted.inputs else ():
            targets[input_port(name)] = f"out.inputs[{name!r}]", width, (out.inputs or {}).get(name)
        arrays = {
            port: signature.result(binding, gradient_port(port), width, label, given)
            for port, (label, width, given) in targets.items()
        }
        dinitial, each_row = self._state_result(binding, out.state) if wanted.state else ((), ())
        self._use_workspace(binding, workspace, {})
        self._memory.check_seal()

        self._has_data = False  # until the run is through, as Ctrl-C may cut it short
        for port in arrays.keys() - {X}:
            binding.buffers[gradient_port(port)].fill(0)  # every pass adds its share
        kept = self._memory.arrays
        self._method.backward_data(axes.extent, binding.buffers | self._reset, kept, self._weights)
        self._has_data = True

        binding.finish()
        for total, rows in zip(dinitial, each_row, strict=True):
            if total is not rows:
                total[...] = rows.sum(1)
        results = {p: axes.wrapped(a, None, 0.0, False, targets[p][2]) for p, a in arrays.items()}
        dinputs = {name: results[input_port(name)] for name in signature.inputs if wanted.inputs}
        return DataGradients(results.get(X), dinitial or None, dinputs or None)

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
        self._memory.check_seal()
        if into is None:
            gradients = {name: np.empty_like(self._weights[name]) for name in self._wanted.weights}
        else:
            gradients = self._checked_gradients(into)
        kept = self._memory.arrays
        if workspace is not None:
            binding = Binding(self._axes, self._signature.compute_dtype)
            self._use_workspace(binding, workspace, gradients)
            kept = kept | binding.buffers
        if mode == "set":
            for gradient in gradients.values():
                gradient.fill(0)
        self._method.backward_weights(self._axes.extent, kept, self._weights, gradients)
        return gradients

    def __reduce__(self) -> NoReturn:
        raise TypeError("a tape cannot be copied or pickled; run forward again")

    def _reading(self, dy: Any, dstate: Any) -> Binding:
        signature, axes, spec = self._signature, self._axes, self._wanted.spec
        binding = Binding(axes, signature.compute_dtype)
        if dy is None:
            zeros = np.zeros(spec.output_size, signature.compute_dtype)
            leading = axes.kept(spec.output_len) if spec.output_len else axes.leading
            view = axes.sequence(np.broadcast_to(zeros, (*leading, spec.output_size)))
        else:
            view = signature.sequence(axes, "dy", dy, spec.output_size, spec.output_len)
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
            if given is not None and not getattr(self._wanted, group):
                raise ValueError(f"out.{group} must be None, as there is no gradient of {group}")
        if checked.inputs is not None and not (
            isinstance(checked.inputs, Mapping) and checked.inputs.keys() <= names
        ):
            raise ValueError(f"out.inputs must be a dict of {list(names)}")
        return checked

    def _state_result(self, binding: Binding, out: Any) -> tuple[States, Sequence[Array]]:
        """The gradients as the caller gets them, and those of each row, where they differ."""
        signature, sizes = self._signature, self._wanted.spec.state_sizes
        whole = (signature.passes, *self._axes.rows())
        rows = [whole[:1] if k in self._shared else whole for k in range(len(sizes))]
        totals = signature.state_arrays(binding, rows, "out.state", out)
        each_row = list(totals)
        for k in self._shared:
            each_row[k] = allocate("the state", (*whole, sizes[k]), signature.compute_dtype)
        binding.write_state([final_port(gradient_port(s)) for s in signature.states], each_row)
        return totals, each_row

    def _use_workspace(self, binding: Binding, workspace: Any, gradients: Arrays) -> None:
        """Also checks that nothing that the caller wants written is in use."""
        if workspace is not None:
            binding.use_workspace(workspace, self._method.workspace_size(self._axes.extent))
        if binding.owned:
            binding.check_apart("weights", self._weights)
            binding.check_apart("into", gradients)
            self._memory.check_apart(binding.owned)

    def _checked_gradients(self, into: Any) -> Arrays:
        if not isinstance(into, Mapping):
            raise TypeError(f"into must map names to arrays, got {type(into).__name__}")
        check_names("into does not fit the spec", into, self._wanted.weights, self._weights)
        gradients = {}
        for name in self._wanted.weights:
            label, weight = f"into[{name!r}]", self._weights[name]
            array = checked_target(label, into[name], weight.dtype, weight.shape)
            if np.may_share_memory(array, weight):
                raise ValueError(f"{label} shares memory with the weight itself")
            self._memory.check_apart({label: array})
            gradients[name] = array
        return gradients
