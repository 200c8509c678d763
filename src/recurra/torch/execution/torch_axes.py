"""A recurrence with axes as plain PyTorch operations, in a Python loop over the steps."""

from collections.abc import Mapping

import torch
from torch import Tensor

from recurra.backends.scan_interface import GuardFailed
from recurra.graph.axes.recurrence import Recurrence
from recurra.graph.nodes import OpNode, dependents
from recurra.graph.operations import Op
from recurra.torch.execution import context
from recurra.torch.execution.torch_nodes import Evaluator, flat, needed

_PER_ROW = Op.INPUT, Op.STATE, Op.FIXED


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
    padding, evaluator = _Padding(live, reverse), Evaluator(x)
    frames, fixed = {}, {}
    for name, node in recurrence.leaves.items():
        if node.op is Op.VECTOR:
            evaluator.values[node] = padding.shared(leaves[name]).reshape(node.shape)
        elif node.op is Op.INPUT:
            frames[name] = padding.sequence(leaves[name]).unbind()
        elif node.op is Op.FIXED:
            fixed[name] = leaves[name].reshape(rows, node.width)
    spare = {name: padding.longest_row(value) for name, value in (fixed | states).items()}
    nodes = needed(recurrence.roots, set(recurrence.leaves.values()))
    varying = dependents(recurrence.nodes, lambda n: n.op in _PER_ROW)
    evaluator.evaluate([node for node in nodes if node not in varying])
    inner = [node for node in nodes if node in varying]

    def record(node: OpNode) -> Tensor:
        return flat(evaluator.values[node], node.shape).expand(rows, node.width)

    records = []
    for t in reversed(range(steps)) if reverse else range(steps):
        now = {
            name: padding.select(t, value, spare[name]) for name, value in (fixed | states).items()
        }
        for name, value in (now | {name: each[t] for name, each in frames.items()}).items():
            node = recurrence.leaves[name]
            evaluator.values[node] = value.reshape(rows, *node.shape)
        evaluator.evaluate(inner)
        records.append([padding.select(t, record(value), 0.0) for _, value in recurrence.outputs])
        for name, update in zip(names, recurrence.updates, strict=True):
            states[name] = padding.select(t, record(update.new), states[name])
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

    def longest_row(self, value: Tensor) -> Tensor:
        return value if self._live is None else value.detach().index_select(0, self._row)

    def sequence(self, value: Tensor) -> Tensor:
        if self._live is None:
            return value
        frame = value.detach().index_select(0, self._step).index_select(1, self._row)
        return torch.where(self._live, value, frame)

    def shared(self, value: Tensor) -> Tensor:
        """If every row is empty, there is no step to compute again."""
        return value if self._live is None else torch.where(self._live.any(), value, value.detach())
