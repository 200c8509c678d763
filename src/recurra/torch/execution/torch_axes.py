"""A recurrence with axes as plain PyTorch operations, in a Python loop over the steps.

A node's tensor is `[rows, *shape]`, or just `shape` if all rows share it.
"""

import math
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from recurra.backends.scan_interface import GuardFailed
from recurra.graph.axes import views
from recurra.graph.axes.index_maps import IndexMap, dot, row_major
from recurra.graph.axes.recurrence import Recurrence
from recurra.graph.nodes import OpNode, Shape, dependents
from recurra.graph.operations import Op
from recurra.torch.execution import context

# The operations that torch does not have under the same name and meaning.
_OPERATIONS: dict[Op, Callable[..., Tensor]] = {
    Op.MIN: torch.minimum,
    Op.MAX: torch.maximum,
    Op.LESS: lambda a, b: (a < b).to(a.dtype),
    Op.LESS_EQUAL: lambda a, b: (a <= b).to(a.dtype),
    Op.EQUAL: lambda a, b: (a == b).to(a.dtype),
    Op.WHERE: lambda condition, a, b: torch.where(condition != 0, a, b),
}
_PER_ROW = Op.INPUT, Op.STATE, Op.FIXED


def elementwise(op: Op, *args: Tensor) -> Tensor:
    return (_OPERATIONS.get(op) or getattr(torch, op))(*args)


def sweep(
    recurrence: Recurrence,
    leaves: Mapping[str, Tensor],
    x: Tensor,
    live: Tensor | None,
    reverse: bool,
) -> tuple[list[Tensor], list[Tensor]]:
    """The outputs and the final states. `x` and `live` start with the axes `[steps, rows]`.

    A look-up outside its table raises GuardFailed. Where values cannot be read, as under a
    transform, it gives NaN.
    """
    (steps, rows), names = x.shape[:2], [u.leaf.attr.name for u in recurrence.updates]
    states = {name: leaves[name] for name in names}
    if not steps or not rows:
        empty = [x[..., :1].expand(steps, rows, value.width) for _, value in recurrence.outputs]
        return empty, list(states.values())
    padding, evaluator = _Padding(live, reverse), _Evaluator(x)
    frames, fixed = {}, {}
    for name, node in recurrence.leaves.items():
        if node.op is Op.VECTOR:
            evaluator.values[node] = padding.shared(leaves[name]).reshape(node.shape)
        elif node.op is Op.INPUT:
            frames[name] = padding.sequence(leaves[name]).unbind()
        elif node.op is Op.FIXED:
            fixed[name] = leaves[name].reshape(rows, node.width)
    spare = {name: padding.first_row(value) for name, value in (fixed | states).items()}
    nodes, varying = _needed(recurrence), dependents(recurrence.nodes, lambda n: n.op in _PER_ROW)
    evaluator.evaluate([node for node in nodes if node not in varying])
    inner = [node for node in nodes if node in varying]

    def flat(node: OpNode) -> Tensor:
        return _flat(evaluator.values[node], node.shape).expand(rows, node.width)

    records = []
    for t in reversed(range(steps)) if reverse else range(steps):
        now = {
            name: padding.select(t, value, spare[name]) for name, value in (fixed | states).items()
        }
        for name, value in (now | {name: each[t] for name, each in frames.items()}).items():
            node = recurrence.leaves[name]
            evaluator.values[node] = value.reshape(rows, *node.shape)
        evaluator.evaluate(inner)
        records.append([padding.select(t, flat(value), 0.0) for _, value in recurrence.outputs])
        for name, update in zip(names, recurrence.updates, strict=True):
            states[name] = padding.select(t, flat(update.new), states[name])
    is_readable = not x.is_meta and context.eager(leaves.values())
    if evaluator.faults and is_readable and torch.stack(evaluator.faults).any() and padding.any():
        raise GuardFailed
    in_time_order = records[::-1] if reverse else records
    return [torch.stack(each) for each in zip(*in_time_order, strict=True)], list(states.values())


class _Padding:
    """A row that has ended computes the longest row's first step again, and its result is dropped.

    Zeros in its place could give NaN, which would reach the parameters' gradients.
    """

    def __init__(self, live: Tensor | None, reverse: bool) -> None:
        self._live = live
        if live is not None:
            length, self._row = live.sum(0).max(0)
            self._step = (length - 1).clamp(min=0) * reverse

    def any(self) -> bool:
        return self._live is None or bool(self._live.any())

    def select(self, t: int, value: Tensor, other: Tensor | float) -> Tensor:
        return value if self._live is None else torch.where(self._live[t], value, other)

    def first_row(self, value: Tensor) -> Tensor:
        return value if self._live is None else value.detach().index_select(0, self._row)

    def sequence(self, value: Tensor) -> Tensor:
        if self._live is None:
            return value
        frame = value.detach().index_select(0, self._step).index_select(1, self._row)
        return torch.where(self._live, value, frame)

    def shared(self, value: Tensor) -> Tensor:
        """If every row is empty, there is no step to compute again."""
        return value if self._live is None else torch.where(self._live.any(), value, value.detach())


def _factors(node: OpNode) -> tuple[OpNode, ...]:
    """The two operands of a matrix product; nothing for any other node."""
    terms = node.args[0] if node.op is Op.AXIS_SUM else node
    is_product = node.op is Op.AXIS_SUM and terms.op is Op.MUL
    return terms.args if is_product and any(a.op is Op.VIEW for a in terms.args) else ()


def _needed(recurrence: Recurrence) -> list[OpNode]:
    """The nodes to evaluate, in order. The terms of a matrix product are not among them."""
    needed = set(recurrence.roots)
    for node in reversed(recurrence.nodes):
        if node in needed:
            needed.update(_factors(node) or node.args)
    return [
        node
        for node in recurrence.nodes
        if node in needed and node not in recurrence.leaves.values()
    ]


def _flat(tensor: Tensor, shape: Shape) -> Tensor:
    return tensor.reshape(*tensor.shape[: tensor.dim() - len(shape)], math.prod(shape))


def _shaped(flat: Tensor, shape: Sequence[int]) -> Tensor:
    return flat.reshape((*flat.shape[:-1], *shape))


class _Evaluator:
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
        args = [self.values[a] for a in node.args]
        match node.op:
            case Op.CONSTANT:
                return self._like.new_full((), node.attr).expand(node.shape)
            case Op.POSITION:
                return torch.arange(node.width, device=self._like.device).to(self._like.dtype)
            case Op.COPY:
                return args[0]
            case Op.DETACH:
                return args[0].detach()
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
            is_view, axes = factor.op is Op.VIEW, views.seen_through(factor)[1].moving
            operands += [(self._compact if is_view else self.values)[factor], [..., *axes]]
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
            compact = _shaped(_flat(base, whole).index_select(-1, offsets), shape)
        self._compact[node] = compact
        ones = (n if k in moving else 1 for k, n in enumerate(node.shape))
        return compact.reshape((*leading, *ones)).expand((*leading, *node.shape))

    def _place(self, node: OpNode, args: list[Tensor]) -> Tensor:
        parts = [_flat(value, a.shape) for value, a in zip(args, node.args, strict=True)]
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
        table, index = _flat(table, whole), _flat(index.detach(), node.shape)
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
