"""RNN, LSTM, GRU and AUGRU, with PyTorch's weight names and gate order.

`gate_clip` limits each whole pre-activation, as ONNX's and OpenVINO's `clip` does.
"""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any

from recurra.base.limits import checked_choice, checked_size
from recurra.cells.activations import (
    Activation,
    Clip,
    activated,
    checked_activation,
    checked_clip,
    checked_finite,
    clipped,
)
from recurra.graph.cell import Cell, State, shipped, spelled
from recurra.graph.parameters import Parameters
from recurra.math import Value

_COUPLINGS = ("none", "forget_from_input", "input_from_forget")
BIASED_GATES = {"all": "rzn", "gates": "rz", "candidate": "n"}  # of a GRU, by its `biases`


@dataclass(frozen=True, repr=False)
class Configurable(Cell):
    """Checks the fields named `*activation` and `*_clip`, and shows only those that were chosen."""

    def __post_init__(self) -> None:
        for field in fields(self):
            if field.name.endswith("activation"):
                self._tidy(field.name, checked_activation)
            elif field.name.endswith("_clip"):
                self._tidy(field.name, checked_clip)

    def _tidy(self, name: str, check: Callable[[str, Any], Any]) -> None:
        object.__setattr__(self, name, check(name, getattr(self, name)))

    def __repr__(self) -> str:
        return spelled(self)


@shipped
@dataclass(frozen=True, repr=False)
class RNN(Configurable):
    activation: Activation | str = "tanh"
    _: KW_ONLY
    gate_clip: Clip = None

    def step(self, p: Parameters, x: Value, h: Value) -> Value:
        return activated(self.activation, p.linear("ih", x) + p.linear("hh", h), self.gate_clip)


@shipped
@dataclass(frozen=True, kw_only=True, repr=False)
class LSTM(Configurable):
    """Gates i, f, g, o. Peepholes are the vectors `peephole_i`, `peephole_f` and `peephole_o`.

    With a `proj_size` other than 0, `weight_hr` projects h to that width. A coupled gate is 1 minus
    the other; its weights are kept, and unused.
    """

    peepholes: bool = False
    proj_size: int = 0
    gate_activation: Activation | str = "sigmoid"
    candidate_activation: Activation | str = "tanh"
    output_activation: Activation | str = "tanh"
    gate_clip: Clip = None
    read_cell_clip: Clip = None  # limits c wherever it is read, but not the c handed on (cuDNN)
    stored_cell_clip: Clip = None  # limits the new c itself (TensorFlow)
    proj_clip: Clip = None
    coupling: str = "none"
    forget_bias: float = 0.0  # added to the forget gate at every step, apart from the weights

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.peepholes, bool):
            raise TypeError(f"peepholes must be True or False, got {self.peepholes!r}")
        self._tidy("proj_size", lambda name, size: checked_size(name, size, least=0))
        self._tidy("forget_bias", checked_finite)
        checked_choice("coupling", self.coupling, _COUPLINGS)
        if self.proj_clip is not None and not self.proj_size:
            raise ValueError("proj_clip needs a proj_size")
        if self.forget_bias and self.coupling == "forget_from_input":
            raise ValueError("forget_bias has no gate to act on with coupling='forget_from_input'")

    @property
    def states(self) -> tuple[State, ...]:
        return State("h", width=self.proj_size or None), State("c")

    def step(self, p: Parameters, x: Value, h: Value, c: Value) -> tuple[Value, Value]:
        def gate(name: str, value: Value, c: Value) -> Value:
            if self.peepholes:
                value = value + p.vector(f"peephole_{name}") * c
            return activated(self.gate_activation, value, self.gate_clip)

        i, f, g, o = (p.linear("ih", x, gates=4) + p.linear("hh", h, gates=4)).split(4)
        c = clipped(c, self.read_cell_clip)
        i, f = gate("i", i, c), gate("f", f + self.forget_bias, c)
        if self.coupling != "none":
            i, f = (i, 1 - i) if self.coupling == "forget_from_input" else (1 - f, f)
        g = activated(self.candidate_activation, g, self.gate_clip)
        c = clipped(i * g + f * c, self.stored_cell_clip)
        seen = clipped(c, self.read_cell_clip)
        h = gate("o", o, seen) * activated(self.output_activation, seen)
        if self.proj_size:
            h = clipped(p.linear("hr", h, width=self.proj_size, bias=False), self.proj_clip)
        return h, c


@dataclass(frozen=True, kw_only=True, repr=False)
class _Gated(Configurable):
    reset: str = "after"
    gate_activation: Activation | str = "sigmoid"
    candidate_activation: Activation | str = "tanh"
    gate_clip: Clip = None
    biases: str = "all"

    def __post_init__(self) -> None:
        super().__post_init__()
        checked_choice("reset", self.reset, ("after", "before"))
        checked_choice("biases", self.biases, tuple(BIASED_GATES))

    def _update_and_candidate(self, p: Parameters, x: Value, h: Value) -> tuple[Value, Value]:
        def thirds(name: str, value: Value) -> tuple[Value, ...]:
            biased = [gate in BIASED_GATES[self.biases] for gate in "rzn"]
            return p.linear(name, value, gates=3, bias=biased).split(3)

        (xr, xz, xn), (hr, hz, hn) = thirds("ih", x), thirds("hh", h)
        r = activated(self.gate_activation, xr + hr, self.gate_clip)
        z = activated(self.gate_activation, xz + hz, self.gate_clip)
        # Only the thirds of a product that are used get computed.
        hn = r * hn if self.reset == "after" else thirds("hh", r * h)[2]
        return z, activated(self.candidate_activation, xn + hn, self.gate_clip)


@shipped
@dataclass(frozen=True, kw_only=True, repr=False)
class GRU(_Gated):
    """Gates r, z, n. `reset` is "after" the recurrent product (PyTorch) or "before" it.

    With `biases="gates"` each bias holds only r and z; with "candidate", only n.
    """

    def step(self, p: Parameters, x: Value, h: Value) -> Value:
        z, n = self._update_and_candidate(p, x, h)
        return n + z * (h - n)


@shipped
@dataclass(frozen=True, kw_only=True, repr=False)
class AUGRU(_Gated):
    """A GRU whose z is scaled by `1 - attention`, a further input of width 1 (as in OpenVINO)."""

    @property
    def inputs(self) -> Mapping[str, int]:
        return {"attention": 1}

    def step(self, p: Parameters, x: Value, h: Value, attention: Value) -> Value:
        z, n = self._update_and_candidate(p, x, h)
        return n + (1 - attention) * z * (h - n)
