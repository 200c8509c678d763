"""The reference for steps with axes: each node is one NumPy call, and every state is kept."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from recurra.backends.scan_interface import GuardFailed, Sweep
from recurra.base.checks import Array
from recurra.base.threads import Threads
from recurra.graph.axes.derive import derive
from recurra.graph.axes.index_maps import IndexMap
from recurra.graph.axes.recurrence import ARRAYS, Recurrence
from recurra.graph.derive import gradient_port
from recurra.graph.nodes import OpNode, Shape, ordered
from recurra.graph.operations import Op


class ReferenceScan:
    """The `ScanProgram` of the reference back end."""

    def __init__(
        self, recurrence: Recurrence, dtype: str, wanted: frozenset[str] | None = None
    ) -> None:
        self._step, self._dtype, self._leaves = recurrence.plain, dtype, recurrence.leaves
        self._backward = None if wanted is None else derive(recurrence, wanted)
        self._wanted = [name for name in self._leaves if name in (wanted or ())]

    def prepare(self, parameters: Mapping[str, Array]) -> Any:
        return None

    def tape_shapes(self, sweep: Sweep) -> list[Shape]:
        return [(*sweep[:2], u.leaf.width) for u in self._step.updates if self._backward]

    def forward(
        self,
        sweep: Sweep,
        arrays: Mapping[str, Array],
        threads: Threads | None = None,
        prepared: Any = None,
        tape: list[Array] | None = None,
    ) -> tuple[dict[str, Array], list[Array]]:
        step, size = self._step, (sweep.steps, sweep.rows)
        states = {u.leaf.attr.name: arrays[u.leaf.attr.name].copy() for u in step.updates}
        outputs = {name: np.zeros((*size, v.width), self._dtype) for name, v in step.outputs}
        kept = states if self._backward else {}
        tape = tape or [np.zeros(shape, self._dtype) for shape in self.tape_shapes(sweep)]
        for t, rows in _live(sweep):
            for history, state in zip(tape, kept.values(), strict=True):
                history[t] = state
            values = evaluate(step.roots, {**arrays, **states}, t, rows, self._dtype)
            if any(values[guard].any() for guard in step.guards):
                raise GuardFailed
            for name, value in step.outputs:
                outputs[name][t, rows] = values[value]
            for old, new in step.updates:
                states[old.attr.name][rows] = values[new]
        return outputs | states, tape

    def backward(
        self,
        sweep: Sweep,
        arrays: Mapping[str, Array],
        tape: list[Array],
        gradients: Mapping[str, Array],
        threads: Threads | None = None,
    ) -> dict[str, Array]:
        assert self._backward
        (updates, terms), names = self._backward, [u.leaf.attr.name for u in self._step.updates]
        result = {name: np.zeros(arrays[name].shape, self._dtype) for name in names + self._wanted}
        given = dict(arrays)
        for name in names:
            result[name] += gradients.get(name, 0)
            given[gradient_port(name)] = result[name]
        for name, value in self._step.outputs:
            zeros = np.broadcast_to(0, (sweep.steps, sweep.rows, value.width))
            given[gradient_port(name)] = gradients.get(name, zeros)
        roots = [value for _, value in (*updates, *terms)]
        for t, rows in _live(sweep)[::-1]:
            given |= {name: history[t] for name, history in zip(names, tape, strict=True)}
            values = evaluate(roots, given, t, rows, self._dtype)
            for name, term in terms:
                if (op := self._leaves[name].op) is Op.VECTOR:
                    result[name] += values[term].sum(0)
                else:
                    result[name][(t, rows) if op is Op.INPUT else rows] += values[term]
            for name, (_, new) in zip(names, updates, strict=True):
                result[name][rows] = values[new]
        return result


def _live(sweep: Sweep) -> list[tuple[int, Array]]:
    """The steps in the order in which they run, each with the rows that have it."""
    lengths = np.full(sweep.rows, sweep.steps) if sweep.lengths is None else sweep.lengths
    steps = [(t, np.flatnonzero(lengths > t)) for t in range(lengths.max(initial=0))]
    return steps[::-1] if sweep.reverse else steps


def evaluate(
    roots: list[OpNode], arrays: Mapping[str, Array], t: int, rows: Array, dtype: str
) -> dict[OpNode, Array]:
    """Each root at step `t` of `rows`, as `[rows, width]`. What all rows share is computed once."""
    values: dict[OpNode, Array] = {}  # [rows or 1, *shape]
    for node in ordered(roots):
        if node.op in ARRAYS:
            where = {Op.INPUT: (t, rows), Op.VECTOR: None}.get(node.op, rows)
            value = arrays[node.attr.name][where].reshape(-1, *node.shape)
        else:
            with np.errstate(all="ignore"):
                value = _value(node, [values[a] for a in node.args])
        values[node] = np.asarray(value, dtype)
    return {
        root: np.broadcast_to(values[root].reshape(-1, root.width), (len(rows), root.width))
        for root in roots
    }


def _value(node: OpNode, args: list[Array]) -> Any:
    rows = max(map(len, args), default=1)
    match node.op:
        case Op.CONSTANT:
            return np.broadcast_to(node.attr, (1, *node.shape))
        case Op.POSITION:
            return np.arange(node.width)[None]
        case Op.COPY:
            return args[0]
        case Op.VIEW:
            seen = args[0][_indices(node.attr, node.shape, rows)]
            return np.broadcast_to(seen, (rows, *node.shape))
        case Op.AXIS_SUM | Op.AXIS_MAX:
            reduce = np.sum if node.op is Op.AXIS_SUM else np.max
            return reduce(args[0], tuple(1 + axis for axis in node.attr))
        case Op.PLACE:
            places = (
                _indices(to, a.shape, rows) for a, to in zip(node.args, node.attr, strict=True)
            )
            return _added(rows, node.shape, zip(places, args, strict=True))
        case Op.TAKE | Op.SCATTER:
            table = args[0].shape[1:] if node.op is Op.TAKE else node.shape
            where = list(_indices(node.attr.map, node.args[1].shape, rows))
            last = table[node.attr.axis] - 1
            where[1 + node.attr.axis] = np.nan_to_num(args[1]).clip(0, last).astype(int)
            if node.op is Op.SCATTER:
                return _added(rows, table, [(tuple(where), args[0])])
            return np.broadcast_to(args[0], (rows, *table))[tuple(where)]
    return node.op.meaning(*args)


def _indices(index: IndexMap, shape: Shape, rows: int) -> tuple[Any, ...]:
    """NumPy's index of the target's elements, for each row and each index of the source."""
    row, *source = np.indices((rows, *shape), sparse=True)
    return row, *(
        start + sum(i * step[k] for i, step in zip(source, index.steps, strict=True) if step[k])
        for k, start in enumerate(index.origin)
    )


def _added(rows: int, shape: Shape, parts: Iterable[tuple[tuple[Any, ...], Array]]) -> Array:
    result = np.zeros((rows, *shape))
    for where, part in parts:
        *indices, part = np.broadcast_arrays(*where, part)
        np.add.at(result, tuple(indices), part)
    return result
