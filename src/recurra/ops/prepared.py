"""A node with its weights packed: takes the operator's tensors to a net's arguments and back."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from recurra.base.checks import as_array, checked_array
from recurra.base.memory import allocate
from recurra.net.net import Net
from recurra.ops.orders import View, in_place, net_order
from recurra.ops.ports import ROLES, Ports, named_inputs, solved_sizes
from recurra.stack.schedule import Array

_REMEMBERED = 32  # combinations of input shapes


class Reorder(NamedTuple):
    """A copy that each run makes, "before" or "after" the kernel, between two orders of axes."""

    tensor: str
    when: str
    source: str
    target: str


class Prepared:
    """A compiled, thread-safe node. `net` does the work; `reorders` lists the copies around it."""

    net: Net
    reorders: tuple[Reorder, ...]

    def __init__(
        self,
        net: Net,
        ports: Ports,
        orders: Mapping[str, str],
        constants: Mapping[str, Any],
        zeroes_empty_rows: bool,
    ) -> None:
        self.net, self._orders, self._zeroes_empty_rows = net, orders, zeroes_empty_rows
        self._dtype = np.dtype(net.spec.dtype)
        self._inputs = {port.name: port for port in ports.inputs if port.role != "weight"}
        weights = {name: np.shape(constants[name]) for name in constants if name not in orders}
        as_laid_out = [
            replace(port, shape=" ".join(orders[port.name])) if port.name in orders else port
            for port in ports.inputs
        ]
        self._ports = replace(ports, inputs=as_laid_out, sizes=solved_sizes(ports, weights))
        fixed = self._checked({name: value for name, value in constants.items() if name in orders})
        solved_sizes(self._ports, {name: array.shape for name, array in fixed.items()})
        self._constants = {name: array.copy() for name, array in fixed.items()}
        self._known: dict[tuple[Any, ...], dict[str, tuple[int, ...]]] = {}

        self._reads: dict[str, list[View]] = {role: [] for role in ROLES}
        self._writes: dict[str, list[View]] = {role: [] for role in ROLES}
        reorders = []
        for port in (*self._inputs.values(), *ports.outputs):
            name, own = port.name, net_order(port, ports, net.spec.layout)
            is_input, order = name in self._inputs, orders[name]
            (self._reads if is_input else self._writes)[port.role].append(View(name, order, own))
            if not in_place(port, order, ports):
                copy = ("before", order, own) if is_input else ("after", own, order)
                reorders.append(Reorder(name, *copy))
        self.reorders = tuple(reorders)
        self._copies_y = any(reorder.when == "after" for reorder in reorders)

    def run(self, tensors: Mapping[str, ArrayLike | None]) -> dict[str, Array]:
        """Every output, as a fresh C-contiguous array whose axes are in its layout's order."""
        given = named_inputs(self._ports, tensors)
        if again := [name for name in given if name not in self._inputs or name in self._constants]:
            raise ValueError(f"{again} were fixed by prepare; prepare again to change them")
        arrays = self._constants | self._checked(given)
        shapes = self._output_shapes(tuple([(name, a.shape) for name, a in arrays.items()]))
        results = {name: allocate(name, shape, self._dtype) for name, shape in shapes.items()}
        self._run(arrays, results)
        return results

    def _run(self, arrays: dict[str, Array], results: dict[str, Array]) -> None:
        spec, reads, writes = self.net.spec, self._reads, self._writes
        x, *further = [_vectors(view.of(arrays)) for view in reads["sequence"]]
        (lengths,) = [view.of(arrays) for view in reads["lengths"]] or [None]
        (y,) = [view.of(results) for view in writes["sequence"]] or [None]
        final = tuple([view.of(results) for view in writes["state"]])
        batch = x.shape[0 if spec.layout == "batch_major" else 1]
        written, _ = self.net(
            x,
            self._state([view.of(arrays) for view in reads["state"]], batch),
            lengths=lengths,
            inputs=dict(zip(spec.inputs, further, strict=True)) if further else None,
            out=None if y is None or self._copies_y else _vectors(y),
            state_out=final or None,
        )
        if y is not None and self._copies_y:
            y[...] = written.reshape(y.shape)
        if self._zeroes_empty_rows and lengths is not None:
            for array in final:
                array[:, lengths == 0] = 0

    def _state(self, given: list[Any], batch: int) -> tuple[Array, ...] | None:
        """The initial state. One with no batch axis is broadcast; an absent one has its default."""
        if all(array is None for array in given):
            return None
        spec = self.net.spec
        for k, array in enumerate(given):
            if array is None or array.shape[1] != batch:
                value = self._dtype.type(spec.states[k].initial) if array is None else array
                shape = spec.num_layers * spec.directions, batch, spec.state_sizes[k]
                given[k] = np.broadcast_to(value, shape)
        return tuple(given)

    def _checked(self, given: Mapping[str, Any]) -> dict[str, Array]:
        return {
            name: as_array(name, value)
            if self._inputs[name].role == "lengths"
            else checked_array(name, value, self._dtype)
            for name, value in given.items()
        }

    def _output_shapes(self, inputs: tuple[Any, ...]) -> dict[str, tuple[int, ...]]:
        """Checks the inputs' names and shapes, unless an earlier run had the same."""
        if (known := self._known.get(inputs)) is not None:
            return known
        shapes, outputs = dict(inputs), self._ports.outputs
        if missing := [n for n, p in self._inputs.items() if not p.optional and n not in shapes]:
            raise ValueError(f"the inputs {missing} are missing")
        sizes = solved_sizes(self._ports, shapes)
        if unknown := {axis for port in outputs for axis in port.axes} - sizes.keys():
            raise ValueError(f"no input and no parameter tells the outputs' axes {sorted(unknown)}")
        found = {p.name: tuple(int(sizes[a].value) for a in self._orders[p.name]) for p in outputs}
        if len(self._known) >= _REMEMBERED:
            self._known.clear()
        self._known[inputs] = found
        return found


def _vectors(sequence: Array) -> Array:
    """Joins a step's directions into one vector: a view, where `orders.in_place` says so."""
    *leading, directions, width = sequence.shape
    return sequence.reshape(*leading, directions * width)
