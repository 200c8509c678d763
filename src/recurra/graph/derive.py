"""Reverse-mode derivatives: the backward step is one more graph of the same operations."""

import functools
import operator
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

from recurra.graph.nodes import Block, Columns, Node, Product, apply, broadcast, constant, row_sum
from recurra.graph.step import Gradient, Output, Step
from recurra.graph.trace import X


def _select(condition: Node, g: Node) -> tuple[Node, Node]:
    return apply("where", condition, g, 0), apply("where", condition, 0, g)


def _to_smaller(g: Node, a: Node, b: Node) -> tuple[Node, Node]:
    """All of `g` to the smaller operand, and half to each at a tie, as in PyTorch."""
    share = apply("where", apply("equal", a, b), g * 0.5, g)
    return _select(apply("less", b, a), share)[1], _select(apply("less", a, b), share)[1]


# op -> (gradient of the result, result, *operands) -> gradient of each operand, or None
RULES: dict[str, Callable[..., tuple[Node | None, ...]]] = {
    "add": lambda g, y, a, b: (g, g),
    "sub": lambda g, y, a, b: (g, -g),
    "mul": lambda g, y, a, b: (g * b, g * a),
    "div": lambda g, y, a, b: (g / b, -(g / b * y)),
    "neg": lambda g, y, a: (-g,),
    "abs": lambda g, y, a: (g * (apply("less", 0, a) - apply("less", a, 0)),),
    "min": lambda g, y, a, b: _to_smaller(g, a, b),
    "max": lambda g, y, a, b: _to_smaller(g, b, a),
    "less": lambda g, y, a, b: (None, None),
    "less_equal": lambda g, y, a, b: (None, None),
    "equal": lambda g, y, a, b: (None, None),
    "where": lambda g, y, condition, a, b: (None, *_select(condition, g)),
    "sqrt": lambda g, y, a: (g * 0.5 / y,),
    "exp": lambda g, y, a: (g * y,),
    "expm1": lambda g, y, a: (g * (y + 1),),
    "log": lambda g, y, a: (g / a,),
    "log1p": lambda g, y, a: (g / (a + 1),),
    "tanh": lambda g, y, a: (g * (1 - y * y),),
    "sigmoid": lambda g, y, a: (g * (y - y * y),),
    "sum": lambda g, y, a: (broadcast(g, a.width),),
    "broadcast": lambda g, y, a: (row_sum(g),),
}


def gradient_port(port: str) -> str:
    return f"d:{port}"


def derive(forward: Step) -> Step:
    """The backward step, still reading the forward step's nodes where it needs their values.

    Its states carry the gradients of the forward states. It reads the port `gradient_port(name)`
    for each forward output, and writes one for each forward input.
    """
    terms: dict[Node, list[Node]] = defaultdict(list)
    carried = [
        Node("state", c.leaf.width, attr=c.leaf.attr._replace(name=gradient_port(c.leaf.attr.name)))
        for c in forward.carries
    ]
    for carry, leaf in zip(forward.carries, carried, strict=True):
        terms[carry.new].append(leaf)
    for target, value in forward.outputs:
        source = target._replace(name=gradient_port(target.name))
        terms[value].append(Node("input", value.width, attr=source))

    outputs, gradients = [], []
    for node in reversed(forward.nodes):
        if not terms[node]:
            continue
        g = _gathered(terms[node], node.width)
        if node.op == "input":
            outputs.append(Output(node.attr._replace(name=gradient_port(node.attr.name)), g))
        elif node.op == "vector":
            gradients.append(Gradient(Block(*node.attr), g))
        elif node.op == "product":
            (operand,), (block,) = node.args, node.attr.blocks
            terms[operand].append(
                Node("product", operand.width, (g,), Product((block,), None, True))
            )
            gradients.append(Gradient(block, g, operand))
            if node.attr.bias:
                gradients.append(Gradient(Block(*node.attr.bias), g))
        elif node.args:
            for operand, term in zip(node.args, RULES[node.op](g, node, *node.args), strict=True):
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


def _gathered(terms: list[Node], width: int) -> Node:
    """The sum of `terms`. Those through one matrix become one product, and row sums one sum."""
    rest: list[Node] = []
    products: dict[tuple[str, int], list[tuple[Block, Node]]] = defaultdict(list)
    sums: dict[int, list[Node]] = defaultdict(list)
    for term in terms:
        if term.op == "product":
            key = term.attr.blocks[0].name, term.args[0].width
            products[key] += zip(term.attr.blocks, term.args, strict=True)
        elif term.op == "sum":
            sums[term.args[0].width].append(term.args[0])
        else:
            rest.append(term)
    for pairs in products.values():
        blocks, operands = zip(*sorted(pairs, key=lambda pair: pair[0]), strict=True)
        rest.append(Node("product", width, operands, Product(blocks, None, True)))
    rest += [row_sum(functools.reduce(operator.add, values)) for values in sums.values()]
    return functools.reduce(operator.add, rest, constant(0, width))
