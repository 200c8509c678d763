"""Makes a time loop within a frame, for a recurrent node, a Scan or a Loop."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from recurra.graph.axes import views
from recurra.graph.axes.frame import InnerLoop
from recurra.graph.axes.recurrence import Named, Recurrence, Update, leaf
from recurra.graph.axes.shaped import Shaped
from recurra.graph.nodes import OpNode
from recurra.graph.operations import Op
from recurra.loading.onnx.whole import movement
from recurra.loading.onnx.whole.tensor import Tensor, Trace, check_size

Tensors = Sequence[Tensor]
# (the states, a slice of each sequence) -> (the new states, a slice of each output)
StepFunction = Callable[[Tensors, Tensors], tuple[Tensors, Tensors]]


class LoopBody:
    """One step, as it is translated. Its states and inputs are leaves."""

    def __init__(self, trace: Trace, initial: Tensors) -> None:
        self._trace = trace
        self._operands: list[Named] = []
        self._spent = trace.work, trace.operators
        self.guards: list[OpNode] = []
        self.states = [self._leaf(Op.STATE, one, one.shape) for one in initial]

    def _leaf(self, op: Op, operand: Tensor, shape: tuple[int, ...]) -> Tensor:
        name, tensor = self._trace.variable(op, shape, operand.dtype)
        self._operands.append(Named(name, operand.value.node))
        return tensor

    def input(self, sequence: Tensor) -> Tensor:
        """Each step's slice of a tensor whose first axis is time."""
        return self._leaf(Op.INPUT, sequence, sequence.shape[1:])

    @contextmanager
    def entered(self) -> Iterator[None]:
        trace, outer = self._trace, self._trace.guards
        trace.guards, trace.in_loop = self.guards, True
        try:
            yield
        finally:
            trace.guards, trace.in_loop = outer, False

    def check(self, new: Tensors) -> None:
        for old, one in zip(self.states, new, strict=True):
            if old.shape != one.shape:
                raise ValueError(f"a state's shape changes from {old.shape} to {one.shape}")

    def finished(
        self, steps: int, new: Tensors, outputs: Tensors, replacements: dict[OpNode, OpNode]
    ) -> tuple[Tensors, Tensors]:
        """Adds the loop to the frame, and gives its final states and its outputs over time."""
        self.check(new)
        trace, leaves = self._trace, [state.value.node for state in self.states]
        updates = (Update(a, b.value.as_node(a.shape)) for a, b in zip(leaves, new, strict=True))
        named = [Named(trace.name(), output.value.node) for output in outputs]
        body = Recurrence(tuple(updates), tuple(named), tuple(self.guards))
        body = body.mapped(views.rewritten(body.roots, replacements))
        trace.loops.append(InnerLoop(body, steps, tuple(self._operands)))
        trace.work += (trace.work - self._spent[0]) * (steps - 1)
        trace.operators += (trace.operators - self._spent[1]) * (steps - 1)

        def result(name: str, like: Tensor, *time: int) -> Tensor:
            check_size(shape := (*time, *like.shape))
            return trace.computed(Shaped(leaf(Op.INPUT, name, shape), shape), like.dtype)

        finals = [result(state.value.node.attr.name, state) for state in self.states]
        return finals, [result(n.name, one, steps) for n, one in zip(named, outputs, strict=True)]


def scanned(step: StepFunction, initial: Tensors, sequences: Tensors) -> tuple[Tensors, Tensors]:
    """The final states and the stacked outputs. A loop within a loop is unrolled."""
    trace, steps = sequences[0].trace, sequences[0].shape[0]
    if not steps or any(sequence.shape[0] != steps for sequence in sequences):
        raise ValueError("its sequences are empty, or differ in length")
    if steps == 1 or trace.in_loop:
        states, slices = initial, []
        for t in range(steps):
            trace.count_node()
            states, outputs = step(states, [sequence[t] for sequence in sequences])
            slices.append(outputs)
        return states, [movement.stack(each) for each in zip(*slices, strict=True)]
    body = LoopBody(trace, initial)
    with body.entered():
        new, outputs = step(body.states, [body.input(sequence) for sequence in sequences])
    return body.finished(steps, new, outputs, {})
