"""Groups the work of one section into loop nests, and decides which values reach memory.

Nodes are placed from the last to the first, each as late as its users allow. An element-wise node
is computed inside its users' nests, unless that would repeat its work. A view is only an index map.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from recurra.backends.cpu.scan.buffers import Access, Buffer, Space
from recurra.graph.axes import views
from recurra.graph.axes.index_maps import IndexMap
from recurra.graph.nodes import OpNode, Shape, constant, ordered
from recurra.graph.operations import Cost, Op

STEP_AXIS, ROW_AXIS = -2, -1  # a nest's own axes count from 0
_REDUCTIONS = Op.AXIS_SUM, Op.AXIS_MAX
_NESTS_BACK = 6  # how far back work looks for a nest to join
_MOST_STATEMENTS = 16  # in one nest, whose addresses should fit the registers
_ANYWHERE = IndexMap((-1,), ())  # how a look-up reads its table


class Write(NamedTuple):
    """Puts each element of `value` where `to` maps it. Elements that meet there are reduced."""

    value: OpNode
    to: Access
    adds: bool = False  # to what is there
    reduction: Op = Op.AXIS_SUM
    lookup: tuple[OpNode, int] | None = None  # moves each element along that axis of the buffer

    @property
    def operands(self) -> tuple[OpNode, ...]:
        return (self.value, self.lookup[0]) if self.lookup else (self.value,)


class Term(NamedTuple):
    """One value of a nest's body. `op` is element-wise, CONSTANT, TAKE, or SAVED for a load."""

    op: Op
    args: tuple[int, ...] = ()  # earlier terms
    attr: Any = None  # a load's Access; a look-up's Access and axis; a constant's number


class Statement(NamedTuple):
    value: int  # a term
    to: Access
    adds: bool = False
    reduction: Op = Op.AXIS_SUM
    reduced: frozenset[int] = frozenset()  # the axes over which it is reduced, in registers
    lookup: tuple[int, int] | None = None  # a term, and an axis of the buffer


@dataclass(eq=False)
class Nest:
    """Loops over `shape`, and over the section's steps and rows, around one body.

    Of any two statements, one is reduced over all the axes that the other is.
    """

    shape: Shape
    is_product: bool = False  # its one statement is a matrix product
    terms: list[Term] = field(default_factory=list)
    statements: list[Statement] = field(default_factory=list)

    @property
    def reads(self) -> list[Access]:
        loads = [term.attr for term in self.terms if term.op is Op.SAVED]
        return loads + [term.attr[0] for term in self.terms if term.op is Op.TAKE]


def copying(shape: Shape, source: Access | float, to: Access, adds: bool = False) -> Nest:
    term = Term(Op.SAVED if isinstance(source, Access) else Op.CONSTANT, (), source)
    return Nest(shape, terms=[term], statements=[Statement(0, to, adds)])


def reducing(node: OpNode, to: Access) -> Write:
    """The write of a reduction's result, as one of its operand."""
    (operand,) = node.args
    kept = [k for k in range(len(operand.shape)) if k not in node.attr]
    index = IndexMap.selecting(kept, len(operand.shape)).then(to.map)
    return Write(operand, Access(to.buffer, index), reduction=node.op)


def shared_by_rows(known: Mapping[OpNode, Buffer]) -> set[OpNode]:
    return {node for node, buffer in known.items() if not buffer.has_rows}


def is_product(value: OpNode, shared: Container[OpNode]) -> bool:
    """Whether each of two factors is constant along an axis of the other, the rows included."""
    if value.op is not Op.MUL:
        return False
    a, b = (
        {*views.moving_axes(x), *([] if views.seen_through(x)[0] in shared else [ROW_AXIS])}
        for x in value.args
    )
    return all(x.op is not Op.CONSTANT for x in value.args) and bool(a - b and b - a)


def fuse(
    writes: Sequence[Write],
    known: Mapping[OpNode, Buffer],
    temporary: Callable[[Shape], Buffer],
    section_axes: Sequence[int],
    states: Container[Buffer] = (),
) -> list[Nest]:
    """The nests that do `writes`, given the `known` values. Writes to `states` come late."""
    return _Fusion(writes, known, temporary, section_axes, states).nests()


class _Fusion:
    def __init__(
        self,
        writes: Sequence[Write],
        known: Mapping[OpNode, Buffer],
        temporary: Callable[[Shape], Buffer],
        section_axes: Sequence[int],
        states: Container[Buffer],
    ) -> None:
        self.known, self.temporary, self.axes, self.states = known, temporary, section_axes, states
        self.shared = shared_by_rows(known)
        self.order: list[Nest] = []
        self.writes: dict[Nest, list[tuple[Write, frozenset[int]]]] = defaultdict(list)
        self.uses: dict[OpNode, dict[tuple[Nest, IndexMap], None]] = defaultdict(dict)
        self.homes: dict[OpNode, tuple[Buffer, Nest | None]] = {}
        self.state_nests: list[tuple[int, Nest]] = []  # with the width of the state

        writes = sorted(writes, key=lambda write: write.to.buffer in states)
        nodes = ordered([node for write in writes for node in write.operands], known)
        # A value that is written whole is computed there, and its other users read it from there.
        self.destinations: dict[OpNode, Buffer] = {}
        pending = defaultdict(list)
        for write in writes:
            if self._can_be_home(write) and write.value not in self.destinations:
                self.destinations[write.value] = write.to.buffer
            elif write.lookup:  # it uses two nodes, so it cannot wait for either's turn
                self._add(write, len(self.order), True)
            else:
                pending[write.value].append(write)
        self.light = self._light(nodes)
        for node in [*(node for node in pending if node in known), *reversed(nodes)]:
            self._place(node, pending[node])

    def _can_be_home(self, write: Write) -> bool:
        """Whether the value can be computed straight into the write's buffer, and read there."""
        value, buffer = write.value, write.to.buffer
        if value in self.known or value.op in (Op.VIEW, Op.CONSTANT) or write.adds:
            return False
        # Over a chunk, a product needs its result's steps and rows side by side.
        apart = STEP_AXIS in self.axes and buffer.space is Space.PORT and value.op in _REDUCTIONS
        return not apart and value.shape == buffer.shape and write.to == buffer.whole

    def _light(self, nodes: Iterable[OpNode]) -> set[OpNode]:
        """Values that are a few cheap operations on one other value of their size."""
        made_of: dict[OpNode, tuple[int, set[OpNode]]] = {}
        for node in nodes:
            if node.op.is_elementwise and node.op.cost is Cost.CHEAP:
                count, loads = 1, set[OpNode]()
                for a in node.args:
                    if a in made_of and a not in self.destinations:
                        count, loads = count + made_of[a][0], loads | made_of[a][1]
                    elif len(views.moving_axes(a)) == len(a.shape) and a.op is not Op.CONSTANT:
                        loads.add(a)
                if count <= 4 and len(loads) <= 1:
                    made_of[node] = count, loads
        return set(made_of)

    def _place(self, node: OpNode, writes: list[Write]) -> None:
        """Places a node, all of whose users have been placed, and the writes of it."""
        is_stored = self._must_store(node) and self._is_pointwise(node)
        beside = [w for w in writes if is_stored and not self._reduced(w)]
        for write in writes:
            if write not in beside:
                self._add(write, len(self.order), True)
        if self._must_store(node):
            self._store(node, beside)
        elif node not in self.known:
            for nest, index in self.uses[node]:
                self._use_operands(node, nest, index)

    def _use_operands(self, node: OpNode, nest: Nest, index: IndexMap) -> None:
        for a in node.args[node.op is Op.TAKE :]:
            self._use(a, nest, index)
        if node.op is Op.TAKE:
            self.uses[node.args[0]][nest, _ANYWHERE] = None

    def _is_pointwise(self, node: OpNode) -> bool:
        return node.op.is_elementwise or node.op in (Op.COPY, Op.TAKE)

    def _must_store(self, node: OpNode) -> bool:
        uses = self.uses[node]
        if node in self.destinations:
            return True
        if node in self.known or node.op in (Op.VIEW, Op.CONSTANT) or not uses:
            return False
        if not self._is_pointwise(node) or any(index is _ANYWHERE for _, index in uses):
            return True
        sizes = [math.prod(nest.shape) for nest, _ in uses]
        return sum(sizes) > node.width and (node not in self.light or max(sizes) > node.width)

    def _store(self, node: OpNode, others: list[Write]) -> None:
        buffer = self.destinations.get(node) or self.temporary(node.shape)
        whole, uses = Write(node, buffer.whole), self.uses.pop(node, {})
        limit = min((self.order.index(nest) for nest, _ in uses), default=len(self.order))
        first = self.order[limit] if uses else None
        self.homes[node] = buffer, None
        if self._is_pointwise(node):
            inside = all(index == buffer.whole.map for nest, index in uses if nest is first)
            nest = self._add(whole, limit, inside)
            self.homes[node] = buffer, nest
            self.writes[nest] += [(write, frozenset()) for write in others]
            self._use_operands(node, nest, buffer.whole.map)
            return
        if node.op in _REDUCTIONS:
            self._add(reducing(node, buffer.whole), limit, False)
            return
        if node.op is Op.PLACE:
            adds = not views.is_tiled(node)
            parts = [Write(a, Access(buffer, to), adds) for a, to in views.pieces(node)]
        else:
            adds, (values, index), (to, axis) = True, node.args, node.attr
            parts = [Write(values, Access(buffer, to), True, lookup=(index, axis))]
        nests = [
            self._add(part, self.order.index(first) if first else len(self.order), False)
            for part in parts
        ]
        if adds:
            zeros = Write(constant(0, node.shape), buffer.whole)
            self._add(zeros, min(map(self.order.index, nests)), False)

    def _is_product(self, write: Write) -> bool:
        value = write.value
        fresh = value not in self.known and not write.lookup
        reduces = len(write.to.map.moving) < len(value.shape) or self._lacking(write)
        return fresh and bool(reduces) and is_product(value, self.shared)

    def _lacking(self, write: Write) -> list[int]:
        has = {STEP_AXIS: write.to.buffer.has_steps, ROW_AXIS: write.to.buffer.has_rows}
        return [axis for axis in self.axes if not has[axis]]

    def _reduced(self, write: Write) -> frozenset[int]:
        """The axes that are reduced in registers. Over any others, sums are made in memory."""
        own = {*range(len(write.value.shape))} - {*write.to.map.moving}
        lacking = self._lacking(write) if self._is_product(write) else []
        return frozenset(() if write.lookup else (*own, *lacking))

    def _add(self, write: Write, limit: int, inside: bool) -> Nest:
        """Puts a write in a nest ahead of the one at `limit`, or in that one if `inside`."""
        shape, reduced, product = write.value.shape, self._reduced(write), self._is_product(write)
        if write.to.buffer not in self.states:
            # What may read a state goes ahead of that state's write, which can then be in place.
            ahead = (
                self.order.index(n) for size, n in self.state_nests if size <= write.value.width
            )
            if (earliest := min(ahead, default=limit)) < limit:
                limit, inside = earliest, True
        near = self.order[max(limit - _NESTS_BACK, 0) : limit + inside]
        for nest in () if product else reversed(near):
            fits = not nest.is_product and len(self.writes[nest]) < _MOST_STATEMENTS
            nested = all(reduced <= other or other < reduced for _, other in self.writes[nest])
            if fits and nest.shape == shape and nested:
                break
        else:
            self.order.insert(limit, nest := Nest(shape, product))
        self.writes[nest].append((write, reduced))
        if write.to.buffer in self.states:
            self.state_nests.append((write.to.buffer.size, nest))
        for node in write.operands:
            if node not in self.homes:
                self._use(node, nest, IndexMap.identity(len(shape)))
        return nest

    def _use(self, node: OpNode, nest: Nest, index: IndexMap) -> None:
        node, index = _through_view(node, index)
        self.uses[node][nest, index] = None

    def nests(self) -> list[Nest]:
        for nest in self.order:
            terms: dict[tuple[OpNode, IndexMap], int] = {}
            for write, reduced in reversed(self.writes[nest]):
                value = self._term(nest, terms, write.value)
                index = write.lookup and (self._term(nest, terms, write.lookup[0]), write.lookup[1])
                how = write.adds, write.reduction, reduced
                nest.statements.append(Statement(value, write.to, *how, index))
        return self.order

    def _buffer(self, node: OpNode, nest: Nest) -> Buffer | None:
        """Where a nest reads a node from, unless it computes it."""
        buffer, maker = self.homes.get(node, (self.known.get(node), None))
        return None if maker is nest else buffer

    def _term(self, nest: Nest, terms: dict[tuple[OpNode, IndexMap], int], root: OpNode) -> int:
        stack = [start := _through_view(root, IndexMap.identity(len(nest.shape)))]
        while stack:
            node, index = key = stack[-1]
            buffer = self._buffer(node, nest)
            operands = () if buffer else node.args[node.op is Op.TAKE :]
            product = None if buffer else self._inner_product(node)
            if product:  # a multiply-add: (a, b, c) for a * b + c
                operands = *product.args, node.args[node.args[0] is product]
            args = [_through_view(a, index) for a in operands]
            if key not in terms and (waiting := [a for a in args if a not in terms]):
                stack += reversed(waiting)
                continue
            if stack.pop() in terms:
                continue
            term = Term(node.op, tuple(terms[a] for a in args), node.attr)
            if buffer:
                term = Term(Op.SAVED, (), Access(buffer, index))
            elif node.op is Op.TAKE:
                table = self._buffer(node.args[0], nest)
                assert table
                term = term._replace(
                    attr=(Access(table, index.then(node.attr.map)), node.attr.axis)
                )
            terms[key] = len(nest.terms)
            nest.terms.append(term)
        return terms[start]

    def _inner_product(self, node: OpNode) -> OpNode | None:
        """The product that a sum of matrices fuses with. Vectors round as the other kernels' do."""
        if node.op is not Op.ADD or len(node.shape) < 2:
            return None
        inside = (a for a in reversed(node.args) if a not in self.homes and a not in self.known)
        return next((a for a in inside if a.op is Op.MUL), None)


def _through_view(node: OpNode, index: IndexMap) -> tuple[OpNode, IndexMap]:
    return (node.args[0], index.then(node.attr)) if node.op is Op.VIEW else (node, index)
