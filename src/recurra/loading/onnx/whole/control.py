"""If, Scan and Loop."""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from recurra.backends.reference.scan import evaluate
from recurra.base.checks import Array
from recurra.graph.axes.recurrence import ARRAYS, leaf, varying_leaves
from recurra.graph.axes.shaped import Shaped
from recurra.graph.nodes import OpNode, dependents, ordered
from recurra.graph.operations import Op
from recurra.loading.onnx.graphs import OnnxGraph
from recurra.loading.onnx.whole import movement
from recurra.loading.onnx.whole.loops import LoopBody, Tensors, scanned
from recurra.loading.onnx.whole.table import NodeCall, operator
from recurra.loading.onnx.whole.tensor import FLOAT, INTEGER, NotCompilable, Tensor, Trace

MAX_STEPS = 4096  # of a Loop, whose counters are followed step by step


@operator("If")
def if_(
    condition: Tensor, *, node: NodeCall, then_branch: OnnxGraph, else_branch: OnnxGraph
) -> tuple[Any, ...]:
    """A condition that depends on the data selects between both branches' results."""
    if condition.constant is None and node.trace.integer_inputs_of(condition):
        condition.known("condition")
    if condition.constant is not None:
        return tuple(node.run(then_branch if condition.constant.item() else else_branch, []))
    truth, guards, results = condition.reshape(), node.trace.guards, []
    works = []
    for branch, taken in (then_branch, truth), (else_branch, truth.apply("equal", 0)):
        start, spent = len(guards), node.trace.work
        results.append(node.run(branch, []))
        works.append(node.trace.work - spent)
        own = (Shaped(guard, guard.shape) for guard in guards[start:])
        guards[start:] = [taken.value.apply("where", guard, 0).node for guard in own]
    node.trace.branch_work += max(works)
    if any(a.shape != b.shape for a, b in zip(*results, strict=True)):
        condition.known("condition")
    return tuple(itertools.starmap(truth.where, zip(*results, strict=True)))


@operator("Scan")
def scan(
    *operands: Tensor,
    node: NodeCall,
    body: OnnxGraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> tuple[Tensor, ...]:
    if node.opset < 9:
        raise ValueError("it is of opset 8, with a batch axis")
    count = len(operands) - num_scan_inputs

    def step(states: Tensors, slices: Tensors) -> tuple[Tensors, Tensors]:
        results = node.run(body, [*states, *slices])
        return results[:count], results[count:]

    def each(tensors: Tensors, axes: Sequence[int], directions: Sequence[int]) -> Any:
        return itertools.zip_longest(tensors, axes, directions, fillvalue=0)

    sequences = [
        x.moved(functools.partial(np.moveaxis, source=axis, destination=0))[:: 1 - 2 * back]
        for x, axis, back in each(operands[count:], scan_input_axes, scan_input_directions)
    ]
    states, outputs = scanned(step, operands[:count], sequences)
    return *states, *(
        y[:: 1 - 2 * back].moved(functools.partial(np.moveaxis, source=0, destination=axis))
        for y, axis, back in each(outputs, scan_output_axes, scan_output_directions)
    )


@operator("Loop")
def loop(
    trips: Tensor | None = None,
    go: Tensor | None = None,
    *initial: Any,
    node: NodeCall,
    body: OnnxGraph,
) -> tuple[Any, ...]:
    """A time loop if its body is the same at every step; otherwise it is unrolled."""
    limit = int(trips.known("trip count").item()) if trips else sys.maxsize
    limit = limit if not go or go.known("condition").item() else 0
    trace, rolled = node.trace, all(isinstance(one, Tensor) for one in initial)
    spent = trace.work, trace.operators
    if rolled and limit > 1 and not trace.in_loop:
        try:
            return _rolled(node, body, limit, initial)
        except NotCompilable:  # it may need its counters' values, as to slice by them
            trace.work, trace.operators = spent
    going, states, slices = trace.constant(True), initial, list[Tensors]()
    while len(slices) < limit and going.known("condition").item():
        going, *results = node.run(body, [trace.constant(len(slices), INTEGER), going, *states])
        states = tuple(results[: len(initial)])
        slices.append(results[len(initial) :])
        trace.count_node()
    if not slices and len(body.outputs) > 1 + len(initial):
        raise ValueError("it has no steps")
    return *states, *map(movement.stack, zip(*slices, strict=True))


def _passes_through(body: OnnxGraph, index: int) -> bool:
    name, seen = body.outputs[1 + index], set()
    while (node := body.producers.get(name)) and node.op_type == "Identity" and node not in seen:
        seen.add(node)
        name = node.inputs[0]
    return name == body.inputs[2 + index]


def _rolled(node: NodeCall, graph: OnnxGraph, limit: int, initial: Tensors) -> tuple[Tensor, ...]:
    trace = node.trace
    changing = [k for k, one in enumerate(initial) if one.size and not _passes_through(graph, k)]
    first = [trace.constant(0, INTEGER), *(initial[k] for k in changing)]
    body, carried = LoopBody(trace, first), dict(enumerate(initial))
    time, *states = body.states
    with body.entered():
        carried |= zip(changing, states, strict=True)
        going, *results = node.run(graph, [time, trace.constant(True), *carried.values()])
        new, outputs = [time + 1, *(results[k] for k in changing)], results[len(initial) :]
    try:
        body.check(new)
    except ValueError as error:
        raise NotCompilable(str(error)) from None
    counters = _Counters(trace, body.states, first, new)
    steps = counters.follow(going, limit)
    roots = [one.value.node for one in (*new, *outputs)]
    body.guards[:] = [guard for guard in body.guards if not counters.never_sets(guard)]
    slices = {take: body.input(x).value.node for take, x in counters.slices(roots, body.states)}
    finals, stacked = body.finished(steps, new, outputs, slices)
    for k, state, final in zip(changing, states, finals[1:], strict=True):
        carried[k] = counters.final(state) or final
    return *carried.values(), *stacked


class _Counters:
    """A Loop's integer states that depend on no data, and so are known ahead for every step."""

    def __init__(self, trace: Trace, states: Tensors, first: Tensors, new: Tensors) -> None:
        self._trace, self._history = trace, dict[str, Array]()
        names = [state.value.node.attr.name for state in states]
        self._first = {
            name: one.constant.reshape(1, -1).astype(float)
            for name, one in zip(names, first, strict=True)
            if one.constant is not None and one.dtype.kind in "biu"
        }
        updates = dict(zip(names, new, strict=True))
        while lost := [
            name for name in self._first if not self.determine(updates[name].value.node)
        ]:
            del self._first[lost[0]]
        self._new = {name: updates[name].value.node for name in self._first}

    def determine(self, root: OpNode) -> bool:
        """Whether a value depends on nothing but counters and weights."""
        return all(name in self._first for name in varying_leaves([root]))

    def follow(self, going: Tensor, limit: int) -> int:
        """Runs the counters, and gives the number of steps."""
        if not self.determine(condition := going.value.node):
            raise ValueError("its condition depends on the data")
        history, roots, row = [self._first], [condition, *self._new.values()], np.arange(1)
        while len(history) <= limit:
            if len(history) > MAX_STEPS:
                raise ValueError(f"it has more than {MAX_STEPS:,} steps")
            values = evaluate(roots, self._trace.weights | history[-1], 0, row, "float64")
            history.append({name: values[new] for name, new in self._new.items()})
            if not values[condition].item():
                break
        self._history = {name: np.vstack([one[name] for one in history]) for name in self._new}
        self._steps = np.arange(len(history) - 1)
        return len(self._steps)

    def _over_time(self, node: OpNode, **arrays: Array) -> Array:
        """`[steps, width]`: the steps stand in for the rows."""
        given = self._trace.weights | self._history | arrays
        return evaluate([node], given, 0, self._steps, "float64")[node]

    def never_sets(self, guard: OpNode) -> bool:
        return self.determine(guard) and not self._over_time(guard).any()

    def final(self, state: Tensor) -> Tensor | None:
        history = self._history.get(state.value.node.attr.name)
        return None if history is None else state.like(history[-1].reshape(state.shape))

    def slices(self, roots: Sequence[OpNode], states: Tensors) -> list[tuple[OpNode, Tensor]]:
        """The look-ups by a counter in a tensor from outside, each with all its steps' results."""
        nodes, own, found = ordered(roots), {state.value.node for state in states}, []
        inside = dependents(nodes, lambda node: node.op in ARRAYS and node in own)
        for node in nodes:
            if node.op is Op.TAKE and node in inside and node.args[0] not in inside:
                table, index = node.args
                if self.determine(index):
                    places = node.on([leaf(Op.VECTOR, "table", table.shape), index])
                    where = self._over_time(places, table=np.arange(table.width)).astype(int)
                    whole = self._trace.computed(Shaped(table, table.shape), FLOAT)
                    found.append((node, whole.reshape(-1)[where.reshape(-1, *node.shape)]))
        return found
