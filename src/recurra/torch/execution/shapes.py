"""Converts between the tensors of a cell with axes and the flat ones that a `LayerCall` holds."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from recurra.graph.nodes import Shape
from recurra.stack.spec import Spec, fixed_inputs, input_shapes, output_sizes
from recurra.torch.execution.arguments import Steps, as_states
from recurra.torch.execution.errors import ArgumentError


class Shapes(NamedTuple):
    """Plain data, as `torch.compile` cannot look into a Spec."""

    passes: int
    states: tuple[Shape, ...]
    inputs: tuple[Shape, ...]
    fixed: tuple[str, ...]
    outputs: tuple[int, ...]  # widths


def of(spec: Spec) -> Shapes:
    inputs, passes = tuple(input_shapes(spec).values()), spec.num_layers * spec.directions
    return Shapes(passes, spec.state_shapes, inputs, (*fixed_inputs(spec),), (*output_sizes(spec),))


def flattened(
    shapes: Shapes, batch_first: bool, x: Steps, hx: Any, inputs: Mapping[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """`hx` and `inputs`, with one axis for each value's own. Later checks see only that form."""
    rows = _rows(x, batch_first)
    states = list(as_states(hx, len(shapes.states)))
    for k, state in enumerate(states):
        name = "hx" if len(states) == 1 else f"hx[{k}]"
        states[k] = _flat(name, state, (shapes.passes, *rows), shapes.states[k])
    flat: dict[str, Any] = {}
    for (name, value), shape in zip(inputs.items(), shapes.inputs, strict=True):
        label = f"inputs[{name!r}]"
        if name in shapes.fixed:
            flat[name] = _flat(label, value, rows, shape).unsqueeze(0)
        elif isinstance(value, PackedSequence) and isinstance(x, PackedSequence):
            data = _flat(label, value.data, x.data.shape[:1], shape)
            flat[name] = PackedSequence(data, value[1], value[2], value[3])
        elif isinstance(value, Tensor) and isinstance(x, Tensor):
            flat[name] = _flat(label, value, x.shape[:-1], shape)
        else:
            flat[name] = value
    return states or None, flat


def restored(shapes: Shapes, y: Steps, final: Any, history: Any = None) -> tuple[Any, ...]:
    """A call's results with their axes."""
    outputs: Any = y
    if len(shapes.outputs) > 1:  # the views that `split` gives could not be changed in place
        data, parts, start = y.data if isinstance(y, PackedSequence) else y, [], 0
        for width in shapes.outputs:
            parts.append(_like(y, data.narrow(-1, start, width)))
            start += width
        outputs = tuple(parts)
    results = outputs, _each_state(_final, final, shapes.states)
    return results if history is None else (*results, _each_state(_shaped, history, shapes.states))


def _each_state(convert: Callable[[Any, Shape], Any], states: Any, shapes: Sequence[Shape]) -> Any:
    """A single state is bare, and several are a tuple."""
    return convert(states, shapes[0]) if len(shapes) == 1 else tuple(map(convert, states, shapes))


def _rows(x: Any, batch_first: bool) -> tuple[int | None, ...]:
    """`(batch,)`, or `()` for unbatched input. Packed input's batch is checked later."""
    if not isinstance(x, Tensor):
        return (None,)
    return () if x.dim() < 3 else (x.shape[0 if batch_first else 1],)


def _flat(name: str, value: Any, leading: Sequence[int | None], shape: Shape) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    expected = (*leading, *shape)
    pairs = zip(value.shape, expected, strict=False)
    if value.dim() != len(expected) or any(b is not None and a != b for a, b in pairs):
        lengths = ", ".join("batch" if n is None else str(n) for n in expected)
        raise ArgumentError(f"{name} has shape {tuple(value.shape)}; expected ({lengths})")
    return value.flatten(len(leading))


def _final(state: Tensor, shape: Shape) -> Tensor:
    """It is no view, so that truncated backpropagation may call `detach_` on it."""
    return state if len(shape) == 1 else torch.unflatten(state, -1, shape).clone()


def _shaped(value: Steps, shape: Shape) -> Steps:
    data = value.data if isinstance(value, PackedSequence) else value
    return _like(value, torch.unflatten(data, -1, shape))


def _like(value: Steps, data: Tensor) -> Steps:
    is_packed = isinstance(value, PackedSequence)
    return PackedSequence(data, value[1], value[2], value[3]) if is_packed else data
