"""A step in the form that back ends run, forward or backward, and the lowering of a trace to it.

Lowering cuts every value at each boundary that a `split` or `concat` implies. What is left works
on whole blocks, so an LSTM's four gates become four products and no operation moves columns.
"""

from __future__ import annotations

import functools
import hashlib
import itertools
import operator
from dataclasses import dataclass
from typing import NamedTuple

from recurra.base.caching import cached_property
from recurra.base.checks import Array
from recurra.base.limits import MAX_NODES, MAX_OPERANDS
from recurra.graph.nodes import (
    Columns,
    OpNode,
    Product,
    WeightBlock,
    apply,
    ordered,
)
from recurra.graph.operations import Op
from recurra.graph.parameters import Parameter
from recurra.graph.trace import Carry, Trace, TraceError
from recurra.graph.verify import Scope, verify

Y = "y"


class Output(NamedTuple):
    target: Columns
    value: OpNode


class Save(NamedTuple):
    slot: int
    value: OpNode


class Gradient(NamedTuple):
    """Adds `outer(left, right)`, or just `left` for a vector, summed over all rows and steps."""

    target: WeightBlock
    left: OpNode
    right: OpNode | None = None

    @property
    def factors(self) -> tuple[OpNode, ...]:
        return (self.left,) if self.right is None else (self.left, self.right)


@dataclass(frozen=True)
class Step:
    parameters: tuple[Parameter, ...]
    input_size: int
    carries: tuple[Carry, ...] = ()
    outputs: tuple[Output, ...] = ()
    saves: tuple[Save, ...] = ()
    gradients: tuple[Gradient, ...] = ()
    tape: tuple[int, ...] = ()  # the width of every slot, whichever step fills it

    @property
    def roots(self) -> list[OpNode]:
        """The values that it delivers."""
        roots = [carry.new for carry in self.carries]
        roots += [value for _, value in (*self.outputs, *self.saves)]
        return roots + [factor for gradient in self.gradients for factor in gradient.factors]

    @cached_property
    def nodes(self) -> list[OpNode]:
        """Every node, operands first."""
        return ordered(self.roots)

    @property
    def scalars(self) -> list[str]:
        """The names of the numbers that it is given at run time."""
        return list(dict.fromkeys(node.attr for node in self.nodes if node.op is Op.SCALAR))

    @property
    def trained(self) -> set[str]:
        """The parameters whose gradients it gives."""
        return {gradient.target.name for gradient in self.gradients}

    @property
    def initial(self) -> dict[str, float | Array]:
        """Each state's declared value: a number, or its elements in row-major order."""
        return {carry.leaf.attr.name: carry.initial for carry in self.carries}

    @property
    def multiply_adds(self) -> int:
        """Of the matrix products for one row, those for the weights' gradients included."""
        products = (n.width * a.width for n in self.nodes if n.op is Op.PRODUCT for a in n.args)
        return sum(products) + sum(g.left.width * g.right.width for g in self.gradients if g.right)

    @cached_property
    def digest(self) -> str:
        """Names this computation, alike in every process."""
        number = {node: k for k, node in enumerate(self.nodes)}
        text = (
            [(node, [number[a] for a in node.args]) for node in self.nodes],
            [(c.leaf, c.initial, number[c.new]) for c in self.carries],
            [(where, number[value]) for where, value in (*self.outputs, *self.saves)],
            [(g.target, [number[f] for f in g.factors]) for g in self.gradients],
            self.parameters,
            self.tape,
        )
        return hashlib.sha256(repr(text).encode()).hexdigest()

    def verify(self) -> None:
        """Raises ValueError if a pass has built something that no code generator may be given."""
        leaves = {carry.leaf for carry in self.carries}
        leaves |= {OpNode(Op.SAVED, width, attr=slot) for slot, width in enumerate(self.tape)}
        leaves |= {node for node in self.nodes if node.op in (Op.INPUT, Op.NOISE, Op.SCALAR)}
        verify(self.nodes, Scope({p.name: p.shape for p in self.parameters}, leaves, lowered=True))


def history_port(state: str) -> str:
    return f"history:{state}"


@functools.lru_cache(maxsize=256)
def lower(trace: Trace, history: bool, /) -> Step:
    """With `history`, every state's new value is an output too."""
    nodes = ordered([*trace.roots, *(carry.leaf for carry in trace.carries)])
    blocks: dict[OpNode, dict[int, OpNode]] = {}  # each value's blocks, by first column
    all_cuts = _cuts(nodes, trace.carries)
    for node, cuts in all_cuts.items():
        if node.op is Op.PRODUCT:  # a product for each pair of pieces
            _check_count((len(cuts) - 1) * (len(all_cuts[node.args[0]]) - 1) // 4)
        spans = itertools.pairwise(sorted(cuts))
        blocks[node] = {start: _block(node, start, stop - start, blocks) for start, stop in spans}
    carries = tuple(
        Carry(leaf, carry.initial, blocks[carry.new][start])
        for carry in trace.carries
        for start, leaf in blocks[carry.leaf].items()
    )
    outputs = [Output(Columns(Y, start), value) for start, value in blocks[trace.output].items()]
    if history:
        for leaf, _, new in carries:
            outputs.append(Output(leaf.attr._replace(name=history_port(leaf.attr.name)), new))
    step = Step(trace.parameters, trace.input_size, carries, tuple(outputs))
    _check_count(len(step.nodes))
    step.verify()
    if (count := len({node.args for node in step.nodes if node.op is Op.PRODUCT})) > MAX_OPERANDS:
        raise TraceError(
            f"the cell applies p.linear to {count} different values, counting each piece of a "
            f"split one apart, and the limit is {MAX_OPERANDS}"
        )
    return step


def _check_count(count: int) -> None:
    if count > MAX_NODES:
        raise TraceError(f"the cell has over {MAX_NODES} operations once its values are split")


def _cuts(nodes: list[OpNode], carries: tuple[Carry, ...]) -> dict[OpNode, set[int]]:
    """The columns at which each value is cut, its two ends among them."""
    # (part, whole, shift): column c of the part lines up with column c + shift of the whole
    links = [(carry.leaf, carry.new, 0) for carry in carries]
    for node in nodes:
        if node.op.is_elementwise:
            links += [(a, node, 0) for a in node.args]
        elif node.op is Op.SLICE:
            links.append((node, node.args[0], node.attr))
        elif node.op is Op.CONCAT:
            starts = itertools.accumulate((a.width for a in node.args), initial=0)
            links += [(a, node, start) for a, start in zip(node.args, starts, strict=False)]
    cuts = {node: {0, node.width} for node in nodes}
    before = 0
    while before != (count := sum(len(c) - 1 for c in cuts.values())):
        _check_count(count // 4)  # slices and constants will not all count in the end
        before = count
        for part, whole, shift in links:
            cuts[whole] |= {c + shift for c in cuts[part]}
            cuts[part] |= {c - shift for c in cuts[whole] if 0 < c - shift < part.width}
            _check_count(len(cuts[whole]) // 4)
    return cuts


def _block(node: OpNode, start: int, width: int, blocks: dict[OpNode, dict[int, OpNode]]) -> OpNode:
    """Columns `start` to `start + width` of a value, from the blocks of its operands."""
    operands = [blocks[a] for a in node.args]
    match node.op:
        case Op.CONSTANT | Op.SCALAR:
            return OpNode(node.op, width, attr=node.attr)
        case Op.INPUT | Op.STATE | Op.VECTOR | Op.NOISE:
            return OpNode(node.op, width, attr=node.attr._replace(offset=start))
        case Op.SLICE:
            return operands[0][node.attr + start]
        case Op.CONCAT:
            for part, pieces in zip(node.args, operands, strict=True):
                if start < part.width:
                    return pieces[start]
                start -= part.width
        case Op.BROADCAST:
            return operands[0][0].broadcast(width)
        case Op.SUM:  # equal blocks are added first, which leaves one reduction
            by_width = itertools.groupby(operands[0].values(), lambda block: block.width)
            return _total([_total(list(equal)).sum() for _, equal in by_width])
        case Op.PRODUCT:
            terms = []
            for column, operand in operands[0].items():
                bias = None if column or not node.attr.bias else Columns(node.attr.bias.name, start)
                product = Product((WeightBlock(node.attr.blocks[0].name, start, column),), bias)
                terms.append(OpNode(Op.PRODUCT, width, (operand,), product))
            return _total(terms)
    return apply(node.op, *(pieces[start] for pieces in operands))


def _total(terms: list[OpNode]) -> OpNode:
    return functools.reduce(operator.add, terms)
