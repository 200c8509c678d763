"""A layer of any cell."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy

from recurra import storage
from recurra.base.memory import release_idle
from recurra.graph.cell import Cell, chosen_options
from recurra.stack.spec import Spec, has_axes
from recurra.torch.execution import arguments, dynamo, shapes
from recurra.torch.execution.arguments import Lengths, Steps
from recurra.torch.execution.context import dtype_name
from recurra.torch.execution.description import Forced, describe, forced, spelled, weight_names
from recurra.torch.execution.errors import ArgumentError
from recurra.torch.execution.weights import named_weights


class Recurrent(nn.Module):
    """Called like `torch.nn.LSTM`: the state is a tuple, or a bare tensor if the cell has one.

    `options` are those of `recurra.Spec`. torch.nn's `batch_first`, `bidirectional` and boolean
    `bias` are taken too. The parameters are named as in `spec.parameters`.
    """

    _recompute: int | None = None
    _shapes: shapes.Shapes | None = None  # of a cell with axes

    def __init__(
        self,
        cell: Cell,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        *,
        batch_first: bool = False,
        bidirectional: bool = False,
        bias: bool | str = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        backend: str = "auto",
        algorithm: str = "auto",
        recompute: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        for flag, name, choice in (
            (batch_first, "layout", "batch_major"),
            (bidirectional, "direction", "bidirectional"),
        ):
            if flag and options.setdefault(name, choice) != choice:
                raise ValueError(f"{name}={options[name]!r} contradicts the flag for {choice!r}")
        if options.get("layout") == "packed":
            raise ValueError("layout='packed' is not an option here: pass a PackedSequence")
        if options.get("weight_dtype") is not None:
            raise ValueError(
                "weight_dtype is not an option here, as a layer reads its weights at every call: "
                "give it to the spec of a recurra.Net, or use 16-bit tensors"
            )
        options["bias"] = ("both" if bias else "none") if isinstance(bias, bool) else bias
        self._spec = spec = Spec(cell, input_size, hidden_size, num_layers, **options)
        self.input_size, self.hidden_size = spec.input_size, spec.hidden_size
        self.num_layers, self.output_size = spec.num_layers, spec.output_size
        self.batch_first = spec.layout == "batch_major"
        # Plain copies, as torch.compile cannot look into a Spec.
        self._recompute = recompute
        self._force(forced(backend, algorithm))
        self._names = weight_names(spec)
        self._state_sizes = spec.state_sizes
        self._inputs = tuple(cell.inputs)
        if has_axes(spec):
            self._shapes = shapes.of(spec)
        for name in self._names:
            empty = torch.empty(spec.parameters[name].shape, device=device, dtype=dtype)
            self.register_parameter(name, nn.Parameter(empty))
        self.reset_parameters()

    __jit_unused_properties__ = ["recompute", "spec"]  # noqa: RUF012

    @property
    def spec(self) -> Spec:
        """With the parameters as arrays, this makes a `recurra.Net`."""
        names = (dtype_name(weight.dtype) for weight in self.parameters())
        return dataclasses.replace(self._spec, dtype=next(names, "float32"))

    @property
    def recompute(self) -> int | None:
        """Training tapes only this many steps at a time, at the cost of a second forward run."""
        return self._recompute

    @recompute.setter
    def recompute(self, interval: int | None) -> None:
        self._description, self._recompute = describe(self._spec, self._choice, interval), interval

    def _force(self, choice: Forced) -> None:
        self._choice, self._description = choice, describe(self._spec, choice, self._recompute)

    def reset_parameters(self) -> None:
        bound = self.hidden_size**-0.5
        for name in self._names:
            if (initial := self._spec.parameters[name].initial) is None:
                nn.init.uniform_(getattr(self, name), -bound, bound)
            else:
                nn.init.constant_(getattr(self, name), initial)

    def forward(
        self,
        input: Steps,
        hx: Any = None,
        *,
        lengths: Lengths | None = None,
        reset: Steps | None = None,
        inputs: Mapping[str, Steps] | None = None,
        all_states: bool = False,
    ) -> Any:
        if isinstance(input, Proxy):
            named = {"lengths": lengths, "reset": reset, "inputs": inputs}
            return arguments.fx_leaf(self, input, hx, **named, all_states=all_states or None)
        description, training = self._description, self.training
        if is_dynamo_compiling() and dynamo.breaks_graph(
            description, training, input, lengths, reset, all_states
        ):
            named = {"lengths": lengths, "reset": reset, "inputs": inputs}
            return dynamo.outside(
                Recurrent.forward, self, input, hx, **named, all_states=all_states
            )
        inputs = {} if inputs is None else inputs
        if not isinstance(inputs, Mapping) or set(inputs) != set(self._inputs):
            names = list(inputs) if isinstance(inputs, Mapping) else type(inputs).__name__
            raise ArgumentError(f"inputs must be a dict of {list(self._inputs)}, got {names}")
        ordered = {name: inputs[name] for name in self._inputs}
        layer = description, len(self._state_sizes), named_weights(self, self._names), training
        if self._shapes is None:
            options = lengths, reset, ordered, all_states
            return arguments.call(*layer, self.batch_first, input, hx, *options)
        hx, ordered = shapes.flattened(self._shapes, self.batch_first, input, hx, ordered)
        options = lengths, reset, ordered, all_states
        results = arguments.call(*layer, self.batch_first, input, hx, *options, self._shapes.fixed)
        return shapes.restored(self._shapes, *results)

    def flatten_parameters(self) -> None:
        """Does nothing. Models that were written for `nn.LSTM` call it."""

    def extra_repr(self) -> str:
        options = [*chosen_options(self._spec).items()]
        leading = [repr(value) for _, value in options[:3]]  # the cell and the two sizes
        named = [f"{name}={value!r}" for name, value in options[3:]]
        named += [f"recompute={self._recompute}"] if self._recompute else []
        return ", ".join([*leading, *named, *spelled(self._choice)])

    _slow_forward = arguments.traced_forward

    def __del__(self) -> None:
        release_idle()

    def __prepare_scriptable__(self) -> None:
        raise RuntimeError("torch.jit.script cannot compile a Recurrent; use torch.export")

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        return state | {"_spec": storage.PortableSpec(self._spec)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        spec = getattr(state["_spec"], "spec", state["_spec"])  # copy.copy leaves it wrapped
        super().__setstate__(state | {"_spec": spec})  # type: ignore[no-untyped-call]
