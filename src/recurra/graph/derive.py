"""Reverse-mode derivatives: the backward step is one more graph of the same operations."""

import functools
import operator
from collections import defaultdict
from dataclasses import replace

from recurra.graph.nodes import Columns, OpNode, Product, WeightBlock, constant
from recurra.graph.operations import Op
from recurra.graph.step import Gradient, Output, Step
from recurra.graph.trace import X


def gradient_port(port: str) -> str:
    return f"d:{port}"


def derive(forward: Step) -> Step:
    """The backward step, still reading the forward step's nodes where it needs their values.

    Its states carry the gradients of the forward states. It reads the port `gradient_port(name)`
    for each forward output, and writes one for each forward input.
    """
    terms: dict[OpNode, list[OpNode]] = defaultdict(list)
    carried = [
        OpNode(
            Op.STATE, c.leaf.width, attr=c.leaf.attr._replace(name=gradient_port(c.leaf.attr.name))
        )
        for c in forward.carries
    ]
    for carry, leaf in zip(forward.carries, carried, strict=True):
        terms[carry.new].append(leaf)
    for target, value in forward.outputs:
        source = target._replace(name=gradient_port(target.name))
        terms[value].append(OpNode(Op.INPUT, value.width, attr=source))

    outputs, gradients = [], []
    for node in reversed(forward.nodes):
        if not terms[node]:
            continue
        g = _gathered(terms[node], node.width)
        if node.op is Op.INPUT:
            outputs.append(Output(node.attr._replace(name=gradient_port(node.attr.name)), g))
        elif node.op is Op.VECTOR:
            gradients.append(Gradient(WeightBlock(*node.attr), g))
        elif node.op is Op.PRODUCT:
            (operand,), (block,) = node.args, node.attr.blocks
            terms[operand].append(
                OpNode(Op.PRODUCT, operand.width, (g,), Product((block,), None, True))
            )
            gradients.append(Gradient(block, g, operand))
            if node.attr.bias:
                gradients.append(Gradient(WeightBlock(*node.attr.bias), g))
        elif rule := node.op.derivative:
            for operand, term in zip(node.args, rule(g, node, *node.args), strict=True):
                if term is not None:
                    terms[operand].append(term)

    carries = tuple(
        carry._replace(leaf=leaf, initial=0.0, new=_gathered(terms[carry.leaf], leaf.width))
        for carry, leaf in zip(forward.carries, carried, strict=True)
    )
    gradients.sort(key=lambda gradient: gradient.target)
    outputs += _unread(forward.input_size, outputs)
    return replace(forward, carries=carries, outputs=tuple(outputs), gradients=tuple(gradients))


def _unread(input_size: int, outputs: list[Output]) -> list[Output]:
    """Zero gradients for the columns of x that the step has no use for."""
    port = gradient_port(X)
    written = sorted((to.offset, to.offset + v.width) for to, v in outputs if to.name == port)
    edges = [0, *(edge for span in written for edge in span), input_size]
    gaps = zip(edges[::2], edges[1::2], strict=True)
    return [Output(Columns(port, a), constant(0, b - a)) for a, b in gaps if b > a]


def _gathered(terms: list[OpNode], width: int) -> OpNode:
    """The sum of `terms`. Those through one matrix become one product, and row sums one sum."""
    rest: list[OpNode] = []
    products: dict[tuple[str, int], list[tuple[WeightBlock, OpNode]]] = defaultdict(list)
    sums: dict[int, list[OpNode]] = defaultdict(list)
    for term in terms:
        if term.op is Op.PRODUCT:
            key = term.attr.blocks[0].name, term.args[0].width
            products[key] += zip(term.attr.blocks, term.args, strict=True)
        elif term.op is Op.SUM:
            sums[term.args[0].width].append(term.args[0])
        else:
            rest.append(term)
    for pairs in products.values():
        blocks, operands = zip(*sorted(pairs, key=lambda pair: pair[0]), strict=True)
        rest.append(OpNode(Op.PRODUCT, width, operands, Product(blocks, None, True)))
    rest += [functools.reduce(operator.add, values).sum() for values in sums.values()]
    return functools.reduce(operator.add, rest, constant(0, width))
