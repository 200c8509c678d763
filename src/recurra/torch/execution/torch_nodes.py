"""The nodes of a step with axes as plain PyTorch operations.

A node's tensor is `[rows, *shape]`, or just `shape` if all rows share it.
"""

import functools
import math
from collections.abc import Callable, Container, Sequence
from typing import Any

import torch
from torch import Tensor

from recurra.graph.axes import views
from recurra.graph.axes.index_maps import IndexMap, dot, row_major
from recurra.graph.nodes import OpNode, Shape, ordered
from recurra.graph.operations import Op

# The operations that torch does not have under the same name and meaning.
_OPERATIONS: dict[Op, Callable[..., Tensor]] = {
    Op.MIN: torch.minimum,
    Op.MAX: torch.maximum,
    Op.LESS: lambda a, b: (a < b).to(a.dtype),
    Op.LESS_EQUAL: lambda a, b: (a <= b).to(a.dtype),
    Op.EQUAL: lambda a, b: (a == b).to(a.dtype),
    Op.WHERE: lambda condition, a, b: torch.where(condition != 0, a, b),
}


def elementwise(op: Op, *args: Tensor) -> Tensor:
    return (_OPERATIONS.get(op) or getattr(torch, op))(*args)


def _factors(node: OpNode) -> tuple[OpNode, ...]:
    """The two operands of a matrix product; nothing for any other node."""
    terms = node.args[0] if node.op is Op.AXIS_SUM else node
    is_product = node.op is Op.AXIS_SUM and terms.op is Op.MUL
    return terms.args if is_product and any(a.op is Op.VIEW for a in terms.args) else ()


def _operands(node: OpNode) -> Sequence[OpNode]:
    """What a node is computed from. The rules of a custom gradient wait for the backward pass."""
    if node.op is Op.SURROGATE:
        return node.args[0], *_read_by_rules(node)
    return _factors(node) or node.args


def needed(roots: Sequence[OpNode], known: Container[OpNode]) -> list[OpNode]:
    """The nodes to evaluate, in order. The terms of a matrix product are not among them."""
    nodes, wanted = ordered(roots, known), set(roots)
    for node in reversed(nodes):
        if node in wanted:
            wanted.update(_operands(node))
    return [node for node in nodes if node in wanted]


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
        evaluator, rules = Evaluator(gradient), node.args[2::2]
        values = evaluator.values
        values |= zip(_read_by_rules(node), read, strict=True)
        values |= {node.args[0]: result, OpNode(Op.COTANGENT, node.shape, attr=node.attr): gradient}
        evaluator.evaluate(needed(rules, values))
        rows = gradient.shape[: gradient.dim() - len(node.shape)]
        found = [values[rule].expand((*rows, *rule.shape)) for rule in rules]
        return None, None, *found, *[None] * (len(read) - len(found))


def flat(tensor: Tensor, shape: Shape) -> Tensor:
    return tensor.reshape(*tensor.shape[: tensor.dim() - len(shape)], math.prod(shape))


def _shaped(flat: Tensor, shape: Sequence[int]) -> Tensor:
    return flat.reshape((*flat.shape[:-1], *shape))


class Evaluator:
    """It works in the dtype and on the device of `like`. The caller gives it the leaves' values."""

    def __init__(self, like: Tensor) -> None:
        self._like = like
        self.values: dict[OpNode, Tensor] = {}
        self.faults: list[Tensor] = []  # for each look-up, whether an index was outside its table
        self._compact: dict[OpNode, Tensor] = {}  # views, without the axes that they broadcast
        self._known_offsets: dict[tuple[IndexMap, Shape, Shape], Tensor] = {}

    def evaluate(self, nodes: Sequence[OpNode]) -> None:
        for node in nodes:
            self.values[node] = self._product(node) if _factors(node) else self._value(node)

    def _value(self, node: OpNode) -> Tensor:
        args = [self.values[a] for a in _operands(node)]
        match node.op:
            case Op.CONSTANT:
                return self._like.new_full((), node.attr).expand(node.shape)
            case Op.POSITION:
                return torch.arange(node.width, device=self._like.device).to(self._like.dtype)
            case Op.COPY:
                return args[0]
            case Op.DETACH:
                return args[0].detach()
            case Op.SURROGATE:
                pairs = zip(args, _operands(node), strict=True)
                rows = max((v.shape[: v.dim() - len(a.shape)] for v, a in pairs), key=len)
                value = args[0].expand((*rows, *node.shape))
                return _Surrogate.apply(node, value, *args[1:])  # type: ignore[no-any-return, no-untyped-call]
            case Op.AXIS_SUM | Op.AXIS_MAX:
                axes = [axis - len(node.args[0].shape) for axis in node.attr]
                return args[0].sum(axes) if node.op is Op.AXIS_SUM else args[0].amax(axes)
            case Op.VIEW:
                return self._view(node, args[0])
            case Op.PLACE:
                return self._place(node, args)
            case Op.TAKE:
                return self._take(node, *args)
        return elementwise(node.op, *args)

    def _product(self, node: OpNode) -> Tensor:
        operands: list[object] = []
        for factor in _factors(node):
            tensor, axes = self.values[factor], range(len(factor.shape))
            moving = views.seen_through(factor)[1].moving
            compact = self._compact.get(factor, tensor)
            operands += [compact, [..., *(moving if factor in self._compact else axes)]]
        kept = (k for k in range(len(node.args[0].shape)) if k not in node.attr)
        return torch.einsum(*operands, [..., *kept])

    def _view(self, node: OpNode, base: Tensor) -> Tensor:
        moving, whole = node.attr.moving, node.args[0].shape
        index, shape = node.attr.keeping(moving), tuple(node.shape[k] for k in moving)
        leading = base.shape[: base.dim() - len(whole)]
        if math.prod(shape) == math.prod(whole) and index.inverse():
            order = (len(leading) + index.axis_of(k) for k in range(len(shape)))
            compact = base.permute((*range(len(leading)), *order))
        else:
            offsets = self._offsets(index, shape, whole)
            compact = _shaped(flat(base, whole).index_select(-1, offsets), shape)
        self._compact[node] = compact
        ones = (n if k in moving else 1 for k, n in enumerate(node.shape))
        return compact.reshape((*leading, *ones)).expand((*leading, *node.shape))

    def _place(self, node: OpNode, args: list[Tensor]) -> Tensor:
        parts = [flat(value, a.shape) for value, a in zip(args, node.args, strict=True)]
        leading = max((part.shape[:-1] for part in parts), key=len)
        joined = torch.cat([part.expand(*leading, -1) for part in parts], -1)
        offsets = torch.cat(
            [self._offsets(to, a.shape, node.shape) for a, to in views.pieces(node)]
        )
        return _shaped(
            joined.new_zeros(*leading, node.width).index_add(-1, offsets, joined), node.shape
        )

    def _take(self, node: OpNode, table: Tensor, index: Tensor) -> Tensor:
        whole, (to, axis) = node.args[0].shape, node.attr
        table, index = flat(table, whole), flat(index.detach(), node.shape)
        inside = index.nan_to_num().clamp(0, whole[axis] - 1).long()
        self.faults.append((outside := inside != index).any())
        offsets = self._offsets(to, node.shape, whole) + inside * row_major(whole)[axis]
        if table.dim() == 1:
            found = table[offsets]
        else:
            found = table.gather(1, offsets.expand(table.shape[0], -1))
        return _shaped(torch.where(outside, math.nan, found), node.shape)

    def _offsets(self, index: IndexMap, source: Shape, target: Shape) -> Tensor:
        """Where each element of `source` lies among the target's, both in row-major order."""
        if (key := (index, source, target)) not in self._known_offsets:
            strides, device = row_major(target), self._like.device
            offsets = torch.full((), dot(index.origin, strides), device=device)
            for length, step in zip(source, index.steps, strict=True):
                offsets = offsets[..., None] + torch.arange(length, device=device) * dot(
                    step, strides
                )
            self._known_offsets[key] = offsets.reshape(-1)
        return self._known_offsets[key]
