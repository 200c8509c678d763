"""Cells from the literature that other libraries run as a Python loop."""

from dataclasses import dataclass

from recurra.cells.activations import Activation, activated
from recurra.cells.classic import Configurable
from recurra.graph.cell import Cell, State, shipped
from recurra.graph.parameters import Parameters
from recurra.math import Value, exp, maximum, normalize, sigmoid, tanh


def _layer_norm(p: Parameters, name: str, value: Value) -> Value:
    gain = p.vector(f"gain_{name}", width=value.width, initial=1.0)
    return normalize(value) * gain + p.bias(name, width=value.width)


def _normed_linear(p: Parameters, name: str, value: Value, gates: int) -> Value:
    return _layer_norm(p, name, p.linear(name, value, gates, bias=False))


@shipped
@dataclass(frozen=True)
class LayerNormLSTM(Cell):
    """Ba, Kiros and Hinton 2016: both products and the output's cell state are normalised.

    Gates i, f, g, o. Each norm has a `gain_` and a `bias_` vector: `ih`, `hh` and `c`.
    """

    @property
    def states(self) -> tuple[State, ...]:
        return State("h"), State("c")

    def step(self, p: Parameters, x: Value, h: Value, c: Value) -> tuple[Value, Value]:
        i, f, g, o = (_normed_linear(p, "ih", x, 4) + _normed_linear(p, "hh", h, 4)).split(4)
        c = sigmoid(f) * c + sigmoid(i) * tanh(g)
        return sigmoid(o) * tanh(_layer_norm(p, "c", c)), c


@shipped
@dataclass(frozen=True)
class LayerNormGRU(Cell):
    """A reset-after GRU (gates r, z, n) with each product normalised over all three gates."""

    def step(self, p: Parameters, x: Value, h: Value) -> Value:
        xr, xz, xn = _normed_linear(p, "ih", x, 3).split(3)
        hr, hz, hn = _normed_linear(p, "hh", h, 3).split(3)
        n = tanh(xn + sigmoid(xr + hr) * hn)
        return n + sigmoid(xz + hz) * (h - n)


@shipped
@dataclass(frozen=True)
class SLSTM(Cell):
    """The sLSTM of Beck et al. 2024, with one head. Gates i, f, z, o; i and f are exponential.

    `n` is the normaliser. `m`, the stabiliser, starts at minus infinity: the first step then has
    an input gate of exactly 1, so `n` is never 0.
    """

    @property
    def states(self) -> tuple[State, ...]:
        return State("h"), State("c"), State("n"), State("m", initial=float("-inf"))

    def step(
        self, p: Parameters, x: Value, h: Value, c: Value, n: Value, m: Value
    ) -> tuple[Value, ...]:
        i, f, z, o = (p.linear("ih", x, gates=4) + p.linear("hh", h, gates=4)).split(4)
        peak = maximum(f + m, i)
        i, f = exp(i - peak), exp(f + m - peak)
        c, n = f * c + i * tanh(z), f * n + i
        return sigmoid(o) * (c / n), c, n, peak


@shipped
@dataclass(frozen=True)
class MinGRU(Cell):
    """Feng et al. 2024: the gate z and the candidate, in that order, see only the input."""

    def step(self, p: Parameters, x: Value, h: Value) -> Value:
        z, candidate = p.linear("ih", x, gates=2).split(2)
        return h + sigmoid(z) * (candidate - h)


@shipped
@dataclass(frozen=True, repr=False)
class IndRNN(Configurable):
    """Li et al. 2018: each unit sees only its own past, through the vector `weight_hh`."""

    activation: Activation | str = "relu"

    def step(self, p: Parameters, x: Value, h: Value) -> Value:
        return activated(self.activation, p.linear("ih", x) + p.vector("weight_hh") * h)
