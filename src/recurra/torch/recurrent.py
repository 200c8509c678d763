"""A layer of any cell."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.fx import Proxy

from recurra import storage
from recurra.base.memory import release_idle
from recurra.graph.cell import Cell, chosen_options
from recurra.stack.spec import Spec
from recurra.torch.execution import arguments
from recurra.torch.execution.arguments import Lengths, Steps
from recurra.torch.execution.checks import ArgumentError
from recurra.torch.execution.description import Forced, describe, forced, spelled, weight_names
from recurra.torch.execution.device import dtype_name


class Recurrent(nn.Module):
    """Called like `torch.nn.LSTM`: the state is a tuple, or a bare tensor if the cell has one.

    `options` are those of `recurra.Spec`. torch.nn's `batch_first`, `bidirectional` and boolean
    `bias` are taken too. The parameters are named as in `spec.parameters`.
    """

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
        self._force(forced(backend, algorithm))
        self._names = weight_names(spec)
        self._passes, self._state_sizes = spec.num_layers * spec.directions, spec.state_sizes
        self._inputs = tuple(cell.inputs)
        for name in self._names:
            empty = torch.empty(spec.parameters[name].shape, device=device, dtype=dtype)
            self.register_parameter(name, nn.Parameter(empty))
        self.reset_parameters()

    __jit_unused_properties__ = ["spec"]  # noqa: RUF012

    @property
    def spec(self) -> Spec:
        """With the parameters as arrays, this makes a `recurra.Net`."""
        names = (dtype_name(weight.dtype) for weight in self.parameters())
        return dataclasses.replace(self._spec, dtype=next(names, "float32"))

    def _force(self, choice: Forced) -> None:
        self._choice, self._description = choice, describe(self._spec, choice)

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
            extras = {"lengths": lengths, "reset": reset, "inputs": inputs}
            return arguments.leaf(self, input, hx, extras | {"all_states": all_states or None})
        inputs = {} if inputs is None else inputs
        if not isinstance(inputs, Mapping) or set(inputs) != set(self._inputs):
            given = list(inputs) if isinstance(inputs, Mapping) else type(inputs).__name__
            raise ArgumentError(f"inputs must be a dict of {list(self._inputs)}, got {given}")
        weights = arguments.live_weights(self, self._names)
        if lengths is None and reset is None and not all_states and not inputs:
            call = self._description, self.training, input, weights, hx, self.batch_first
            if results := arguments.quickly(*call):
                return results
        layer = arguments.Layer(
            self._description,
            weights,
            self.input_size,
            self._passes,
            self._state_sizes,
            self.batch_first,
            self.training,
        )
        ordered = {name: inputs[name] for name in self._inputs}
        return arguments.call(layer, input, hx, lengths, reset, ordered, all_states)

    def extra_repr(self) -> str:
        options = [*chosen_options(self._spec).items()]
        leading = [repr(value) for _, value in options[:3]]  # the cell and the two sizes
        named = [f"{name}={value!r}" for name, value in options[3:]]
        return ", ".join([*leading, *named, *spelled(self._choice)])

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
