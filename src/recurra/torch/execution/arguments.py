"""Between a layer's arguments (batch-first, unbatched, packed) and the flat call below it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from recurra.torch.execution import choice, context, fast_path, route, unpacking
from recurra.torch.execution.checks import ArgumentError
from recurra.torch.execution.stack import stack_for

Steps = Tensor | PackedSequence
Lengths = Tensor | Sequence[int]


class Layer(NamedTuple):
    description: str
    weights: Sequence[Tensor]
    input_size: int
    passes: int
    state_sizes: Sequence[int]
    batch_first: bool
    training: bool


def live_weights(module: torch.nn.Module, names: Sequence[str]) -> list[Any]:
    """Looked up at every call: parametrizations, pruning and weight drop all replace them."""
    own = module._parameters
    return [own[name] if name in own else getattr(module, name) for name in names]


def leaf(module: torch.nn.Module, input: Any, hx: Any, extras: Mapping[str, Any]) -> Any:
    """One node in a `torch.fx` trace, which by itself stops only at the modules of torch.nn."""
    given = {name: value for name, value in extras.items() if value is not None}
    tracer = input.tracer
    return tracer.create_proxy("call_module", tracer.path_of_module(module), (input, hx), given)


def as_states(hx: Any, count: int) -> Sequence[Tensor]:
    """As in torch.nn, a single state is a bare tensor."""
    if hx is None:
        return ()
    if count == 1 and isinstance(hx, Tensor):
        return (hx,)
    if isinstance(hx, (tuple, list)) and len(hx) == count:
        for state in hx:
            if not isinstance(state, Tensor):
                raise TypeError(f"hx must hold tensors, got {type(state).__name__}")
        return hx
    expected = "a tensor" if count == 1 else f"a tuple of {count} tensors"
    given = f"{len(hx)} values" if isinstance(hx, (tuple, list)) else type(hx).__name__
    raise ArgumentError(f"hx must be {expected}, got {given}")


def quickly(
    description: str, training: bool, x: Any, weights: Sequence[Tensor], hx: Any, batch_first: bool
) -> tuple[Any, ...]:
    """What `call` would return, if the shortcut takes this call; otherwise nothing."""
    if not context.inferring(x) or x.dim() != 3 or choice.listener.get() is not None:
        return ()
    stack = stack_for(description, training, False, x, False)
    states = as_states(hx, len(stack.initial_ports))
    if results := fast_path.sequence(stack, x, weights, states, batch_first):
        return results[0], results[1] if len(results) == 2 else tuple(results[1:])
    return ()


def call(
    layer: Layer,
    input: Steps,
    hx: Any,
    lengths: Lengths | None,
    reset: Steps | None,
    inputs: Mapping[str, Steps],
    all_states: bool,
) -> tuple[Any, ...]:
    """`(output, state)`, and with `all_states` every state at every step as a third."""
    count = len(layer.state_sizes)
    axes = _Packed(input) if isinstance(input, PackedSequence) else _Padded(input, layer)
    operands = [axes.x, *[axes.sequence(f"inputs[{k!r}]", v) for k, v in inputs.items()]]
    operands += layer.weights
    if hx is not None:
        operands += axes.states(layer, as_states(hx, count))
    if lengths is not None:
        if not isinstance(lengths, Tensor):
            lengths = torch.tensor(lengths, device="cpu")
        lengths = lengths[None] if axes.unbatched and not lengths.dim() else lengths
    flags = None if reset is None else axes.sequence("reset", reset, features=False)
    y, *rest = route.run(
        layer.description, layer.training, all_states, operands, lengths, axes.batch_sizes, flags
    )
    final = axes.final(rest[:count])
    results = axes.output(y), final[0] if count == 1 else tuple(final)
    if not all_states:
        return results
    history = [axes.output(each.unflatten(-1, (layer.passes, -1))) for each in rest[count:]]
    return *results, history[0] if count == 1 else tuple(history)


def _check_states(layer: Layer, states: Sequence[Tensor], rows: Sequence[int], x: Tensor) -> None:
    for k, state in enumerate(states):
        expected = (layer.passes, *rows, layer.state_sizes[k])
        if state.shape != expected:
            name = f"hx[{k}]" if len(states) > 1 else "hx"
            raise ArgumentError(
                f"{name} has shape {tuple(state.shape)}; "
                f"expected {expected} for input of shape {tuple(x.shape)}"
            )


class _Padded:
    batch_sizes = None

    def __init__(self, input: Tensor, layer: Layer) -> None:
        if not isinstance(input, Tensor):
            kind = type(input).__name__
            raise TypeError(f"input must be a tensor or a PackedSequence, got {kind}")
        rank, width = input.dim(), layer.input_size
        if rank not in (2, 3) or input.shape[-1] != width:
            names = "batch, steps" if layer.batch_first else "steps, batch"
            raise ArgumentError(
                f"input has shape {tuple(input.shape)}; "
                f"expected ({names}, {width}) or (steps, {width})"
            )
        self.input, self.unbatched, self.batch_first = input, rank == 2, layer.batch_first
        self.x = self._time_major(input)

    def _time_major(self, tensor: Tensor) -> Tensor:
        if self.unbatched:
            return tensor.unsqueeze(1)
        return tensor.transpose(0, 1) if self.batch_first else tensor

    def sequence(self, name: str, value: Any, features: bool = True) -> Tensor:
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} must be a tensor, as input is; got {type(value).__name__}")
        leading = value.shape[:-1] if features else value.shape
        if leading != self.input.shape[:-1]:
            raise ArgumentError(
                f"{name} has shape {tuple(value.shape)}, which does not have the steps and rows "
                f"of input, of shape {tuple(self.input.shape)}"
            )
        return self._time_major(value)

    def states(self, layer: Layer, states: Sequence[Tensor]) -> Sequence[Tensor]:
        _check_states(layer, states, () if self.unbatched else (self.x.shape[1],), self.input)
        return [state.unsqueeze(1) for state in states] if self.unbatched else states

    def final(self, states: Sequence[Tensor]) -> Sequence[Tensor]:
        return [state.squeeze(1) for state in states] if self.unbatched else states

    def output(self, tensor: Tensor) -> Tensor:
        if self.unbatched:
            return tensor.squeeze(1)
        return tensor.transpose(0, 1) if self.batch_first else tensor


class _Packed:
    unbatched = False

    def __init__(self, input: PackedSequence) -> None:
        self.x, batch_sizes, self.order, self.inverse = input
        self.batch_sizes = unpacking.plain(batch_sizes)

    def sequence(self, name: str, value: Any, features: bool = True) -> Tensor:
        if not isinstance(value, PackedSequence):
            kind = type(value).__name__
            raise TypeError(f"{name} must be a PackedSequence, as input is; got {kind}")
        for ours, theirs in (self.batch_sizes, value[1]), (self.order, value[2]):
            if ours is not theirs and (ours is None or theirs is None or not ours.equal(theirs)):
                raise ArgumentError(f"{name} is not packed with the lengths and order of input")
        return value.data

    def states(self, layer: Layer, states: Sequence[Tensor]) -> Sequence[Tensor]:
        if self.order is None:
            return states
        _check_states(layer, states, self.order.shape, self.x)
        return [state.index_select(1, self.order) for state in states]

    def final(self, states: Sequence[Tensor]) -> Sequence[Tensor]:
        return states if self.inverse is None else [s.index_select(1, self.inverse) for s in states]

    def output(self, tensor: Tensor) -> PackedSequence:
        batch_sizes = unpacking.marked(self.batch_sizes, tensor)
        return PackedSequence(tensor, batch_sizes, self.order, self.inverse)
