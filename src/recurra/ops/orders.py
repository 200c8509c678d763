"""Orders of a tensor's axes in memory, spelled as their letters, outermost first."""

import itertools
from typing import Any

from recurra.ops.ports import Port, Ports
from recurra.schedule import Array


def arranged(array: Array, have: str, want: str) -> Array:
    """A view with the axes `want`. Axes of size 1 are dropped or added as needed."""
    if have == want:
        return array
    index: Any = tuple(slice(None) if axis in want else 0 for axis in have)
    left = [axis for axis in have if axis in want]
    view: Array = array[index].transpose([left.index(axis) for axis in want if axis in left])
    return view[tuple(slice(None) if axis in left else None for axis in want)]


def width_of(port: Port, ports: Ports) -> str:
    """The letter of the port's vector axis, or nothing."""
    return "".join(axis for axis in port.axes if axis not in f"TND{ports.kept or ''}")


def in_place(port: Port, order: str, ports: Ports) -> bool:
    """Kernels take any strides, but a step's two directions must make one vector."""
    one_direction = "D" in ports.sizes and ports.sizes["D"].value == 1
    if port.role != "sequence" or "D" not in order or one_direction:
        return True
    return "D" + width_of(port, ports) in order


def orders_in_place(port: Port, ports: Ports) -> tuple[str, ...]:
    orders = map("".join, itertools.permutations(port.axes))
    return tuple(order for order in orders if in_place(port, order, ports))


def checked_orders(ports: Ports, layouts: Any) -> dict[str, str]:
    """Every data port's order: its own, unless `layouts` gives another."""
    data = [port for port in (*ports.inputs, *ports.outputs) if port.role != "weight"]
    orders = {port.name: port.axes for port in data}
    for name, order in dict(layouts or {}).items():
        if name not in orders:
            raise ValueError(f"layouts names {name!r}; expected some of {list(orders)}")
        if not isinstance(order, str) or sorted(order) != sorted(orders[name]):
            raise ValueError(
                f"the layout of {name} must be the letters {orders[name]!r} in some order; "
                f"got {order!r}"
            )
        orders[name] = order
    return orders
