"""Keras 3's LSTM, GRU and SimpleRNN, on its torch back end.

A layer's time loop is its method `inner_loop`, which we replace on the instance. Keras keeps the
rest: initial states, `stateful`, `Bidirectional`, and the drawing of dropout masks. It saves only
classes and weights, so its files hold nothing of ours.
"""

import functools
import logging
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from recurra import cells
from recurra.cells.keras_cell import ACTIVATIONS, GATES, KerasCell
from recurra.graph.cell import Cell
from recurra.stack.spec import Spec
from recurra.torch.execution import arguments
from recurra.torch.execution.description import AUTO, Forced, describe, weight_names
from recurra.torch.libraries.interface import (
    Asked,
    CannotReplace,
    check_hook,
    function_of,
    loaded_class,
)

logger = logging.getLogger("recurra")
_HOOK = "inner_loop"


def owns(part: object) -> bool:
    return isinstance(part, loaded_class("keras.layers.Layer"))


def children(part: Any) -> Iterable[tuple[str, object]]:
    return [(layer.name, layer) for layer in part._flatten_layers(False, recursive=False)]


def is_recurrent(part: object) -> bool:
    return isinstance(part, loaded_class("keras.layers.RNN"))


def accelerate(part: Any, asked: Asked) -> bool:
    if is_new := not isinstance(vars(part).get(_HOOK), _Loop):
        keras = sys.modules["keras"]
        if (backend := keras.backend.backend()) != "torch":
            raise CannotReplace(
                f"Keras runs on {backend}; set KERAS_BACKEND=torch before importing Keras 3"
            )
        check_hook(keras.layers.RNN, _HOOK, "self, sequences, initial_state, mask, training")
        _cell_of(part)
        stock = [
            getattr(kind, _HOOK) for kind in (keras.layers.RNN, keras.layers.LSTM, keras.layers.GRU)
        ]
        if function_of(getattr(part, _HOOK)) not in stock:
            raise CannotReplace(f"it has its own {_HOOK}")
        vars(part)[_HOOK] = _Loop(part)
    loop = vars(part)[_HOOK]
    loop.choice = asked.over(loop.choice)
    return is_new


def restore(part: Any) -> bool:
    if is_ours := isinstance(vars(part).get(_HOOK), _Loop):
        del vars(part)[_HOOK]
    return is_ours


# These can run on cuDNN too, and share their compiled kernels with torch.nn's layers.
_SHIPPED: dict[Cell, Cell] = {
    KerasCell("LSTMCell", "tanh", "sigmoid", True, ()): cells.LSTM(),
    KerasCell("GRUCell", "tanh", "sigmoid", True, ()): cells.GRU(),
    KerasCell("SimpleRNNCell", "tanh", "sigmoid", True, ()): cells.RNN("tanh"),
    KerasCell("SimpleRNNCell", "relu", "sigmoid", True, ()): cells.RNN("relu"),
}


def _cell_of(layer: Any) -> tuple[str, str, str, bool]:
    """The leading fields of the layer's `KerasCell`."""
    keras, cell = sys.modules["keras"], layer.cell
    call = function_of(cell.call)
    kind = next((name for name in GATES if call is getattr(keras.layers, name).call), None)
    if kind is None:
        raise CannotReplace(f"its {type(cell).__name__} is none of {', '.join(GATES)}")
    if getattr(layer, "use_cudnn", None) is True:
        raise CannotReplace("it has use_cudnn=True")
    if 1 in (cell.dropout, cell.recurrent_dropout):
        raise CannotReplace("it has a dropout rate of 1")
    has_gates = kind != "SimpleRNNCell"
    if has_gates and cell.recurrent_dropout and not hasattr(cell, "dropout_mask_count"):
        raise CannotReplace("this version of Keras applies recurrent_dropout in another way")
    gate = _name_of(cell.recurrent_activation) if has_gates else "sigmoid"
    return kind, _name_of(cell.activation), gate, bool(getattr(cell, "reset_after", True))


def _name_of(activation: object) -> str:
    name = getattr(activation, "__name__", type(activation).__name__)
    if name not in ACTIVATIONS or activation is not getattr(
        sys.modules["keras"].activations, name, None
    ):
        raise CannotReplace(
            f"its activation {name} is none of Keras's own {', '.join(sorted(ACTIVATIONS))}"
        )
    return name


class _Loop:
    """A layer's `inner_loop`. It reads the layer's options at every call, as Keras does."""

    def __init__(self, layer: Any) -> None:
        self.layer, self.choice = layer, AUTO
        self._reported: set[str] = set()

    @torch._disable_dynamo  # type: ignore[attr-defined]
    def __call__(self, sequences: Any, initial_state: Any, mask: Any, training: Any = False) -> Any:
        layer = self.layer
        # An exported graph must run without Recurra.
        if not (torch._C._get_tracing_state() or torch.compiler.is_exporting()):
            try:
                return _time_loop(layer, self.choice, sequences, initial_state, mask, training)
            except CannotReplace as reason:
                if str(reason) not in self._reported:
                    self._reported.add(str(reason))
                    logger.warning("%s runs on Keras's own loop, as %s", layer.name, reason)
        return getattr(type(layer), _HOOK)(layer, sequences, initial_state, mask, training)


def _time_loop(
    layer: Any, choice: Forced, x: Tensor, states: Sequence[Tensor], mask: Any, training: Any
) -> tuple[Tensor, Tensor, list[Tensor]]:
    """The last output, the outputs in the order in which their steps ran, and the final states."""
    cell, fields = layer.cell, _cell_of(layer)
    mask = mask[0] if isinstance(mask, list | tuple) else mask
    if x.dim() != 3 or (mask is not None and mask.shape not in (x.shape[:2], (*x.shape[:2], 1))):
        raise CannotReplace("its input is not (batch, steps, features) with one flag for each step")
    rows, steps = x.shape[:2]
    gates, dtype = GATES[fields[0]], states[0].dtype
    if x.is_meta:  # Keras infers shapes so at the start of `fit`, and its loop takes a second
        y = x.new_empty(rows, steps if layer.return_sequences else 1, cell.units, dtype=dtype)
        return y[:, -1], y, [y[:, -1] for _ in states]
    x = x.to(dtype)
    x, masks = _dropout(cell, gates, x, states[0]) if training else (x, {})
    x, lengths = x.transpose(0, 1), None
    if layer.go_backwards:
        x, mask = x.flip(0), None if mask is None else mask.flip(1)
    if mask is not None:  # a masked step changes nothing, so the others move up to close the gaps
        mask = torch.as_tensor(mask, device=x.device).reshape(rows, steps).T != 0
        x, lengths = _take(x, torch.argsort(~mask, dim=0, stable=True)), mask.sum(0)
    # A stateful layer overwrites its states before the backward pass reads them.
    hx = [(s.clone() if layer.stateful else s).expand(1, rows, cell.units) for s in states]
    ours = KerasCell(*fields, tuple((name, m.shape[-1]) for name, m in masks.items()))
    inputs = {name: each.expand(steps, rows, -1) for name, each in masks.items()}
    y, final = _run(ours, cell.units, choice, _weights(cell, gates, dtype), x, hx, lengths, inputs)
    if mask is not None:  # a masked step repeats the output before it, or gives zeros
        wanted = slice(None) if layer.return_sequences else slice(-1, None)
        done = mask.cumsum(0)[wanted]
        shown = mask[wanted] if layer.zero_output_for_mask else done > 0
        y = _take(y, (done - 1).clamp(min=0)).where(shown[..., None], 0)
    last = final[0] if mask is None else y[-1]
    return last, y.transpose(0, 1) if layer.return_sequences else last[:, None], final


def _take(sequence: Tensor, steps: Tensor) -> Tensor:
    """`sequence[steps[t, row], row]`, as a copy of whole vectors."""
    rows = sequence.shape[1]
    places = steps * rows + torch.arange(rows, device=steps.device)
    return (
        sequence.flatten(0, 1)
        .index_select(0, places.flatten())
        .view(*steps.shape, sequence.shape[2])
    )


def _dropout(
    cell: Any, gates: Sequence[int], x: Tensor, h: Tensor
) -> tuple[Tensor, dict[str, Tensor]]:
    """The input, and the masks that the cell has to apply itself. Keras has drawn them all."""
    masks = {}
    if cell.dropout:
        if isinstance(drawn := cell.get_dropout_mask(x[:, 0]), Tensor):
            x = x * drawn[:, None].to(x.dtype)
        else:
            masks["ih"] = torch.cat([drawn[k] for k in gates], -1).to(x.dtype)
    if cell.recurrent_dropout:
        drawn = cell.get_recurrent_dropout_mask(h)
        each = [drawn] if isinstance(drawn, Tensor) else drawn
        masks["hh"] = torch.cat([each[k] for k in gates], -1).to(x.dtype)
    return x, masks


def _weights(cell: Any, gates: Sequence[int], dtype: torch.dtype) -> dict[str, Tensor]:
    """The cell's weights as PyTorch has them, with gradients that flow back to Keras's."""

    def converted(variable: Any) -> Tensor:
        weight: Tensor = variable.value.to(dtype)
        if list(gates) == sorted(gates):
            return weight
        blocks = weight.chunk(len(gates), -1)
        return torch.cat([blocks[k] for k in gates], -1)

    weights = {"weight_ih_l0": converted(cell.kernel).T}
    weights["weight_hh_l0"] = converted(cell.recurrent_kernel).T
    if cell.use_bias:
        bias = converted(cell.bias)
        pair = bias.unbind() if bias.dim() == 2 else (bias, torch.zeros_like(bias))
        weights["bias_ih_l0"], weights["bias_hh_l0"] = pair
    return weights


@functools.lru_cache(maxsize=1024)
def _described(
    cell: KerasCell, input_size: int, units: int, bias: bool, choice: Forced
) -> tuple[str, tuple[str, ...]]:
    spec = Spec(_SHIPPED.get(cell, cell), input_size, units, bias="both" if bias else "none")
    return describe(spec, choice), weight_names(spec)


def _run(
    cell: KerasCell,
    units: int,
    choice: Forced,
    weights: Mapping[str, Tensor],
    x: Tensor,
    hx: Sequence[Tensor],
    lengths: Tensor | None,
    inputs: Mapping[str, Tensor],
) -> tuple[Tensor, list[Tensor]]:
    """One time-major layer, on weights that no module holds."""
    width = weights["weight_ih_l0"].shape[1]
    description, names = _described(cell, width, units, len(weights) > 2, choice)
    ordered = [weights[name] for name in names]
    training = torch.is_grad_enabled()  # without it, cuDNN has no backward pass
    layer = description, len(cell.states), ordered, training, False
    y, final = arguments.call(*layer, x, hx, lengths, None, inputs)
    return y, [state.squeeze(0) for state in (final if isinstance(final, tuple) else [final])]
