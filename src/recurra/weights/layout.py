"""The types with which `table.py` describes another system's weight layout."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

# What decides the arrays that a cell has. An "lbr" is a GRU that resets after the product.
Kind = Literal["rnn", "lstm", "gru", "lbr"]
KINDS: tuple[Kind, ...] = ("rnn", "lstm", "gru", "lbr")
OWN_GATES: Mapping[Kind, str] = {"rnn": "h", "lstm": "ifgo", "gru": "rzn", "lbr": "rzn"}


class Part(NamedTuple):
    """A block of rows for each gate. Several matrices lie side by side; vectors are summed."""

    stems: tuple[str, ...]  # our names, without the layer's suffix
    gates: str | None = None  # None: all of the cell's, in the system's order


class WeightTensor(NamedTuple):
    """One of a system's arrays: for each pass, its parts one below the other."""

    name: str
    parts: tuple[Part, ...]
    kinds: tuple[Kind, ...] = KINDS
    # It exists if the pass has a weight that it "holds", or "any bias", or "always".
    exists: Literal["holds", "any bias", "always"] = "holds"
    by_part: bool = False  # the parts have an axis of their own


@dataclass(frozen=True, kw_only=True)
class WeightLayout:
    """One system: where it keeps each weight, and the maths that it can do with them."""

    title: str
    lstm: str  # the order of the gates, by the letters of OWN_GATES
    gru: str
    tensors: tuple[WeightTensor, ...]
    features: frozenset[str]  # keys of features.FEATURES
    activations: tuple[str, ...] | None = ("tanh", "relu")  # where there is a choice; None: all
    # What one array covers: a "pass", a "layer" (with an axis of directions), or the "stack"
    # (with an axis of layers ahead of that).
    scope: Literal["pass", "layer", "stack"] = "pass"
    transposed: bool = False  # matrices are [inputs, units]
    by_gate: bool = False  # the gates have an axis of their own
    flat: str | None = None  # the name of one vector that holds all matrices, then all biases
    names: tuple[str, str] | None = None  # templates for each direction; None: see slots.py

    def gates(self, kind: Kind) -> str:
        return {"rnn": "h", "lstm": self.lstm}.get(kind, self.gru)
