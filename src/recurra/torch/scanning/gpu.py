"""Runs a `Recurrence` of vectors on CUDA tensors, as a layer of one cell."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from recurra.backends.interface import CannotRun
from recurra.backends.scan_interface import Sweep
from recurra.graph.operations import Op
from recurra.stack.spec import Spec
from recurra.torch.execution import arguments, choice
from recurra.torch.execution.description import describe, weight_names
from recurra.torch.execution.stack import stack_for
from recurra.torch.execution.torch_nodes import Evaluator, needed
from recurra.torch.scanning.plan import Plan
from recurra.torch.scanning.recording import Unsupported
from recurra.torch.scanning.vector_cell import VectorCell


class _Layer(NamedTuple):
    cell: VectorCell
    description: str
    weights: tuple[str, ...]


@functools.lru_cache(maxsize=256)
def _layer(plan: Plan, training: bool, reverse: bool, backend: str) -> _Layer | str:
    """Or the reason why there is none."""
    try:
        cell = VectorCell(plan.recurrence if training else plan.recurrence.plain, plan.inert)
        direction = "reverse" if reverse else "forward"
        spec = Spec(cell, cell.input_size, cell.hidden_size, direction=direction)
    except Unsupported as refusal:
        return refusal.reason
    except ValueError as error:
        return f"is too large for the CUDA kernels ({error})"
    names = tuple(name.partition("_")[0] for name in weight_names(spec))  # without the layer's
    return _Layer(cell, describe(spec, (backend, "auto")), names)


def check_gpu(plan: Plan, sweep: Sweep, like: Tensor, backend: str) -> None:
    """Raises Unsupported unless the dispatch table gives the call to the CUDA kernels."""
    training = torch.is_grad_enabled()
    if isinstance(layer := _layer(plan, training, sweep.reverse, backend), str):
        raise Unsupported(layer)
    x = like.new_empty(0, dtype=getattr(torch, plan.dtype))
    stack = stack_for(layer.description, False, False, x, False)
    try:
        decision = choice.decision(stack, x, sweep[:2], training, sweep.lengths is not None)
    except CannotRun as error:
        raise Unsupported(f"cannot run on the CUDA kernels ({error})") from None
    if decision.backend != "cuda":
        raise Unsupported(f"is not given to the CUDA kernels ({decision.reason})")


def run_on_gpu(
    plan: Plan, sweep: Sweep, tensors: Mapping[str, Tensor], backend: str
) -> dict[str, Tensor]:
    """What `run_recurrence` does on the CPU, for a call that `check_gpu` has passed."""
    layer = _layer(plan, torch.is_grad_enabled(), sweep.reverse, backend)
    assert isinstance(layer, _Layer)
    cell, recurrence, (steps, rows) = layer.cell, plan.recurrence, sweep[:2]
    states = [tensors[state.name].reshape(1, rows, -1) for state in cell.states]

    def sequence(name: str) -> Tensor:
        own_steps = steps if recurrence.leaves[name].op is Op.INPUT else 1
        return tensors[name].reshape(own_steps, rows, -1).expand(steps, -1, -1)

    x = sequence(cell.sequences[0]) if cell.sequences else states[0].new_zeros(steps, rows, 1)
    inputs = {name: sequence(name) for name in cell.inputs}
    entries = [cell.parameters[name] for name in layer.weights]
    evaluator = Evaluator(x)
    for name, node in recurrence.leaves.items():
        if node.op is Op.VECTOR:
            evaluator.values[node] = tensors[name].reshape(node.shape)
    evaluator.evaluate(needed([node for node, _ in entries], evaluator.values))
    weights = [evaluator.values[node].reshape(shape) for node, shape in entries]
    lengths = None if sweep.lengths is None else torch.from_numpy(sweep.lengths)
    with torch.autocast("cuda", enabled=False):  # the recording has no operator that it lowers
        output, final = arguments.call(
            layer.description, len(states), weights, False, False, x, states, lengths, None, inputs
        )
    pairs = zip(cell.states, final if len(states) > 1 else [final], strict=True)
    results = {state.name: value[0] for state, value in pairs}
    if widths := {name: value.width for name, value in recurrence.outputs}:
        parts = output.split(list(widths.values()), -1) if len(widths) > 1 else [output]
        results |= {k: v if v is output else v.clone() for k, v in zip(widths, parts, strict=True)}
    return results
