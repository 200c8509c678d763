"""Runs a `Recurrence` on CPU tensors, under autograd."""

import functools
import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from recurra.backends.dispatch.scan import scan_program
from recurra.backends.scan_interface import Sweep
from recurra.base.checks import Array
from recurra.graph.axes.recurrence import ARRAYS, Named, Recurrence, Update
from recurra.graph.axes.shaped import Shaped
from recurra.graph.nodes import OpNode
from recurra.graph.operations import Op
from recurra.torch.execution import context, cpu, torch_axes
from recurra.torch.execution.host import threads

logger = logging.getLogger("recurra")


class _Job(NamedTuple):
    recurrence: Recurrence
    dtype: str
    sweep: Sweep
    names: tuple[str, ...]
    wanted: frozenset[str]


def run_recurrence(
    recurrence: Recurrence, dtype: str, sweep: Sweep, tensors: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """The outputs and the final states by their names. It may raise GuardFailed.

    There is a tensor of `dtype` for each leaf, in the shape that `graph.axes.recurrence` gives,
    though its width may be several axes. Results have their width as one.
    """
    tensors = dict(zip(tensors, context.unwrapped(tensors.values()), strict=True))
    wanted = [name for name, t in tensors.items() if t.requires_grad and torch.is_grad_enabled()]
    if not wanted:
        arrays = _arrays(recurrence, sweep, tensors)
        results, _ = scan_program(recurrence, dtype).forward(sweep, arrays, threads())
        return {name: torch.from_numpy(array) for name, array in results.items()}
    job = _Job(recurrence, dtype, sweep, tuple(tensors), frozenset(wanted))
    found = _Scan.apply(job, *tensors.values())  # type: ignore[no-untyped-call]
    return dict(zip(recurrence.result_names, found, strict=True))


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, job: _Job, *tensors: Tensor) -> tuple[Tensor, ...]:
        recurrence, dtype, sweep, names, wanted = ctx.job = job
        arrays = _arrays(recurrence, sweep, dict(zip(names, tensors, strict=True)))
        found, tape = scan_program(recurrence, dtype, wanted).forward(sweep, arrays, threads())
        results = {name: torch.from_numpy(found[name]) for name in recurrence.result_names}
        ctx.save_for_backward(*tensors, *map(torch.from_numpy, tape))
        ctx.set_materialize_grads(False)
        sources = _sources(recurrence, sweep)
        ctx.mark_non_differentiable(*(t for k, t in results.items() if not sources[k] & wanted))
        return tuple(results.values())

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        recurrence, dtype, sweep, names, wanted = ctx.job
        saved = ctx.saved_tensors
        tensors, tape = dict(zip(names, saved, strict=False)), saved[len(names) :]
        pairs = zip(recurrence.result_names, context.unwrapped(given), strict=True)
        gradients = {name: gradient for name, gradient in pairs if gradient is not None}
        reached = wanted & frozenset().union(
            *(_sources(recurrence, sweep)[name] for name in gradients)
        )
        if torch.is_grad_enabled() or not context.eager(given) or any(map(_is_batched, given)):
            return None, *map(_differentiably(ctx.job, tensors, gradients, reached).get, names)
        arrays = _arrays(recurrence, sweep, tensors)
        seeds = {name: cpu.readable(name, gradient) for name, gradient in gradients.items()}
        parts = [cpu.writable(part.contiguous()) for part in tape]
        program = scan_program(recurrence, dtype, wanted)
        found = program.backward(sweep, arrays, parts, seeds, threads())
        # An unused result's gradient is zero here, and zero times an infinite slope is NaN.
        used = _without_unused(recurrence, frozenset(gradients))
        if used is not recurrence and any(np.isnan(found[k].max(initial=0)) for k in reached):
            logger.info("scan: a gradient is NaN, so it is taken again without the unused results")
            program = scan_program(used, dtype, wanted)
            _, parts = program.forward(sweep, arrays, threads())
            found = program.backward(sweep, arrays, parts, seeds, threads())
        shaped = {name: found[name].reshape(tensors[name].shape) for name in reached}
        return None, *(torch.from_numpy(shaped[k]) if k in reached else None for k in names)


@functools.lru_cache(maxsize=256)
def _without_unused(recurrence: Recurrence, used: frozenset[str]) -> Recurrence:
    """Detaches each result that is neither `used` nor a state on which a used one depends."""
    needed = used.union(*(_reach(recurrence, False)[name] for name in used))
    if needed.issuperset(recurrence.result_names):
        return recurrence

    def cut(name: str, node: OpNode) -> OpNode:
        return node if name in needed else Shaped(node, node.shape).detach().node

    return Recurrence(
        tuple(Update(old, cut(old.attr.name, new)) for old, new in recurrence.updates),
        tuple(Named(name, cut(name, value)) for name, value in recurrence.outputs),
        recurrence.guards,
    )


def _is_batched(tensor: Tensor | None) -> bool:
    return tensor is not None and torch._C._functorch.is_legacy_batchedtensor(tensor)


def _differentiably(
    job: _Job, tensors: dict[str, Tensor], gradients: dict[str, Tensor], names: frozenset[str]
) -> dict[str, Tensor]:
    """The gradients by PyTorch's own operations, for a second derivative or under `vmap`."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast("cpu", enabled=False):
        # One tensor may be several leaves, or be computed from another. Aliases keep them apart.
        tensors = {name: tensor.view_as(tensor) for name, tensor in tensors.items()}
        results = _in_torch(job.recurrence, job.sweep, tensors)
        used = [name for name in gradients if results[name].requires_grad]
        if not used or not names:
            return {}
        found = torch.autograd.grad(
            [results[name] for name in used],
            [tensors[name] for name in names],
            [gradients[name] for name in used],
            create_graph=create_graph,
            allow_unused=True,
        )
    return dict(zip(names, found, strict=True))


def _in_torch(
    recurrence: Recurrence, sweep: Sweep, tensors: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """What `run_recurrence` gives, by a loop of PyTorch's operations."""
    leaves = {
        name: tensors[name].reshape(_shape(n, sweep)) for name, n in recurrence.leaves.items()
    }
    like, live = next(iter(leaves.values())).new_zeros(sweep.steps, sweep.rows, 1), None
    if sweep.lengths is not None:
        live = (torch.arange(sweep.steps)[:, None] < torch.tensor(sweep.lengths))[..., None]
    outputs, states = torch_axes.sweep(recurrence, leaves, like, live, sweep.reverse)
    return dict(zip(recurrence.result_names, [*outputs, *states], strict=True))


def _shape(leaf: OpNode, sweep: Sweep) -> tuple[int, ...]:
    if leaf.op is Op.VECTOR:
        return (leaf.width,)
    return (sweep.steps, sweep.rows, leaf.width)[leaf.op is not Op.INPUT :]


def _arrays(
    recurrence: Recurrence, sweep: Sweep, tensors: Mapping[str, Tensor]
) -> dict[str, Array]:
    leaves = recurrence.leaves.items()
    return {name: cpu.readable(name, tensors[name]).reshape(_shape(n, sweep)) for name, n in leaves}


def _sources(recurrence: Recurrence, sweep: Sweep) -> dict[str, frozenset[str]]:
    """For each result, the leaves to which it may pass a gradient."""
    return _reach(recurrence, sweep.lengths is not None or not sweep.steps)


@functools.lru_cache(maxsize=256)
def _reach(recurrence: Recurrence, has_empty_rows: bool) -> dict[str, frozenset[str]]:
    found: dict[OpNode, frozenset[str]] = {}
    for node in recurrence.nodes:
        operands = node.args[1::2] if node.op is Op.SURROGATE else node.args
        if node.op.stops_gradients:
            operands = ()
        own = [node.attr.name] if node.op in ARRAYS else []
        found[node] = frozenset(own).union(*(found[a] for a in operands))
    direct = {update.leaf.attr.name: found[update.new] for update in recurrence.updates}

    def closed(names: frozenset[str]) -> frozenset[str]:
        more = names.union(*(direct.get(name, ()) for name in names))
        return names if more == names else closed(more)

    states = {
        name: closed(frozenset([name]) if has_empty_rows else direct[name]) for name in direct
    }
    return states | {name: closed(found[value]) for name, value in recurrence.outputs}
