"""The backward step of a recurrence with axes. Element-wise rules come from the table."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterator
from typing import NamedTuple

from recurra.graph.axes import views
from recurra.graph.axes.recurrence import ARRAYS, Named, Recurrence, Update, leaf
from recurra.graph.derive import gradient_port
from recurra.graph.nodes import OpNode
from recurra.graph.operations import Op


class Backward(NamedTuple):
    """It reads the nodes of the plain forward step where it needs their values.

    It runs through time the other way. Its states carry the gradients of the forward states, and it
    reads an INPUT for each forward output. Both are named by `gradient_port`.
    """

    updates: tuple[Update, ...]
    # Terms for the other leaves, by their names. They add up over all steps unless the leaf is an
    # INPUT, and over all rows too if it is a VECTOR. A leaf may have any number of them.
    terms: tuple[Named, ...]


def derive(forward: Recurrence, wanted: Container[str]) -> Backward:
    """`wanted` names the leaves that need a gradient. States always get one."""
    active: set[OpNode] = set()
    for node in forward.nodes:
        asked = node.op is Op.STATE or (node.op in ARRAYS and node.attr.name in wanted)
        if asked or (node.op is not Op.DETACH and not active.isdisjoint(node.args)):
            active.add(node)

    terms: dict[OpNode, list[OpNode]] = defaultdict(list)
    carried = [
        leaf(Op.STATE, gradient_port(u.leaf.attr.name), u.new.shape) for u in forward.updates
    ]
    for update, state in zip(forward.updates, carried, strict=True):
        terms[update.new].append(state)
    for name, value in forward.outputs:
        terms[value].append(leaf(Op.INPUT, gradient_port(name), value.shape))
    for node in reversed(forward.nodes):
        if node in active and node.args and terms[node]:
            # Each term goes through a view by itself, so that each stays a matrix product.
            apart = node.op is Op.VIEW
            for g in terms[node] if apart else [views.total(terms[node], node.shape)]:
                for operand, term in _rule(node, g):
                    terms[operand].append(term)

    news = [views.total(terms[u.leaf], u.leaf.shape) for u in forward.updates]
    named = [
        (name, term)
        for name, node in forward.leaves.items()
        if node in active and node.op is not Op.STATE
        for term in terms[node]
    ]
    plain = views.rewritten([*news, *(term for _, term in named)], {}, plain=True)
    return Backward(
        tuple(Update(state, plain[new]) for state, new in zip(carried, news, strict=True)),
        tuple(Named(name, plain[term]) for name, term in named),
    )


def _rule(node: OpNode, g: OpNode) -> Iterator[tuple[OpNode, OpNode]]:
    """A term of the gradient for each operand that gets one."""
    first = node.args[0]
    match node.op:
        case Op.COPY:
            yield first, g
        case Op.VIEW:
            moving = node.attr.moving
            summed = views.reduce(Op.AXIS_SUM, g, {*range(len(node.shape))} - {*moving})
            yield first, views.place(first.shape, [(summed, node.attr.keeping(moving))])
        case Op.PLACE:
            yield from ((a, views.view(g, a.shape, to)) for a, to in views.pieces(node))
        case Op.AXIS_SUM:
            yield first, _spread(g, node)
        case Op.AXIS_MAX:
            # The maximum is found again, behind a copy, so that no saved one can differ by a
            # rounding from the elements that it is compared with. Ties share the gradient.
            top = views.reduce(Op.AXIS_MAX, OpNode(Op.COPY, first.shape, (first,)), node.attr)
            hit = first.apply("equal", _spread(top, node))
            yield first, hit * _spread(g / views.reduce(Op.AXIS_SUM, hit, node.attr), node)
        case Op.TAKE:
            yield first, OpNode(Op.SCATTER, first.shape, (g, node.args[1]), node.attr)
        case Op.SURROGATE:
            operands, rules = node.args[1::2], node.args[2::2]
            new = views.rewritten(rules, {OpNode(Op.COTANGENT, node.shape, attr=node.attr): g})
            yield from zip(operands, map(new.__getitem__, rules), strict=True)
        case _ if node.op.derivative:
            pairs = zip(node.args, node.op.derivative(g, node, *node.args), strict=True)
            yield from ((operand, term) for operand, term in pairs if term is not None)


def _spread(value: OpNode, reduction: OpNode) -> OpNode:
    shape = reduction.args[0].shape
    return views.spread(value, shape, [k for k in range(len(shape)) if k not in reduction.attr])
