"""Runs a `Recurrence` as a loop of PyTorch's operations, so that autograd sees all of it."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from recurra.backends.scan_interface import Sweep
from recurra.graph.axes.index_maps import IndexMap, dot, row_major
from recurra.graph.axes.recurrence import Recurrence
from recurra.graph.nodes import OpNode, Shape, ordered
from recurra.graph.operations import Op

Values = dict[OpNode, Tensor]  # each is [rows or 1, *shape]
_RENAMED = {Op.MIN: "minimum", Op.MAX: "maximum", Op.EQUAL: "eq"}


def interpreted(
    recurrence: Recurrence, sweep: Sweep, tensors: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """What `run_recurrence` gives, for a call whose guards are known to hold."""
    steps, rows, like = sweep.steps, sweep.rows, next(iter(tensors.values()))
    lengths = torch.full([rows], steps) if sweep.lengths is None else torch.tensor(sweep.lengths)
    given: dict[OpNode, Any] = {}
    for name, node in recurrence.leaves.items():
        leading = {Op.INPUT: (steps, rows), Op.VECTOR: (1,)}.get(node.op, (rows,))
        tensor = tensors[name].reshape(*leading, *node.shape)
        given[node] = tensor.unbind() if node.op is Op.INPUT else tensor
    outputs = {
        name: [like.new_zeros(rows, *value.shape)] * steps for name, value in recurrence.outputs
    }
    for t in range(steps)[:: -1 if sweep.reverse else 1]:
        if not len(live := (lengths > t).nonzero()[:, 0]):
            continue
        values = {
            node: v if node.op is Op.VECTOR else (v[t] if node.op is Op.INPUT else v)[live]
            for node, v in given.items()
        }
        _evaluate(recurrence.roots, values, like)
        for name, value in recurrence.outputs:
            outputs[name][t] = outputs[name][t].index_put((live,), values[value])
        for state, new in recurrence.updates:
            given[state] = given[state].index_put((live,), values[new])
    states = {state.attr.name: given[state].reshape(rows, -1) for state, _ in recurrence.updates}
    return states | {name: torch.stack(ys).reshape(steps, rows, -1) for name, ys in outputs.items()}


def shared_values(roots: list[OpNode], tensors: Mapping[str, Tensor], like: Tensor) -> list[Tensor]:
    """Nodes that depend on VECTOR leaves alone, in the dtype and on the device of `like`."""
    leaves = (node for node in ordered(roots) if node.op is Op.VECTOR)
    values = {node: tensors[node.attr.name].reshape(1, *node.shape) for node in leaves}
    _evaluate(roots, values, like)
    return [values[root] for root in roots]


def _evaluate(roots: list[OpNode], values: Values, like: Tensor) -> None:
    """Adds the roots to `values`. The rules of custom gradients wait for the backward pass."""
    waiting = list(roots)
    while waiting:
        node = waiting[-1]
        needed = [node.args[0], *_read_by_rules(node)] if node.op is Op.SURROGATE else node.args
        if node in values:
            waiting.pop()
        elif missing := [a for a in needed if a not in values]:
            waiting += missing
        else:
            values[node] = _value(node, [values[a] for a in needed], like)


@functools.lru_cache(maxsize=256)
def _read_by_rules(node: OpNode) -> list[OpNode]:
    """A SURROGATE's operands, and then the other values of the forward step that its rules read."""
    late = {OpNode(Op.COTANGENT, node.shape, attr=node.attr), node.args[0]}
    read = list(node.args[1::2])
    for each in ordered(node.args[2::2], set(late)):
        if not late.isdisjoint(each.args):
            late.add(each)
            read += [a for a in each.args if a not in late]
    return [*read, *(rule for rule in node.args[2::2] if rule not in late)]


class _Surrogate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, node: OpNode, value: Tensor, *read: Tensor) -> Tensor:
        ctx.node, result = node, value.clone()
        ctx.save_for_backward(result, *read)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        node, (result, *read) = ctx.node, ctx.saved_tensors
        values = dict(zip(_read_by_rules(node), read, strict=True))
        values |= {node.args[0]: result, OpNode(Op.COTANGENT, node.shape, attr=node.attr): gradient}
        rules = node.args[2::2]
        _evaluate(list(rules), values, gradient)
        found = [values[rule].expand(len(gradient), *rule.shape) for rule in rules]
        return None, None, *found, *[None] * (len(read) - len(found))


def _value(node: OpNode, args: list[Tensor], like: Tensor) -> Tensor:
    rows = max(map(len, args), default=1)
    match node.op:
        case Op.CONSTANT:
            return like.new_full((1, *node.shape), node.attr)
        case Op.POSITION:
            return torch.arange(node.width, dtype=like.dtype, device=like.device)[None]
        case Op.COPY:
            return args[0]
        case Op.DETACH:
            return args[0].detach()
        case Op.SURROGATE:
            value = args[0].expand(rows, *node.shape)
            return _Surrogate.apply(node, value, *args[1:])  # type: ignore[no-any-return, no-untyped-call]
        case Op.VIEW:
            return _viewed(node, args[0].reshape(rows, -1))
        case Op.AXIS_SUM | Op.AXIS_MAX:
            reduce = torch.sum if node.op is Op.AXIS_SUM else torch.amax
            return reduce(args[0], [1 + axis for axis in node.attr])
        case Op.PLACE:
            whole = like.new_zeros(rows, node.width)
            for part, to, value in zip(node.args, node.attr, args, strict=True):
                offsets = _offsets(to, part.shape, node.shape).flatten().to(like.device)
                whole = whole.index_add(1, offsets, value.reshape(-1, part.width).expand(rows, -1))
            return whole.reshape(rows, *node.shape)
        case Op.TAKE:
            shape = node.args[0].shape
            moved = args[1].long() * row_major(shape)[node.attr.axis]
            offsets = (_offsets(node.attr.map, node.shape, shape).to(like.device) + moved).reshape(
                -1, node.width
            )
            table = args[0].reshape(len(args[0]), -1).expand(rows, -1)
            return table.gather(1, offsets.expand(rows, -1)).reshape(rows, *node.shape)
        case Op.WHERE:
            return torch.where(args[0] != 0, args[1], args[2])
    result: Tensor = getattr(torch, _RENAMED.get(node.op, node.op))(*args)
    return result.to(like.dtype)


def _viewed(node: OpNode, base: Tensor) -> Tensor:
    """`base` is `[rows, width]`. PyTorch's strides serve unless the view overlaps or runs back."""
    index, target, moving = node.attr, node.args[0].shape, node.attr.moving
    strides = [dot(step, row_major(target)) for step in index.steps]
    if min(strides, default=0) < 0 or not index.keeping(moving).is_one_to_one(
        tuple(node.shape[k] for k in moving)
    ):
        return base[:, _offsets(index, node.shape, target)]
    base = base.contiguous()[:, dot(index.origin, row_major(target)) :]
    shape = [n if stride else 1 for n, stride in zip(node.shape, strides, strict=True)]
    return base.as_strided((len(base), *shape), (base.stride(0), *strides)).expand(-1, *node.shape)


def _offsets(index: IndexMap, source: Shape, target: Shape) -> Tensor:
    """For each index of the source, where the map takes it among the target's elements."""
    strides = row_major(target)
    offsets = torch.tensor(dot(index.origin, strides))
    for length, step in zip(source, index.steps, strict=True):
        offsets = offsets[..., None] + torch.arange(length) * dot(step, strides)
    return offsets
