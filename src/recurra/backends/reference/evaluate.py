"""The values of one step's nodes."""

from collections.abc import Callable, Mapping

import numpy as np

from recurra.graph.nodes import Columns, OpNode
from recurra.graph.operations import Op
from recurra.graph.step import Step
from recurra.stack.schedule import Array


def columns(array: Array, offset: int, width: int) -> Array:
    return array[..., offset : offset + width]


def evaluate(
    step: Step, weights: Mapping[str, Array], rows: int, dtype: str, read: Callable[[OpNode], Array]
) -> dict[OpNode, Array]:
    """`read` gives the leaves that are neither constants nor weights."""

    def vector(where: Columns, width: int) -> Array:
        return columns(weights[where.name], where.offset, width)

    values: dict[OpNode, Array] = {}
    for node in step.nodes:
        args = [values[a] for a in node.args]
        if node.op.is_elementwise:
            value = node.op.meaning(*args)
        elif node.op is Op.PRODUCT:
            value = vector(node.attr.bias, node.width) if node.attr.bias else 0
            for (name, row, column), a in zip(node.attr.blocks, args, strict=True):
                matrix = weights[name][row:, column:]
                matrix = matrix if node.attr.transposed else matrix.T
                value = value + a @ matrix[: a.shape[1], : node.width]
        elif node.op is Op.SUM:
            value = args[0].sum(1, keepdims=True)
        elif node.op is Op.BROADCAST:
            value = args[0]
        elif node.op is Op.CONSTANT:
            value = node.attr
        elif node.op is Op.VECTOR:
            value = vector(node.attr, node.width)
        else:
            value = read(node)
        values[node] = np.broadcast_to(np.asarray(value, dtype), (rows, node.width))
    return values
