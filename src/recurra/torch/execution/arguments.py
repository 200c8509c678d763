"""Turns the arguments of a layer's `forward` into flat lists of tensors, and its results back."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.proxy import TraceError
from torch.nn.utils.rnn import PackedSequence

from recurra.torch.execution import context, fast_path, gpu_fast_path, route, unpacking
from recurra.torch.execution.errors import ArgumentError

Steps = Tensor | PackedSequence
Lengths = Tensor | Sequence[int]


def call(
    description: str,
    state_count: int,
    weights: Sequence[Tensor],
    training: bool,
    batch_first: bool,
    input: Steps,
    hx: Any = None,
    lengths: Lengths | None = None,
    reset: Steps | None = None,
    inputs: Mapping[str, Steps] | None = None,
    all_states: bool = False,
    fixed: Sequence[str] = (),
) -> tuple[Any, ...]:
    """`(output, state)`, and with `all_states` every state at every step as a third.

    `fixed` names the inputs that have no steps.
    """
    states = as_states(hx, state_count)
    plain = lengths is None and reset is None and not inputs and not all_states
    if plain and context.inferring(input):
        results = fast_path.sequence(description, training, batch_first, input, weights, states)
        if results:
            return results[0], _as_state(results[1:])
    elif plain and context.on_gpu(input):
        found = gpu_fast_path.sequence(description, training, batch_first, input, weights, states)
        if found:
            return found[0], _as_state(found[1:])

    packing = None
    if isinstance(input, PackedSequence):
        packing = unpacking.plain(input.batch_sizes), input.sorted_indices, input.unsorted_indices
    elif not isinstance(input, Tensor):
        raise TypeError(f"input must be a tensor or a PackedSequence, got {type(input).__name__}")
    if lengths is not None and not isinstance(lengths, Tensor):
        lengths = torch.tensor(lengths, device="cpu")
    if lengths is not None and not lengths.dim() and isinstance(input, Tensor) and input.dim() == 2:
        lengths = lengths[None]
    further: list[Any] = [
        value if name in fixed else _data(f"inputs[{name!r}]", value, input)
        for name, value in (inputs or {}).items()
    ]
    operands = [input[0] if packing else input, *further, *weights, *states]
    flags = None if reset is None else _data("reset", reset, input)
    y, *rest = route.run(
        description, training, bool(all_states), batch_first, operands, lengths, flags, packing
    )
    per_step: list[Any] = [y, *rest[state_count:]]
    if packing is not None:
        sizes = unpacking.marked(packing[0], y)
        per_step = [PackedSequence(data, sizes, packing[1], packing[2]) for data in per_step]
    output, final = per_step[0], _as_state(rest[:state_count])
    return (output, final, _as_state(per_step[1:])) if all_states else (output, final)


def as_states(hx: Any, count: int) -> Sequence[Tensor]:
    """As in torch.nn, a single state is a bare tensor, and several may be stacked into one."""
    if hx is None:
        return ()
    if isinstance(hx, Tensor):
        if count == 1:
            return (hx,)
        if hx.dim() > 1 and hx.shape[0] == count:
            return hx.unbind()
    elif isinstance(hx, (tuple, list)) and len(hx) == count:
        for state in hx:
            if not isinstance(state, Tensor):
                raise TypeError(f"hx must hold tensors, got {type(state).__name__}")
        return hx
    expected = "a tensor" if count == 1 else f"a tuple of {count} tensors"
    given = f"{len(hx)} values" if isinstance(hx, (tuple, list)) else type(hx).__name__
    raise ArgumentError(f"hx must be {expected}, got {given}")


def fx_leaf(module: nn.Module, input: Any, hx: Any, **options: Any) -> Any:
    """One node in a `torch.fx` trace, which by itself stops only at the modules of torch.nn."""
    if not type(module).forward.__module__.startswith("recurra.torch."):  # it would run twice
        raise TraceError(
            f"torch.fx cannot trace into the forward of {type(module).__name__}; "
            "use a Tracer whose is_leaf_module holds for it"
        )
    given = {name: value for name, value in options.items() if value is not None}
    tracer = input.tracer
    return tracer.create_proxy("call_module", tracer.path_of_module(module), (input, hx), given)


def traced_forward(self: nn.Module, *arguments: Any, **options: Any) -> Any:
    """A layer's `_slow_forward`, which PyTorch calls only while it traces.

    `torch.onnx.export` passes every parameter's default by position, even a keyword-only one's.
    """
    parameters = list(inspect.signature(self.forward).parameters.values())
    count = sum(each.kind is not each.KEYWORD_ONLY for each in parameters)
    if count < len(arguments) == len(parameters):
        options |= {p.name: a for p, a in zip(parameters[count:], arguments[count:], strict=True)}
        arguments = arguments[:count]
    return nn.Module._slow_forward(self, *arguments, **options)  # type: ignore[no-untyped-call]


def _as_state(parts: Sequence[Any]) -> Any:
    return parts[0] if len(parts) == 1 else tuple(parts)


def _data(name: str, value: Any, input: Steps) -> Tensor:
    """The tensor of a per-step argument, which must be padded or packed as `input` is."""
    if not isinstance(input, PackedSequence):
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} must be a tensor, as input is; got {type(value).__name__}")
        return value
    if not isinstance(value, PackedSequence):
        raise TypeError(f"{name} must be a PackedSequence, as input is; got {type(value).__name__}")
    for ours, theirs in (input[1], value[1]), (input[2], value[2]):
        if ours is not theirs and (ours is None or theirs is None or not ours.equal(theirs)):
            raise ArgumentError(f"{name} is not packed with the lengths and order of input")
    return value.data
