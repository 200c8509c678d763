"""The step of a cell with axes, which runs as a `Recurrence`, forward or backward.

The recurrence's leaves are x, the further inputs, and

    state:<name>     a state
    weight:<name>    a parameter
    scalar:<name>    a rate of dropout or zoneout
    noise:<stream>   uniform random numbers
    reset            1 where a row's states start again
    initial:<name>   the array that a state then starts from, if it is no number
"""

from __future__ import annotations

import functools
from collections.abc import Container, Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from recurra.base.caching import cached_property
from recurra.base.checks import Array
from recurra.graph.axes import views
from recurra.graph.axes.recurrence import Named, Recurrence, Update, leaf
from recurra.graph.axes_rewrite import along_axes, weight_port
from recurra.graph.cell import State, initial_values
from recurra.graph.nodes import Columns, Noise, OpNode, constant
from recurra.graph.operations import Op
from recurra.graph.step import Output, Step, Y, history_port
from recurra.graph.tape import Taped
from recurra.graph.trace import Trace, TraceError, X

RESET = "reset"


def state_port(name: str) -> str:
    return f"state:{name}"


def noise_port(noise: Noise) -> str:
    return f"noise:{noise.stream}"


def output_port(number: int) -> str:
    return f"{Y}:{number}" if number else Y


@dataclass(frozen=True)
class AxesStep(Step):
    """Its carries and outputs hold the trace's own nodes, whatever its role.

    A run delivers `outputs`. The recurrence computes `results`, so that a replay which delivers
    nothing still leaves the tape that the backward run expects.
    """

    results: tuple[Output, ...] = ()
    arrays: tuple[State, ...] = ()  # the states whose initial value is an array
    role: Literal["forward", "backward", "weights"] = "forward"
    wanted: frozenset[str] | None = None  # the leaves that are differentiated; None: no tape
    delivered: frozenset[str] = frozenset()  # those of them whose gradients a run hands on
    defers: bool = False  # the backward run leaves the weights' gradients on the tape

    @cached_property
    def recurrence(self) -> Recurrence:
        return self._recurrence(resets=False)

    @cached_property
    def resetting(self) -> Recurrence:
        """The recurrence of a call with resets."""
        return self._recurrence(resets=True)

    @cached_property
    def inputs(self) -> dict[str, OpNode]:
        """The leaves for x and the further inputs, as far as the step uses them."""
        leaves = self.recurrence.leaves.items()
        return {name: node for name, node in leaves if name.partition(":")[0] in (X, "input")}

    @cached_property
    def noises(self) -> list[OpNode]:
        return [node for node in self.nodes if node.op is Op.NOISE]

    @property
    def roots(self) -> list[OpNode]:
        return [*(carry.new for carry in self.carries), *(value for _, value in self.results)]

    @property
    def trained(self) -> set[str]:
        return {p.name for p in self.parameters if weight_port(p.name) in self.delivered}

    @property
    def initial(self) -> dict[str, float | Array]:
        return super().initial | {state.name: initial_values(state, 0) for state in self.arrays}

    @property
    def multiply_adds(self) -> int:
        sums = (node.args[0] for node in self.recurrence.nodes if node.op is Op.AXIS_SUM)
        count = sum(terms.width for terms in sums if terms.op is Op.MUL)
        return count * (2 if self.role == "backward" else 1)

    def constants(self, scalars: Mapping[str, float]) -> dict[str, Array]:
        """The `scalar:` and `initial:` leaves."""
        numbers = {f"scalar:{name}": np.array([scalars[name]]) for name in self.scalars}
        return numbers | {f"initial:{s.name}": initial_values(s, 0) for s in self.arrays}

    def taped(self, frozen: Container[str], defer_weights: bool) -> Taped:
        """`frozen` names leaves. Unless `defer_weights`, the tape does not depend on it."""
        weights = self.recurrence.leaves.keys() & {weight_port(p.name) for p in self.parameters}
        every = frozenset([*self.inputs, *weights])
        asked = frozenset(name for name in every if name not in frozen)
        forward = replace(self, wanted=asked if defer_weights else every, defers=defer_weights)
        backward = replace(forward, role="backward", delivered=asked)
        return Taped(
            forward, backward, replace(backward, role="weights") if defer_weights else None
        )

    def _recurrence(self, resets: bool) -> Recurrence:
        states = {
            c.leaf: leaf(Op.STATE, state_port(c.leaf.attr.name), c.leaf.shape) for c in self.carries
        }
        numbers = {carry.leaf: carry.initial for carry in self.carries}

        def read(node: OpNode) -> OpNode:
            if node.op is Op.SCALAR:
                return views.spread(leaf(Op.VECTOR, f"scalar:{node.attr}", ()), node.shape, ())
            if node.op is Op.NOISE:
                op = Op.INPUT if node.attr.per_step else Op.FIXED
                return leaf(op, noise_port(node.attr), node.shape)
            if node.op is not Op.STATE or not resets:
                return states.get(node, node)
            initial = constant(numbers[node], node.shape)
            if any(state.name == node.attr.name for state in self.arrays):
                initial = leaf(Op.VECTOR, f"initial:{node.attr.name}", node.shape)
            flag = views.spread(leaf(Op.INPUT, RESET, ()), node.shape, ())
            return views.pointwise(Op.WHERE, flag, initial, states[node])

        new = iter(along_axes(self.roots, {p.name: p.shape for p in self.parameters}, read))
        updates = tuple(Update(state, next(new)) for state in states.values())
        return Recurrence(updates, tuple(Named(to.name, next(new)) for to, _ in self.results))


@functools.lru_cache(maxsize=256)
def lower_axes(trace: Trace, history: bool, last: bool, /) -> AxesStep:
    """With `history`, every state's new value is an output too. Only `last` layers have others."""
    values = [trace.output, *trace.others] if last else [trace.output]
    named = [(output_port(k), value) for k, value in enumerate(values)]
    named += [(history_port(c.leaf.attr.name), c.new) for c in trace.carries if history]
    outputs = tuple(Output(Columns(port), value) for port, value in named)
    step = AxesStep(
        trace.parameters,
        trace.input_size,
        trace.carries,
        outputs,
        results=outputs,
        arrays=trace.arrays,
    )
    try:
        _ = step.recurrence
    except ValueError as error:
        raise TraceError(f"the cell is too large: {error}") from None
    return step
