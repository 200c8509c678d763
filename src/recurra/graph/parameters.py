"""`Parameters`: how a cell declares its weights while it is traced."""

from __future__ import annotations

import itertools
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

from recurra.base.limits import MAX_NODES, checked_shape, checked_size
from recurra.graph.nodes import (
    Columns,
    OpNode,
    Product,
    Shape,
    WeightBlock,
    constant,
    dependents,
    ordered,
)
from recurra.graph.operations import Op
from recurra.graph.value import Value, as_shaped, at_least_vector


class Parameter(NamedTuple):
    name: str
    shape: tuple[int, ...]
    initial: float | None = None  # None: uniform within 1 / sqrt(hidden_size), as in PyTorch


class Parameters:
    """The `p` that a cell receives. Naming a parameter declares it; naming it again shares it."""

    input_size: int
    hidden_size: int

    def __init__(
        self, input_size: int, hidden_size: int, bias: str, skipped: OpNode | None = None
    ) -> None:
        self.input_size, self.hidden_size, self._bias = input_size, hidden_size, bias
        self._skipped, self._has_skipped = skipped, False
        self._declared: dict[str, Parameter] = {}

    def linear(
        self,
        name: str,
        x: Value,
        gates: int = 1,
        *,
        width: int | None = None,
        bias: bool | Sequence[bool] = True,
    ) -> Value:
        """`x @ weight_<name>.T + bias_<name>`, of `gates` times the hidden size or `width`.

        It works along the last axis. `bias` may hold a flag for each gate; the vector then has only
        the gates that are flagged.
        """
        given, rows = at_least_vector(as_shaped(x)), self._width(name, gates, width)
        operand, (*leading, depth) = given
        flags = list(map(bool, bias)) if isinstance(bias, Sequence) else [bool(bias)] * gates
        if len(flags) != gates:
            raise ValueError(f"bias has {len(flags)} flags; expected {gates}, one for each gate")
        biased = any(flags) and self._has_bias(operand)
        if operand is self._skipped and not leading:
            result = self._repeated_input(name, operand, rows)
        else:
            block, offset = WeightBlock(self._declare(f"weight_{name}", (rows, depth))), None
            if biased and all(flags):
                offset, biased = Columns(self._declare(f"bias_{name}", (rows,))), False
            shape = (*itertools.chain(*given.factors[:-1]), rows)
            product = OpNode(Op.PRODUCT, shape, (operand,), Product((block,), offset))
            result = Value(product, (*leading, rows))
        return result + self._gate_biases(name, flags, rows // gates) if biased else result

    def vector(
        self, name: str, gates: int = 1, *, width: int | None = None, initial: float | None = None
    ) -> Value:
        """A parameter that every row shares. `initial` is the value that training starts from."""
        return self._shared(name, (self._width(name, gates, width),), initial)

    def array(
        self, name: str, shape: int | Sequence[int], *, initial: float | None = None
    ) -> Value:
        """As `vector`, of any shape."""
        _check_name(name)
        return self._shared(name, checked_shape(f"the shape of {name}", shape), initial)

    def bias(self, name: str, gates: int = 1, *, width: int | None = None) -> Value:
        """The vector `bias_<name>`, starting at zero; absent under `Spec(bias="none")`."""
        if self._bias == "none":
            size = self._width(name, gates, width)
            return Value(constant(0, size), (size,))
        return self.vector(f"bias_{name}", gates, width=width, initial=0.0)

    def _shared(self, name: str, shape: Shape, initial: float | None) -> Value:
        if initial is not None and not isinstance(initial, numbers.Real):
            raise TypeError(f"initial must be a number, got {initial!r}")
        where = Columns(self._declare(name, shape, initial))
        return Value(OpNode(Op.VECTOR, shape, attr=where), shape)

    def _repeated_input(self, name: str, x: OpNode, rows: int) -> Value:
        if rows % x.width:
            raise ValueError(
                f"input_mode='skip' cannot fill the {rows} rows of {name!r} "
                f"with copies of an input of width {x.width}"
            )
        self._has_skipped = True
        return Value(OpNode(Op.CONCAT, rows, (x,) * (rows // x.width)), (rows,))

    def _gate_biases(self, name: str, flags: list[bool], width: int) -> Value:
        held = iter(self.vector(f"bias_{name}", sum(flags), width=width).split(sum(flags)))
        parts = tuple(next(held).node if flag else constant(0, width) for flag in flags)
        return Value(OpNode(Op.CONCAT, width * len(flags), parts), (width * len(flags),))

    def _has_bias(self, operand: OpNode) -> bool:
        if self._bias in ("both", "none"):
            return self._bias == "both"
        recurrent = operand in dependents(ordered([operand]), lambda node: node.op is Op.STATE)
        return self._bias == ("recurrent" if recurrent else "input")

    def _width(self, name: str, gates: int, width: int | None) -> int:
        _check_name(name)
        each = self.hidden_size if width is None else checked_size("width", width)
        return checked_size("gates", gates, MAX_NODES) * each

    def _declare(self, name: str, shape: tuple[int, ...], initial: float | None = None) -> str:
        known = self._declared.setdefault(name, Parameter(name, shape, initial))
        if known.shape != shape:
            raise ValueError(f"{name} is used with shapes {known.shape} and {shape}")
        return name


def _check_name(name: Any) -> None:
    if not isinstance(name, str) or not name.isidentifier():
        raise ValueError(f"a parameter's name must be an identifier, got {name!r}")
