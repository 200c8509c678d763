"""RNN, GRU and LSTM, as their equations. The directions are an axis, and run side by side."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from recurra.cells import Activation
from recurra.graph.axes.einsum import Subscripts
from recurra.loading.onnx.whole import arithmetic, movement
from recurra.loading.onnx.whole.loops import Tensors, scanned
from recurra.loading.onnx.whole.table import OPERATORS, NodeCall, operator
from recurra.loading.onnx.whole.tensor import Tensor, contracted
from recurra.ops.activations import GATES, onnx_name
from recurra.ops.onnx import activations_in

_OWN_ACTIVATIONS: dict[str, Callable[..., Tensor]] = {  # those that are not also operators
    "Affine": lambda x, alpha, beta: x * alpha + beta,
    "ScaledTanh": lambda x, alpha, beta: (x * beta).apply("tanh") * alpha,
}


def _activated(activation: Activation, x: Tensor) -> Tensor:
    name = onnx_name(activation)
    numbers = (n for n in (activation.alpha, activation.beta) if n is not None)
    return (_OWN_ACTIVATIONS.get(name) or OPERATORS[name])(x, *numbers)


class _Cell:
    """One step. A state is `[directions, batch, hidden]`, and gates have an axis before that."""

    def __init__(self, node: NodeCall, r: Tensor, bias: Tensor, peepholes: Tensor | None) -> None:
        """`r` is `[gates, directions, hidden, hidden]`; `bias` is the recurrent one."""
        self._op_type, self._settings = node.source.op_type, node.source.operator.settings
        self._r, self._bias, self._peepholes = r, bias, peepholes
        listed = activations_in(self._op_type, self._settings, r.shape[1])
        count = len(listed) // r.shape[1]
        self._activations = [listed[k::count] for k in range(count)]

    def _apply(self, role: int, x: Tensor, clipped: bool = True) -> Tensor:
        if clipped and (limit := self._settings["clip"]) is not None:
            x = arithmetic.clip(x, -limit, limit)
        if len({*(each := self._activations[role])}) == 1:
            return _activated(each[0], x)
        return movement.stack([_activated(one, x[k]) for k, one in enumerate(each)])

    def _product(self, h: Tensor, gates: slice = slice(None)) -> Tensor:
        return contracted(h, self._r[gates], Subscripts("dnk", "gdhk", "gdnh"))

    def step(self, states: Tensors, x: Tensor) -> Tensors:
        """`x` is the input's product, with each bias that can be added to that."""
        if self._op_type == "LSTM":
            return self._lstm(x + self._product(states[0]), states[1])
        if self._op_type == "GRU":
            return [self._gru(x, states[0])]
        return [self._apply(0, (x + self._product(states[0]))[0])]

    def _gru(self, x: Tensor, h: Tensor) -> Tensor:
        resets_after = self._settings.get("linear_before_reset")
        own = self._product(h, slice(None if resets_after else 2))
        update, reset = (self._apply(0, x[k] + own[k]) for k in (0, 1))
        if resets_after:
            candidate = self._apply(1, x[2] + reset * (own[2] + self._bias[2]))
        else:
            candidate = self._apply(1, x[2] + self._product(reset * h, slice(2, 3))[0])
        return candidate + update * (h - candidate)

    def _lstm(self, gates: Tensor, c: Tensor) -> Tensors:
        def gate(k: int, seen: Tensor) -> Tensor:
            peep = self._peepholes[k] * seen if self._peepholes else 0
            return self._apply(0, gates[k] + peep)

        forget = 1 - gate(0, c) if self._settings["input_forget"] else gate(2, c)
        c = forget * c + gate(0, c) * self._apply(1, gates[3])
        return gate(1, c) * self._apply(2, c, clipped=False), c


def _in_running_order(x: Tensor, reversals: Sequence[bool], axis: int) -> Tensor:
    """Reverses time, the first axis, for some of the directions along `axis`. It undoes itself."""
    parts = movement.pieces(x, [1] * len(reversals), axis)
    flipped = (part[::-1] if back else part for part, back in zip(parts, reversals, strict=True))
    return movement.concat(*flipped, axis=axis)


@operator("RNN", "GRU", "LSTM")
def recurrent(*inputs: Any, node: NodeCall, **attributes: Any) -> tuple[Tensor, ...]:
    meaning, op_type = node.source.operator, node.source.op_type
    settings = meaning.settings  # it has checked the attributes
    given = {port.name: x for port, x in zip(meaning.inputs, inputs, strict=False) if x}
    meaning.infer_shapes({name: x.shape for name, x in given.items()})
    spent, batch_major = node.trace.work, settings.get("layout")

    def time_major(x: Tensor) -> Tensor:
        return x.transpose(1, 0, 2) if batch_major else x

    x, (directions, _, hidden) = time_major(given["X"]), given["R"].shape
    (steps, batch, _), count = x.shape, GATES[op_type]

    def by_gate(weights: Tensor, *shape: int) -> Tensor:
        return weights.reshape(directions, -1, *shape).transpose(1, 0, 2, 3)

    biases = by_gate(given.get("B") or x.like(np.zeros(2 * count * directions * hidden)), 1, hidden)
    early = np.ones((count, 1, 1, 1), bool)
    early[2:] = not settings.get("linear_before_reset")
    bias = biases[:count] + node.trace.constant(early).where(biases[count:], 0)
    w = by_gate(given["W"], hidden, x.shape[2])
    products = contracted(x, w, Subscripts("tnk", "gdhk", "tgdnh")) + bias
    peepholes = by_gate(given["P"], 1, hidden) if "P" in given else None
    cell = _Cell(node, by_gate(given["R"], hidden, hidden), biases[count:], peepholes)

    reversals = [settings["direction"] == "reverse", True][:directions]
    sequences = [_in_running_order(products, reversals, 2)]
    if lengths := given.get("sequence_lens"):
        lengths.require_within(0, steps)
    if lengths and (lengths.constant is None or (lengths.constant < steps).any()):
        times = lengths.like(np.arange(steps).repeat(directions).reshape(steps, directions, 1, 1))
        sequences.append(_in_running_order(times, reversals, 1).apply("less", lengths[:, None]))

    def step(states: Tensors, slices: Tensors) -> tuple[Tensors, Tensors]:
        new = cell.step(states, slices[0])
        if len(slices) == 1:
            return new, new[:1]
        return list(map(slices[1].where, new, states)), [slices[1].where(new[0], 0)]

    zeros = x.like(np.zeros((directions, batch, hidden)))
    names = ["initial_h", "initial_c"][: 1 + (op_type == "LSTM")]
    first = [time_major(given[name]) if name in given else zeros for name in names]
    finals, (y,) = scanned(step, first, sequences)
    if steps > 1:
        node.trace.layer_work += node.trace.work - spent
    if len(sequences) > 1:  # ONNX Runtime gives an empty row a zero state
        finals = [given["sequence_lens"][:, None].where(final, 0) for final in finals]
    y = _in_running_order(y, reversals, 1)
    return y.transpose(2, 0, 1, 3) if batch_major else y, *map(time_major, finals)
