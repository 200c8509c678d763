"""A node with its weights packed: takes the operator's tensors to a net's arguments and back."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from recurra.checks import as_array, checked_array
from recurra.limits import allocate
from recurra.ops.orders import arranged, in_place, width_of
from recurra.ops.ports import Port, Ports
from recurra.rnn import Net
from recurra.schedule import Array


class Reorder(NamedTuple):
    """A copy that each run makes, "before" or "after" the kernel, between two orders of axes."""

    tensor: str
    when: str
    source: str
    target: str


class Prepared:
    """Immutable, so many threads may run one. `net` does the work; `reorders` lists the copies."""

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
        self._ports = replace(ports, inputs=as_laid_out, sizes=ports.solved(weights))
        fixed = self._checked({name: value for name, value in constants.items() if name in orders})
        self._sizes(fixed)
        self._constants = {name: array.copy() for name, array in fixed.items()}
        data = (*self._inputs.values(), *ports.outputs)
        self._own = {port.name: self._own_order(port) for port in data}
        self._copied = {port.name for port in data if not in_place(port, orders[port.name], ports)}
        self.reorders = tuple(
            Reorder(name, "before", orders[name], own)
            if name in self._inputs
            else Reorder(name, "after", own, orders[name])
            for name, own in self._own.items()
            if name in self._copied
        )

    def run(self, tensors: Mapping[str, ArrayLike | None]) -> dict[str, Array]:
        """Every output, as a fresh C-contiguous array whose axes are in its layout's order."""
        given = self._ports.named(tensors)
        if again := [name for name in given if name not in self._inputs or name in self._constants]:
            raise ValueError(f"{again} were fixed by prepare; prepare again to change them")
        arrays = self._constants | self._checked(given)
        if missing := [n for n, p in self._inputs.items() if not p.optional and n not in arrays]:
            raise ValueError(f"the inputs {missing} are missing")
        sizes = self._sizes(arrays)
        results = {
            p.name: allocate(p.name, tuple(sizes[a] for a in self._orders[p.name]), self._dtype)
            for p in self._ports.outputs
        }
        self._run(arrays, results, sizes["N"])
        return results

    def _run(self, arrays: dict[str, Array], results: dict[str, Array], batch: int) -> None:
        spec, inputs, outputs = self.net.spec, self._inputs.values(), self._ports.outputs
        x, *further = map(_vectors, self._views(inputs, "sequence", arrays))
        (lengths,) = self._views(inputs, "lengths", arrays) or [None]
        (y,) = self._views(outputs, "sequence", results) or [None]
        final = self._views(outputs, "state", results)
        copied = any(port.name in self._copied for port in outputs)
        written, _ = self.net(
            x,
            self._state(self._views(inputs, "state", arrays), batch),
            lengths=lengths,
            inputs=dict(zip(spec.cell.inputs, further, strict=True)) or None,
            out=None if y is None or copied else _vectors(y),
            state_out=tuple(final) or None,
        )
        if y is not None and copied:
            y[...] = written.reshape(y.shape)
        if self._zeroes_empty_rows and lengths is not None:
            for array in final:
                array[:, lengths == 0] = 0

    def _state(self, given: list[Any], batch: int) -> tuple[Array, ...] | None:
        """One that has no axis of rows is shared by all, and one that is absent is as declared."""
        if all(array is None for array in given):
            return None
        spec = self.net.spec
        return tuple(
            np.broadcast_to(
                self._dtype.type(state.initial) if array is None else array,
                (spec.num_layers * spec.directions, batch, width),
            )
            for array, state, width in zip(given, spec.cell.states, spec.state_sizes, strict=True)
        )

    def _views(self, ports: Any, role: str, arrays: Mapping[str, Array]) -> list[Any]:
        return [
            arranged(arrays[name], self._orders[name], self._own[name]) if name in arrays else None
            for name in (port.name for port in ports if port.role == role)
        ]

    def _own_order(self, port: Port) -> str:
        """The net's order of the port's axes."""
        if port.role == "lengths":
            return "N"
        width = width_of(port, self._ports)
        if port.role == "state":
            return f"DN{width}"
        steps = kept if (kept := self._ports.kept) and kept in port.axes else "T"
        return (f"N{steps}" if self.net.spec.layout == "batch_major" else f"{steps}N") + "D" + width

    def _checked(self, given: Mapping[str, Any]) -> dict[str, Array]:
        return {
            name: as_array(name, value)
            if self._inputs[name].role == "lengths"
            else checked_array(name, value, self._dtype)
            for name, value in given.items()
        }

    def _sizes(self, arrays: Mapping[str, Array]) -> dict[str, int]:
        sizes = self._ports.solved({name: array.shape for name, array in arrays.items()})
        return {letter: int(size.value) for letter, size in sizes.items()}


def _vectors(sequence: Array) -> Array:
    """With a step's directions side by side: a view, where `orders.in_place` says so."""
    *leading, directions, width = sequence.shape
    return sequence.reshape(*leading, directions * width)
