"""Writes a planned nest as a function of its addresses.

The body is written once for each element of the register tile. A value is computed as soon as the
loops that it depends on have been opened, so what is invariant stays out of the inner ones.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

from recurra.backends.cpu.kernel.vector_math import FUNCTIONS
from recurra.backends.cpu.scan.buffers import Access, Buffer
from recurra.backends.cpu.scan.fusion import Statement
from recurra.backends.cpu.scan.loops import Amount, Dynamic, Loops
from recurra.graph.operations import Cost, Op
from recurra.jit import ir
from recurra.jit.flow import Module, Variable, either, loop, when
from recurra.jit.ir import I16, I32, I64, PTR, VOID, IrValue, Pointer, Type

Number = IrValue | int
Stream = tuple[Buffer, tuple[Amount, ...]]  # accesses that differ only by a constant share one
Spot = tuple[int, int]  # in the register tile: along the unrolled axis, and along the vector axis
_COMBINE = {Op.AXIS_SUM: (Op.ADD, 0.0), Op.AXIS_MAX: (Op.MAX, -math.inf)}


def call_nest(
    module: Module,
    loops: Loops,
    element: Type,
    start_of: Callable[[Buffer], Pointer],
    number: Callable[[str], IrValue],
) -> None:
    """Runs a nest. `number` gives the value of a `Dynamic`'s name."""
    if loops.special:
        values, special = loops.special
        holds = functools.reduce(IrValue.__and__, (number(n).equals(v) for n, v in values.items()))
        for fits in either(holds):
            chosen = special if fits else replace(loops, special=None)
            call_nest(module, chosen, element, start_of, number)
        return
    offsets: dict[Stream, int] = {}
    for buffer, offset, strides, _ in loops.addresses.values():
        offsets.setdefault((buffer, strides), offset)
    amounts = [*loops.extents, *(stride for _, strides in offsets for stride in strides)]
    names = list(dict.fromkeys(a.name for a in amounts if isinstance(a, Dynamic)))

    def typed(buffer: Buffer, address: IrValue) -> Pointer:
        return Pointer(address, I16 if buffer.halves else element)

    def emit(*args: IrValue) -> None:
        pointers = {s: typed(s[0], a) for s, a in zip(offsets, args, strict=False)}
        numbers = dict(zip(names, args[len(offsets) :], strict=True))
        _Writer(loops, element, offsets, numbers).write(pointers)

    function = module.define([PTR] * len(offsets) + [I64] * len(names), emit)
    starts = [typed(buffer, start_of(buffer)) + offset for (buffer, _), offset in offsets.items()]
    ir.call(VOID, function, *starts, *map(number, names))


@dataclass(frozen=True)
class _Scope:
    """What is at hand inside some of the loops."""

    pointers: Mapping[Stream, Pointer]
    opened: frozenset[int]
    values: dict[tuple[int, Spot], IrValue]
    height: int = 1
    counts: tuple[int, ...] = ()  # the lanes in use, of each vector of the tile

    @property
    def spots(self) -> list[Spot]:
        """With the tile's longer side outermost, so that few operands are live at once."""
        spots = itertools.product(range(self.height), range(len(self.counts)))
        return sorted(spots, key=lambda spot: spot[:: 1 if self.height >= len(self.counts) else -1])


class _Writer:
    def __init__(
        self,
        loops: Loops,
        element: Type,
        offsets: Mapping[Stream, int],
        numbers: dict[str, IrValue],
    ) -> None:
        self.loops, self.offsets, self.numbers = loops, offsets, numbers
        self.type, self.terms = element.times(loops.lanes), loops.nest.terms
        self.sums: dict[int, dict[Spot, Variable]] = {}  # by statement
        self.axes: list[frozenset[int]] = []  # that each term depends on
        for term in self.terms:
            access = (
                term.attr if term.op is Op.SAVED else term.attr[0] if term.op is Op.TAKE else None
            )
            own = self._moving(access) if access else frozenset()
            self.axes.append(own.union(*(self.axes[a] for a in term.args)))
        length = loops.extents[loops.vector]
        assert isinstance(length, int)
        self.length = length

    def _moving(self, access: Access) -> frozenset[int]:
        return frozenset(k for k, s in enumerate(self.loops.addresses[access].strides) if s)

    def _number(self, amount: Amount) -> Number:
        return amount if isinstance(amount, int) else self.numbers[amount.name] * amount.factor

    def write(self, pointers: Mapping[Stream, Pointer]) -> None:
        loops = self.loops
        count = 1 if loops.unrolled is None else self._number(loops.extents[loops.unrolled])
        done: Number = 0
        for height, self.width in loops.tiles:
            stop = done + (count - done) // height * height
            self.span, scope = (done, stop), _Scope(pointers, frozenset(), {}, height)
            self.is_whole = -(-self.length // loops.lanes) <= self.width + (loops.unrolled is None)
            if self.is_whole:  # the vector axis needs no loop
                scope = replace(
                    scope, opened=frozenset([loops.vector]), counts=self._counts(self.length)
                )
            if isinstance(stop, int):
                self._descend(0, scope)
            else:
                with when(stop > done):
                    self._descend(0, scope)
            done = stop

    def _counts(self, length: int) -> tuple[int, ...]:
        lanes = self.loops.lanes
        return tuple(min(lanes, length - start) for start in range(0, length, lanes))

    def _descend(self, axis: int, scope: _Scope) -> None:
        """Writes the loop over an axis, with the sums that start there, and all that is inside."""
        loops, statements = self.loops, self.loops.nest.statements
        starting = [k for k, axes in enumerate(loops.reduced) if min(axes, default=-1) == axis]
        tile = replace(scope, counts=scope.counts or self._counts(self.width * loops.lanes))
        for k in starting:
            # A short sum across lanes needs no more than one chain of additions.
            terms = math.prod(n for a in loops.reduced[k] if isinstance(n := loops.extents[a], int))
            one = loops.vector in loops.reduced[k] and (
                terms <= 4 * loops.lanes or len(statements) > 2
            )
            neutral = ir.const(self.type, _COMBINE[statements[k].reduction][1])
            self.sums[k] = {spot: Variable(neutral) for spot in tile.spots[: 1 if one else None]}
        self._inside(axis, scope)
        for k in starting:
            sums = {spot: total.value for spot, total in self.sums[k].items()}
            if loops.vector in loops.reduced[k]:
                combine = FUNCTIONS[_COMBINE[statements[k].reduction][0]]
                total = functools.reduce(combine, sums.values()).reduced(combine)
                self._store(statements[k], (0, 0), total.splat(1), 1, scope)
                continue
            for spot, value in sums.items():
                self._store(statements[k], spot, value, scope.counts[spot[1]], scope)

    def _inside(self, axis: int, scope: _Scope) -> None:
        if axis == len(self.loops.extents):
            self._body(scope)
            return
        for k, axes in enumerate(self.axes):
            for spot in scope.spots or [(0, 0)] if axes <= scope.opened else ():
                self._value(k, spot, scope)
        for inner in [scope] if axis in scope.opened else self._open(axis, scope):
            self._descend(axis + 1, inner)

    def _open(self, axis: int, scope: _Scope) -> Iterator[_Scope]:
        """Writes the caller's loop body for the loop over an axis, and again for what is left."""

        def at(index: Number, counts: tuple[int, ...] = scope.counts) -> _Scope:
            pointers = {}
            for (buffer, strides), pointer in scope.pointers.items():
                stride = self._number(strides[axis])
                if axis == self.loops.vector and buffer.panels:
                    stride = buffer.panels.stride // buffer.panels.width
                moved = pointer + index * stride if strides[axis] else pointer
                pointers[buffer, strides] = (
                    moved.opaque() if strides[axis] and axis < last else moved
                )
            return _Scope(pointers, scope.opened | {axis}, dict(scope.values), scope.height, counts)

        last = len(self.loops.extents) - 1
        last -= self.is_whole and self.loops.vector == last
        if axis == self.loops.vector:
            size = self.width * self.loops.lanes
            whole = self.length - self.length % size
            with loop(0, whole, size) as index:
                yield at(index, self._counts(size))
            if whole < self.length:
                yield at(whole, self._counts(self.length - whole))
        elif axis == self.loops.unrolled:
            with loop(*self.span, scope.height) as index:
                yield at(index)
        else:
            with loop(0, self._number(self.loops.extents[axis])) as index:
                yield at(index)

    def _body(self, scope: _Scope) -> None:
        loops, spots, statements = self.loops, scope.spots, self.loops.nest.statements
        slow = [k for k, term in enumerate(self.terms) if term.op.cost is Cost.SLOW]
        for k, spot in itertools.product(range(max(slow, default=-1) + 1), spots):
            self._value(k, spot, scope)  # term by term, so that slow functions' latencies overlap
        for spot, (k, statement) in itertools.product(spots, enumerate(statements)):
            count = scope.counts[spot[1]]
            for term in () if k else range(len(self.terms)):  # a state may be updated in place
                self._value(term, spot, scope)
            if not loops.reduced[k]:
                value = self._value(statement.value, spot, scope)
                self._store(statement, spot, value, count, scope)
                continue
            op, neutral = _COMBINE[statement.reduction]
            total = self.sums[k].get(spot) or self.sums[k][0, 0]
            if count < loops.lanes and loops.vector in loops.reduced[k]:
                value = _masked(self._value(statement.value, spot, scope), count, neutral)
                total.set(FUNCTIONS[op](total.value, value))
            elif op is Op.ADD:
                total.set(self._plus(total.value, statement.value, spot, scope))
            else:
                total.set(FUNCTIONS[op](total.value, self._value(statement.value, spot, scope)))

    def _plus(self, total: IrValue, k: int, spot: Spot, scope: _Scope) -> IrValue:
        """Adds a term, with a multiply-add if it is a product."""
        if self.terms[k].op is not Op.MUL:
            return total + self._value(k, spot, scope)
        a, b = (self._value(factor, spot, scope) for factor in self.terms[k].args)
        return ir.fma(a, b, total)

    def _value(self, k: int, spot: Spot, scope: _Scope) -> IrValue:
        loops, term, axes = self.loops, self.terms[k], self.axes[k]
        spot = spot[0] * (loops.unrolled in axes), spot[1] * (loops.vector in axes)
        if (k, spot) in scope.values:
            return scope.values[k, spot]
        args = [self._value(a, spot, scope) for a in term.args]
        count = scope.counts[spot[1]] if loops.vector in axes else 1
        if term.op is Op.CONSTANT:
            value = ir.const(self.type, term.attr)
        elif term.op is Op.SAVED:
            value = self._load(*self._place(term.attr, spot, scope), count)
            if halves := term.attr.buffer.halves:
                value = halves.widened(value)
        elif term.op is Op.TAKE:
            places = self._indexed(term.attr[0], term.attr[1], term.args[0], spot, count, scope)
            value = (
                self._gathered(places) if isinstance(places, list) else self._load(*places, count)
            )
        else:
            value = (
                ir.fma(*args) if term.op is Op.ADD and len(args) == 3 else FUNCTIONS[term.op](*args)
            )
        scope.values[k, spot] = value
        return value

    def _place(self, access: Access, spot: Spot, scope: _Scope) -> tuple[Pointer, Number]:
        """The address of a spot's first lane, and the distance between its lanes."""
        loops = self.loops
        buffer, offset, strides, _ = loops.addresses[access]
        pointer, column = scope.pointers[buffer, strides], spot[1] * loops.lanes
        if spot[0] and loops.unrolled is not None:
            pointer += spot[0] * self._number(strides[loops.unrolled])
        if panels := buffer.panels:
            column = column // panels.width * panels.stride + column % panels.width
        stride = self._number(strides[loops.vector])
        return pointer + (offset - self.offsets[buffer, strides]) + column * stride, stride

    def _indexed(
        self, access: Access, axis: int, index: int, spot: Spot, count: int, scope: _Scope
    ) -> tuple[Pointer, Number] | list[Pointer]:
        """`_place`, moved by a term. If that differs from lane to lane, each lane's address.

        An index is clamped to its table. The recurrence's guard reports one that had to be.
        """
        pointer, stride = self._place(access, spot, scope)
        last, value = access.buffer.shape[axis] - 1, self._value(index, spot, scope)
        inside = ir.at_most(ir.select(value > 0, value, 0), min(last, 2**30))
        whole = ir.at_most(inside.convert("fptosi", I32), last)
        apart = self.loops.addresses[access].own_strides[axis]
        if self.loops.vector not in self.axes[index]:
            return pointer + whole.lane(0).convert("zext", I64) * apart, stride
        return [
            pointer + whole.lane(k).convert("zext", I64) * apart + k * stride for k in range(count)
        ]

    def _load(self, pointer: Pointer, stride: Number, count: int) -> IrValue:
        if isinstance(stride, int) and stride == 0:
            return pointer.load().splat(self.loops.lanes)
        if isinstance(stride, int) and stride == 1:
            return pointer.load(count).padded(self.loops.lanes)
        return self._gathered([pointer + k * stride for k in range(count)])

    def _gathered(self, places: list[Pointer]) -> IrValue:
        value = ir.const(places[0].element.times(self.loops.lanes), 0)
        for k, pointer in enumerate(places):
            value = ir.instruction(value.type, f"insertelement {value}, {pointer.load()}, i32 {k}")
        return value

    def _store(
        self, statement: Statement, spot: Spot, value: IrValue, count: int, scope: _Scope
    ) -> None:
        places = (
            self._indexed(
                statement.to, statement.lookup[1], statement.lookup[0], spot, count, scope
            )
            if statement.lookup
            else self._place(statement.to, spot, scope)
        )
        if halves := statement.to.buffer.halves:
            value = halves.narrowed(value)
        if not isinstance(places, list):
            pointer, stride = places
            if isinstance(stride, int) and stride == 1:
                value = value.part(0, count)
                pointer.store(value + pointer.load(count) if statement.adds else value)
                return
            places = [pointer + k * stride for k in range(count)]
        for k, pointer in enumerate(places):
            pointer.store(value.lane(k) + pointer.load() if statement.adds else value.lane(k))


def _masked(value: IrValue, count: int, fill: float) -> IrValue:
    lanes = value.type.lanes
    return ir.shuffle(
        value, [k + lanes * (k >= count) for k in range(lanes)], ir.const(value.type, fill)
    )
