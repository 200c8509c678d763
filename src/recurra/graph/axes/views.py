"""Builds the nodes that move and reduce values along axes, each in its simplest form.

So a view is never of a view or of a constant, and element-wise work is never repeated along an axis
over which all of its operands are broadcast. The later passes rely on both. Transposes move
towards the results, so that all the work on one value has its axes in one order, and can be fused.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from recurra.graph.axes.index_maps import IndexMap, dot, overlap, row_major
from recurra.graph.nodes import OpNode, Shape, apply, constant, ordered, squeezed
from recurra.graph.operations import Op


class Lookup(NamedTuple):
    """Element `i` is the table's at `map(i)`, moved along `axis` by element `i` of an index."""

    map: IndexMap
    axis: int


Piece = tuple[OpNode, IndexMap]


def seen_through(node: OpNode) -> Piece:
    """The value that a node is a view of, and the map to it. Any node is a view of itself."""
    if node.op is Op.VIEW:
        return node.args[0], node.attr
    return node, IndexMap.identity(len(node.shape))


def view(node: OpNode, shape: Shape, index: IndexMap) -> OpNode:
    """The value of `shape` whose element `i` is the node's at `index(i)`."""
    base, inner = seen_through(node)
    index = index.keeping(k for k, n in enumerate(shape) if n != 1).then(inner)
    shape = squeezed(shape)
    if base.op is Op.CONSTANT:
        return constant(base.attr, shape)
    if shape == base.shape and index == IndexMap.identity(len(shape)):
        return base
    found = _within_a_piece(base, shape, index) if base.op is Op.PLACE else None
    return found or OpNode(Op.VIEW, shape, (base,), index)


def _within_a_piece(whole: OpNode, shape: Shape, index: IndexMap) -> OpNode | None:
    bounds = index.bounds(shape)
    met = [(a, to) for a, to in pieces(whole) if overlap(bounds, to.bounds(a.shape))]
    if len(met) != 1:
        return None if met else constant(0, shape)
    ((piece, to),) = met
    if (piece.shape, to) == (shape, index) and to.is_one_to_one(shape):
        return piece
    pairs = zip(bounds, to.bounds(piece.shape), strict=True)
    if all(c <= a and b <= d for (a, b), (c, d) in pairs) and (back := to.inverse()):
        return view(piece, shape, index.then(back))
    return None


def spread(node: OpNode, shape: Shape, axes: Sequence[int]) -> OpNode:
    """Broadcasts to `shape`, of which the node has the given `axes`."""
    return view(node, shape, IndexMap.selecting(axes, len(shape)))


def without_axes(node: OpNode, axes: Iterable[int]) -> OpNode:
    """The node at index 0 of each of `axes`."""
    kept = sorted({*range(len(node.shape))} - {*axes})
    return view(node, tuple(node.shape[k] for k in kept), IndexMap.of_axes(kept, len(node.shape)))


def pieces(whole: OpNode) -> list[Piece]:
    return list(zip(whole.args, whole.attr, strict=True))


def place(shape: Shape, parts: Iterable[Piece]) -> OpNode:
    """Zeros, to which each part is added where its map says: a concatenation, or a padding."""
    together: dict[tuple[Shape, IndexMap], OpNode] = {}
    for part, to in parts:
        inner = pieces(part) if part.op is Op.PLACE else [(part, None)]
        for node, first in inner:
            key = node.shape, (to if first is None else first.then(to))
            together[key] = together[key] + node if key in together else node
    kept = [(a, to) for (_, to), a in together.items() if a is not constant(0, a.shape)]
    if not kept:
        return constant(0, shape)
    (only, to), *others = kept
    if not others and only.width == constant(0, shape).width and (back := to.inverse()):
        return view(only, shape, back)
    return OpNode(Op.PLACE, shape, *zip(*kept, strict=True))


def is_tiled(whole: OpNode) -> bool:
    """True only if each element of a `place` comes from exactly one piece."""
    parts = pieces(whole)
    if sum(a.width for a, _ in parts) != whole.width:
        return False
    bounds = [to.bounds(a.shape) for a, to in parts]
    return all(to.is_one_to_one(a.shape) for a, to in parts) and not any(
        itertools.starmap(overlap, itertools.combinations(bounds, 2))
    )


def reduce(op: Op, node: OpNode, axes: Iterable[int]) -> OpNode:
    """`op` is AXIS_SUM or AXIS_MAX."""
    if not (axes := tuple(sorted(axes))):
        return node
    kept = [k for k in range(len(node.shape)) if k not in axes]
    shape = tuple(node.shape[k] for k in kept)
    if node.op is Op.CONSTANT:
        count = node.width // constant(0, shape).width
        return constant(node.attr * (count if op is Op.AXIS_SUM else 1), shape)
    if (order := _memory_order([node])) != sorted(order):
        inner = reduce(op, _permuted(node, order), map(order.index, axes))
        return _permuted(inner, [[k for k in order if k in kept].index(k) for k in kept])
    return OpNode(op, shape, (node,), axes)


def moving_axes(node: OpNode) -> list[int]:
    """The axes along which a value may change."""
    return [] if node.op is Op.CONSTANT else seen_through(node)[1].moving


def pointwise(op: Op, *args: OpNode) -> OpNode:
    """An element-wise operation on operands of one shape."""
    shape, moving = args[0].shape, sorted({k for a in args for k in moving_axes(a)})
    if still := {*range(len(shape))} - {*moving}:
        return spread(pointwise(op, *(without_axes(a, still) for a in args)), shape, moving)
    if (order := _memory_order(args)) == moving:
        return apply(op, *args)
    result = apply(op, *(_permuted(a, order) for a in args))
    return _permuted(result, [order.index(k) for k in moving])


def _permuted(node: OpNode, order: Sequence[int]) -> OpNode:
    shape = tuple(node.shape[k] for k in order)
    return view(node, shape, IndexMap.of_axes(order, len(order)))


def _memory_order(operands: Sequence[OpNode]) -> list[int]:
    """The axes as they lie in an operand that has them all. Work on it keeps to that order."""
    axes = [*range(len(operands[0].shape))]
    full = [a for a in operands if moving_axes(a) == axes]
    if not full or any(a.op is not Op.VIEW for a in full):
        return axes
    steps, strides = full[0].attr.steps, row_major(full[0].args[0].shape)
    return sorted(axes, key=lambda k: -abs(dot(steps[k], strides)))


def total(terms: Iterable[OpNode], shape: Shape) -> OpNode:
    """The sum of terms of one shape. Those that are placed become one `place`."""
    terms = list(terms)
    placed = [piece for term in terms if term.op is Op.PLACE for piece in pieces(term)]
    rest = [term for term in terms if term.op is not Op.PLACE]
    return functools.reduce(operator.add, rest, place(shape, placed))


def rebuilt(node: OpNode, args: Sequence[OpNode]) -> OpNode:
    """The same operation on other operands of the same shapes, simplified."""
    if node.op.is_elementwise:
        return pointwise(node.op, *args)
    if node.op is Op.VIEW:
        return view(args[0], node.shape, node.attr)
    if node.op is Op.PLACE:
        return place(node.shape, zip(args, node.attr, strict=True))
    if node.op in (Op.AXIS_SUM, Op.AXIS_MAX):
        return reduce(node.op, args[0], node.attr)
    return node.on(args)


def rewritten(
    roots: Iterable[OpNode], replacements: Mapping[OpNode, OpNode], plain: bool = False
) -> dict[OpNode, OpNode]:
    """Maps every node under `roots` to its simplified counterpart once `replacements` are made.

    `plain` also drops what only the derivative needs: detaching, and custom gradients.
    """
    new = dict(replacements)
    for node in ordered(roots, replacements):
        args = [new[a] for a in node.args]
        drops = plain and node.op in (Op.DETACH, Op.SURROGATE)
        new[node] = args[0] if drops else rebuilt(node, args)
    return new
