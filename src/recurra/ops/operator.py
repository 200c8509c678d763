"""An operator's definition, and a node: that operator with values for its parameters."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

from numpy.typing import ArrayLike

from recurra.base.checks import Weights, as_array
from recurra.base.limits import checked_size
from recurra.net.net import Net
from recurra.ops.orders import checked_orders, orders_in_place
from recurra.ops.parameters import Parameter, Settings, checked_setting
from recurra.ops.ports import Port, Ports, Shape, checked_shape, named_inputs, solved_sizes
from recurra.ops.prepared import Prepared
from recurra.stack.schedule import Array
from recurra.stack.spec import CHOICES, Spec

Tensors = Mapping[str, ArrayLike | None]


@dataclass(frozen=True)
class Operator:
    """Another system's recurrent operator, defined by how it maps onto a Spec.

    `ports(settings)` gives its tensors. `build(settings, sizes, arrays, dtype)` gives the spec and
    its weights, from the sizes by letter and the checked weight tensors by name.
    """

    domain: str
    name: str
    version: int
    parameters: Sequence[Parameter]
    ports: Callable[[Settings], Ports]
    build: Callable[[Settings, Mapping[str, int], Weights, str], tuple[Spec, Weights]]
    zeroes_empty_rows: bool = False  # a row of length 0 ends with zeros, not its initial state

    def __post_init__(self) -> None:
        if not (isinstance(self.domain, str) and isinstance(self.name, str)):
            raise TypeError(f"domain and name must be text, got {self.domain!r} and {self.name!r}")
        checked_size("version", self.version)
        object.__setattr__(self, "parameters", tuple(self.parameters))
        if len({parameter.name for parameter in self.parameters}) != len(self.parameters):
            raise ValueError(f"{self} has two parameters of one name")

    def node(self, /, **settings: Any) -> Node:
        """A node with these parameters set, and the rest at their defaults."""
        return Node(self, settings)

    def __repr__(self) -> str:
        return f"<operator {self.domain} {self.name} {self.version}>"


class Node:
    """An operator with its settings. `node[name]` reads or sets one; they are checked on use."""

    operator: Operator

    def __init__(self, operator: Operator, settings: Settings) -> None:
        self.operator = operator
        self._settings = {parameter.name: parameter.default for parameter in operator.parameters}
        for name, value in settings.items():
            self[name] = value

    def __getitem__(self, name: str) -> Any:
        return self._settings[self._parameter(name).name]

    def __setitem__(self, name: str, value: Any) -> None:
        self._settings[name] = checked_setting(self._parameter(name), value)

    def __iter__(self) -> Iterator[str]:
        return iter(self._settings)

    @property
    def settings(self) -> Settings:
        return MappingProxyType(self._settings)

    @property
    def inputs(self) -> tuple[Port, ...]:
        return tuple(self._ports().inputs)

    @property
    def outputs(self) -> tuple[Port, ...]:
        return tuple(self._ports().outputs)

    @property
    def layouts(self) -> dict[str, tuple[str, ...]]:
        """For each tensor but the weights, the orders of its axes that need no copy."""
        ports = self._ports()
        data = [port for port in (*ports.inputs, *ports.outputs) if port.role != "weight"]
        return {port.name: orders_in_place(port, ports) for port in data}

    def infer_shapes(self, shapes: Mapping[str, Shape | None]) -> dict[str, Shape]:
        """The outputs' shapes from those of any inputs. A size may be a name, or None."""
        ports = self._ports()
        given = {
            name: checked_shape(name, shape) for name, shape in named_inputs(ports, shapes).items()
        }
        sizes = {letter: size.value for letter, size in solved_sizes(ports, given).items()}
        return {port.name: tuple(map(sizes.get, port.axes)) for port in ports.outputs}

    def describe(self, tensors: Tensors) -> tuple[Spec, Weights]:
        """The spec that this node stands for, and its weights by our names."""
        ports = self._ports()
        arrays = _weight_tensors(ports, tensors)
        sizes = solved_sizes(ports, {name: array.shape for name, array in arrays.items()})
        dtypes = {array.dtype.name for array in arrays.values()}
        if len(dtypes) != 1 or not dtypes <= set(CHOICES["dtype"]):
            found = {name: array.dtype.name for name, array in arrays.items()}
            raise TypeError(f"the weights must share one of {CHOICES['dtype']}; got {found}")
        numbers = {letter: int(size.value) for letter, size in sizes.items()}
        return self.operator.build(self.settings, numbers, arrays, dtypes.pop())

    def prepare(
        self, constants: Tensors, layouts: Mapping[str, str] | None = None, *, backend: str = "auto"
    ) -> Prepared:
        """Compiles, and packs the weights. `constants` holds them and any other fixed input.

        `layouts` gives the orders in which tensors will come and go, where not the operator's own.
        """
        ports = self._ports()
        orders = checked_orders(ports, layouts)
        spec, weights = self.describe(constants)
        _check_ports_fit(ports, spec)
        net = Net(spec, weights, backend=backend)
        return Prepared(
            net, ports, orders, named_inputs(ports, constants), self.operator.zeroes_empty_rows
        )

    def run(self, tensors: Tensors, *, backend: str = "auto") -> dict[str, Array]:
        """Prepares and runs at once, for weights that change from call to call."""
        weights = _weight_tensors(ports := self._ports(), tensors)
        data = {
            name: value
            for name, value in named_inputs(ports, tensors).items()
            if name not in weights
        }
        return self.prepare(weights, backend=backend).run(data)

    def _ports(self) -> Ports:
        return self.operator.ports(self.settings)

    def _parameter(self, name: str) -> Parameter:
        for parameter in self.operator.parameters:
            if parameter.name == name:
                return parameter
        raise ValueError(f"{self.operator} has no parameter {name!r}; it has {[*self._settings]}")

    def __repr__(self) -> str:
        return f"Node({self.operator}, {self._settings})"


def _check_ports_fit(ports: Ports, spec: Spec) -> None:
    states = len(spec.states)
    for side, role, allowed in (
        ("inputs", "sequence", [1 + len(spec.inputs)]),
        ("inputs", "state", [0, states]),
        ("inputs", "lengths", [0, 1]),
        ("outputs", "sequence", [0, 1]),
        ("outputs", "state", [0, states]),
        ("outputs", "lengths", [0]),
        ("outputs", "weight", [0]),
    ):
        if (count := sum(port.role == role for port in getattr(ports, side))) not in allowed:
            expected = " or ".join(map(str, allowed))
            raise ValueError(
                f"{count} {side} have the role {role!r}; {spec.cell!r} takes {expected}"
            )


def _weight_tensors(ports: Ports, tensors: Tensors) -> Weights:
    given = named_inputs(ports, tensors)
    weights = [port for port in ports.inputs if port.role == "weight"]
    if missing := [port.name for port in weights if not port.optional and port.name not in given]:
        raise ValueError(f"the weights {missing} are missing")
    return {p.name: as_array(p.name, given[p.name]) for p in weights if p.name in given}
