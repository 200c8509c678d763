"""Orders of a tensor's axes in memory, spelled as their letters, outermost first."""

import itertools
from collections.abc import Mapping
from typing import Any

from recurra.ops.ports import Port, Ports


class View:
    """A transposed view of a tensor. Axes of size 1 are dropped or added as needed."""

    def __init__(self, name: str, have: str, want: str) -> None:
        left = [axis for axis in have if axis in want]
        self._name = name
        self._drop = tuple(slice(None) if axis in want else 0 for axis in have)
        self._turn = [left.index(axis) for axis in want if axis in left]
        self._add = tuple(slice(None) if axis in left else None for axis in want)

    def of(self, arrays: Mapping[str, Any]) -> Any:
        """The view of this port's tensor, or None if it is absent."""
        array = arrays.get(self._name)
        return None if array is None else array[self._drop].transpose(self._turn)[self._add]


def net_order(port: Port, ports: Ports, layout: str) -> str:
    """The order in which a net has the port's axes."""
    if port.role == "lengths":
        return "N"
    if port.role == "state":
        return "DN" + _width(port, ports)
    steps = ports.kept if ports.kept and ports.kept in port.axes else "T"
    return (f"N{steps}D" if layout == "batch_major" else f"{steps}ND") + _width(port, ports)


def _width(port: Port, ports: Ports) -> str:
    """The letter of the port's vector axis, or nothing."""
    return "".join(axis for axis in port.axes if axis not in f"TND{ports.kept or ''}")


def in_place(port: Port, order: str, ports: Ports) -> bool:
    """Whether an order needs no copy: any strides do, if a step's directions are one vector."""
    one_direction = "D" in ports.sizes and ports.sizes["D"].value == 1
    if port.role != "sequence" or "D" not in order or one_direction:
        return True
    return "D" + _width(port, ports) in order


def orders_in_place(port: Port, ports: Ports) -> tuple[str, ...]:
    orders = map("".join, itertools.permutations(port.axes))
    return tuple(order for order in orders if in_place(port, order, ports))


def checked_orders(ports: Ports, layouts: Any) -> dict[str, str]:
    """Every data port's order: its own, unless `layouts` gives another."""
    data = [port for port in (*ports.inputs, *ports.outputs) if port.role != "weight"]
    orders = {port.name: port.axes for port in data}
    if not isinstance(layouts, Mapping | None):
        raise TypeError(f"layouts must map tensors' names to orders, got {layouts!r}")
    for name, order in (layouts or {}).items():
        if name not in orders:
            raise ValueError(f"layouts names {name!r}; expected some of {list(orders)}")
        if not isinstance(order, str) or sorted(order) != sorted(orders[name]):
            raise ValueError(
                f"the layout of {name} must be the letters {orders[name]!r} in some order; "
                f"got {order!r}"
            )
        orders[name] = order
    return orders
