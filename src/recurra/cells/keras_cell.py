"""Keras's LSTM, GRU and SimpleRNN, with any of its activations and its dropout masks."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from recurra import math
from recurra.graph.cell import Cell, State, StepResult
from recurra.graph.parameters import Parameters
from recurra.math import Value

# For each cell: the place among Keras's gates of each gate in PyTorch's order.
GATES = {"LSTMCell": (0, 1, 2, 3), "GRUCell": (1, 0, 2), "SimpleRNNCell": (0,)}
ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "tanh": math.tanh,
    "sigmoid": math.sigmoid,
    "linear": lambda x: x,
    "relu": math.relu,
    "relu6": lambda x: math.where(x >= 6, 6, math.relu(x)),
    "leaky_relu": lambda x: math.leaky_relu(x, 0.2),
    "elu": math.elu,
    "celu": math.elu,
    "selu": lambda x: 1.0507009873554805 * math.elu(x, 1.6732632423543772),
    "silu": math.silu,
    "mish": lambda x: x * math.tanh(math.softplus(x)),
    "softplus": math.softplus,
    "softsign": math.softsign,
    "exponential": math.exp,
    "log_sigmoid": math.log_sigmoid,
    "hard_sigmoid": lambda x: math.hard_sigmoid(x, 1 / 6, 0.5),
    "hard_silu": lambda x: x * math.hard_sigmoid(x, 1 / 6, 0.5),
    "hard_tanh": lambda x: math.clip(x, -1, 1),
}


@dataclass(frozen=True)
class KerasCell(Cell):
    """One of Keras's three, with PyTorch's weight names and gate order.

    The further inputs, if any, are dropout masks: a product's name, and one mask for each gate.
    """

    kind: str
    activation: str
    gate_activation: str
    reset_after: bool
    masks: tuple[tuple[str, int], ...]

    @property
    def states(self) -> tuple[State, ...]:
        return (State("h"), State("c")) if self.kind == "LSTMCell" else (State("h"),)

    @property
    def inputs(self) -> Mapping[str, int]:
        return dict(self.masks)

    def step(self, p: Parameters, x: Value, h: Value, *c: Value, **masks: Value) -> StepResult:
        gates = len(GATES[self.kind])
        act, gate = ACTIVATIONS[self.activation], ACTIVATIONS[self.gate_activation]

        def product(name: str, value: Value, k: int) -> Value:
            """Gate `k` of a product. The others are not computed unless they are used."""
            seen = value * masks[name].split(gates)[k] if name in masks else value
            return p.linear(name, seen, gates).split(gates)[k]

        def total(k: int) -> Value:
            return product("ih", x, k) + product("hh", h, k)

        if self.kind == "SimpleRNNCell":
            return act(total(0))
        if self.kind == "LSTMCell":
            memory = gate(total(0)) * act(total(2)) + gate(total(1)) * c[0]
            return gate(total(3)) * act(memory), memory
        r, z = gate(total(0)), gate(total(1))
        past = r * product("hh", h, 2) if self.reset_after else product("hh", r * h, 2)
        n = act(product("ih", x, 2) + past)
        return n + z * (h - n)
