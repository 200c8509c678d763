"""RNN, LSTM and GRU, with PyTorch's weight names and gate order."""

from dataclasses import dataclass

from recurra.graph.cell import Cell, State
from recurra.graph.trace import Parameters
from recurra.limits import checked_choice, checked_size
from recurra.math import Value, relu, sigmoid, tanh

ACTIVATIONS = {"tanh": tanh, "relu": relu}


@dataclass(frozen=True)
class RNN(Cell):
    activation: str = "tanh"

    def __post_init__(self) -> None:
        checked_choice("activation", self.activation, tuple(ACTIVATIONS))

    def step(self, p: Parameters, x: Value, h: Value) -> Value:
        return ACTIVATIONS[self.activation](p.linear("ih", x) + p.linear("hh", h))


@dataclass(frozen=True, kw_only=True)
class LSTM(Cell):
    """Gates i, f, g, o. Peepholes are the vectors `peephole_i`, `peephole_f` and `peephole_o`.

    With a `proj_size` other than 0, `weight_hr` projects h to that width.
    """

    peepholes: bool = False
    proj_size: int = 0

    def __post_init__(self) -> None:
        if not isinstance(self.peepholes, bool):
            raise TypeError(f"peepholes must be True or False, got {self.peepholes!r}")
        checked_size("proj_size", self.proj_size, least=0)

    @property
    def states(self) -> tuple[State, ...]:
        return State("h", width=self.proj_size or None), State("c")

    def step(self, p: Parameters, x: Value, h: Value, c: Value) -> tuple[Value, Value]:
        def gate(name: str, value: Value, c: Value) -> Value:
            return sigmoid(value + p.vector(f"peephole_{name}") * c if self.peepholes else value)

        i, f, g, o = (p.linear("ih", x, gates=4) + p.linear("hh", h, gates=4)).split(4)
        c = gate("i", i, c) * tanh(g) + gate("f", f, c) * c
        h = gate("o", o, c) * tanh(c)
        return p.linear("hr", h, width=self.proj_size, bias=False) if self.proj_size else h, c


@dataclass(frozen=True, kw_only=True)
class GRU(Cell):
    """Gates r, z, n. `reset` is "after" the recurrent product (PyTorch) or "before" it."""

    reset: str = "after"

    def __post_init__(self) -> None:
        checked_choice("reset", self.reset, ("after", "before"))

    def step(self, p: Parameters, x: Value, h: Value) -> Value:
        xr, xz, xn = p.linear("ih", x, gates=3).split(3)
        hr, hz, hn = p.linear("hh", h, gates=3).split(3)
        r, z = sigmoid(xr + hr), sigmoid(xz + hz)
        # Only the thirds of a product that are used get computed.
        hn = r * hn if self.reset == "after" else p.linear("hh", r * h, gates=3).split(3)[2]
        n = tanh(xn + hn)
        return n + z * (h - n)
