"""Finds the axes along which a step never mixes its elements: rows, heads, channels, columns.

Each index of such an axis is a recurrence of its own. So the axis can be cut into tiles that fit a
cache and go to different threads, or be taken out of the graph to become the rows of a call.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from recurra.graph.axes import views
from recurra.graph.axes.index_maps import IndexMap
from recurra.graph.axes.recurrence import Recurrence
from recurra.graph.nodes import OpNode, Shape, constant
from recurra.graph.operations import Op

# Views and constants are interned, so one may serve unrelated axes. Each use of one is therefore an
# entity of its own: (the user, or the root's number; the operand's number). Other nodes are theirs.
Entity = Hashable
_REUSED = Op.VIEW, Op.CONSTANT


@dataclass(frozen=True, eq=False)
class FreeAxis:
    recurrence: Recurrence
    length: int
    places: dict[Entity, int]  # which axis it is, in each entity that has it

    def axis_of(self, node: OpNode) -> int | None:
        """Of a node that is no view or constant."""
        return self.places.get(node)

    def axis_of_root(self, number: int) -> int | None:
        return self.places.get(_use(None, number, self.recurrence.roots[number]))

    def resized(self, length: int) -> tuple[Recurrence, dict[OpNode, OpNode]]:
        """The step for `length` of the axis's indices, and the counterparts of its nodes.

        At a length of 1 the axis is gone.
        """
        new: dict[OpNode, OpNode] = {}

        def sized(shape: Shape, entity: Entity) -> Shape:
            at = self.places.get(entity)
            return tuple(length if k == at else n for k, n in enumerate(shape))

        def between(index: IndexMap, source: Shape, target: Shape) -> IndexMap:
            index = index.keeping(k for k, n in enumerate(source) if n > 1)
            kept = [k for k, n in enumerate(target) if n > 1]
            return index.then(IndexMap.selecting(kept, len(target)))

        def used(user: OpNode | None, number: int, node: OpNode) -> OpNode:
            shape = sized(node.shape, _use(user, number, node))
            if node.op is not Op.VIEW:
                return constant(node.attr, shape) if node.op is Op.CONSTANT else new[node]
            (base,) = node.args
            index = between(node.attr, shape, sized(base.shape, base))
            return views.view(new[base], constant(0, shape).shape, index)

        for node in self.recurrence.nodes:
            if node.op in _REUSED:
                continue
            args = [used(node, k, a) for k, a in enumerate(node.args)]
            shapes = [sized(a.shape, _use(node, k, a)) for k, a in enumerate(node.args)]
            shape, attr = sized(node.shape, node), node.attr
            if node.op is Op.PLACE:
                attr = tuple(between(to, own, shape) for to, own in zip(attr, shapes, strict=True))
            elif node.op in (Op.AXIS_SUM, Op.AXIS_MAX):
                attr = tuple(k - shapes[0][:k].count(1) for k in attr)
            elif node.op is Op.TAKE:
                axis = attr.axis - shapes[0][: attr.axis].count(1)
                attr = views.Lookup(between(attr.map, shape, shapes[0]), axis)
            new[node] = views.rebuilt(OpNode(node.op, shape, tuple(args), attr), args)

        old = self.recurrence
        roots = iter([used(None, k, root) for k, root in enumerate(old.roots)])
        updates = tuple(u._replace(leaf=new[u.leaf], new=next(roots)) for u in old.updates)
        outputs = tuple(output._replace(value=next(roots)) for output in old.outputs)
        return Recurrence(updates, outputs, tuple(roots)), new


def _use(user: OpNode | None, number: int, node: OpNode) -> Entity:
    return (user, number) if node.op in _REUSED else node


def free_axes(recurrence: Recurrence) -> list[FreeAxis]:
    parents: dict[tuple[Entity, int], tuple[Entity, int]] = {}
    lengths: dict[tuple[Entity, int], int] = {}
    mixed = ("mixed", 0)

    def root_of(item: tuple[Entity, int]) -> tuple[Entity, int]:
        while (parent := parents.get(item, item)) != item:
            parents[item] = parents.get(parent, parent)
            item = parents[item]
        return item

    def join(source: tuple[Entity, Shape], target: tuple[Entity, Shape], index: IndexMap) -> None:
        """Axes that the map keeps whole are one. Any others that it touches are mixed."""
        left = {*range(len(target[1]))}
        for k, n in enumerate(source[1]):
            lengths[source[0], k], at = n, index.axis_of(k)
            if at is not None and n == target[1][at]:
                lengths[target[0], at] = n
                link((source[0], k), (target[0], at))
                left.remove(at)
            elif any(index.steps[k]):
                link((source[0], k), mixed)
        for at in left:
            link((target[0], at), mixed)

    def link(a: tuple[Entity, int], b: tuple[Entity, int]) -> None:
        parents[root_of(a)] = root_of(b)

    def use(user: OpNode | None, number: int, node: OpNode) -> tuple[Entity, Shape]:
        entity = _use(user, number, node), node.shape
        if node.op is Op.VIEW:
            join(entity, (node.args[0], node.args[0].shape), node.attr)
        return entity

    for node in recurrence.nodes:
        if node.op not in _REUSED:
            operands = [use(node, k, a) for k, a in enumerate(node.args)]
            for source, target, index in _relations(node, operands):
                join(source, target, index)
    for number, root in enumerate(recurrence.roots):
        entity = use(None, number, root)
        if number < len(recurrence.updates):
            state = recurrence.updates[number].leaf
            join(entity, (state, state.shape), IndexMap.identity(len(state.shape)))

    members = defaultdict(list)
    for item in lengths:
        members[root_of(item)].append(item)
    members.pop(root_of(mixed), None)
    found = [FreeAxis(recurrence, lengths[m[0]], dict(m)) for m in members.values()]
    pairs = zip(found, members.values(), strict=True)
    # A custom gradient need not be linear, so its parts from several tiles cannot be added up.
    custom = [node for node in recurrence.nodes if node.op is Op.SURROGATE]
    return [
        axis
        for axis, items in pairs
        if len(axis.places) == len(items) and all(node in axis.places for node in custom)
    ]


def _relations(
    node: OpNode, operands: list[tuple[Entity, Shape]]
) -> Iterator[tuple[tuple[Entity, Shape], tuple[Entity, Shape], IndexMap]]:
    """(source, target, map) for each way in which a node's indices follow its operands'."""
    own, rank = (node, node.shape), len(node.shape)
    same = IndexMap.identity(rank)
    match node.op:
        case Op.POSITION:
            yield ((None, -1), ()), own, same.keeping(())
        case Op.PLACE:
            yield from ((a, own, to) for a, to in zip(operands, node.attr, strict=True))
        case Op.AXIS_SUM | Op.AXIS_MAX:
            whole = len(operands[0][1])
            kept = (k for k in range(whole) if k not in node.attr)
            yield own, operands[0], IndexMap.of_axes(kept, whole)
        case Op.TAKE:
            yield own, operands[0], node.attr.map
            yield own, operands[1], same
        case Op.SURROGATE:
            yield own, operands[0], same
            yield own, (OpNode(Op.COTANGENT, node.shape, attr=node.attr), node.shape), same
            for value, rule in zip(operands[1::2], operands[2::2], strict=True):
                yield value, rule, IndexMap.identity(len(value[1]))
        case _:
            yield from ((own, operand, same) for operand in operands)
