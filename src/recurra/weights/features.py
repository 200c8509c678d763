"""Features that not every system has, and the check that a system has those of a spec."""

from collections.abc import Iterator
from dataclasses import fields, replace
from typing import Any

from recurra.cells import AUGRU, GRU, LSTM, RNN, Activation
from recurra.cells.activations import as_activation
from recurra.graph.cell import Cell
from recurra.stack.spec import Spec, traced_cells
from recurra.weights.layout import Kind, WeightLayout

FEATURES = {
    "reset_after": "GRU that resets after the recurrent product (reset='after')",
    "reset_before": "GRU that resets before the recurrent product (reset='before')",
    "attention": "AUGRU",
    "reverse_attention": "AUGRU that runs in reverse",
    "peepholes": "peepholes",
    "projection": "projection (proj_size)",
    "wide_projection": "projection that is as wide as the hidden size, or wider",
    "forget_from_input": "forget gate that follows the input gate (coupling='forget_from_input')",
    "input_from_forget": "input gate that follows the forget gate (coupling='input_from_forget')",
    "forget_bias": "forget_bias apart from its other biases (exported ones include it)",
    "gate_activation": "choice of gate_activation",
    "candidate_activation": "choice of candidate_activation",
    "output_activation": "output_activation that differs from the candidate_activation",
    "gate_clip": "gate_clip",
    "uneven_gate_clip": "gate_clip other than from -c to c, with c above 0",
    "read_cell_clip": "clip of the cell state as it is read (read_cell_clip)",
    "stored_cell_clip": "clip of the cell state as it is stored (stored_cell_clip)",
    "proj_clip": "proj_clip",
    "uneven_state_clip": "stored_cell_clip or proj_clip other than from -c to c, with c above 0",
    "skip": "layer without input weights (input_mode='skip')",
    "reverse": "reverse direction on its own",
    "sum": "sum of the two directions (merge='sum')",
    "merge_at_end": "directions that are joined only after the last layer (merge_at='end')",
    "merge_at_end_widths": "merge_at='end' with an input that is not as wide as a layer's output",
    "reverse_activations": "activations that differ between the directions",
    "reverse_cell": "directions that differ in more than their activations",
    "zoneout": "zoneout",
}


def cells_of(spec: Spec) -> tuple[Cell, ...]:
    """Each direction's cell."""
    cells = [one.shipped or one.cell for one in traced_cells(spec)]
    return (cells[0], cells[-1])[: spec.directions]


def kind_of(cell: Cell) -> Kind:
    if isinstance(cell, GRU | AUGRU):
        return "lbr" if cell.reset == "after" else "gru"
    return "lstm" if isinstance(cell, LSTM) else "rnn"


def activations_of(cell: Any) -> dict[str, Activation]:
    """A cell's activations by option name: gates, then candidate, then output."""
    names = [field.name for field in fields(cell) if field.name.endswith("activation")]
    return {name: as_activation(getattr(cell, name)) for name in names}


def one_input_width(spec: Spec) -> bool:
    """Whether all layers of a stack of one direction would read the same width."""
    return spec.num_layers == 1 or spec.input_size == spec.state_sizes[0]


def require_same_maths(layout: WeightLayout, spec: Spec) -> None:
    cells = cells_of(spec)
    for one in traced_cells(spec):
        if type(one.shipped) not in (RNN, LSTM, GRU, AUGRU):
            raise ValueError(f"{layout.title} cannot keep this net's maths: it has no {one.cell!r}")
    used = [*_of_stack(spec), *(name for cell in cells for name in _of_cell(cell, spec))]
    lacks = [FEATURES[name] for name in used if name not in layout.features]
    if layout.activations is not None:
        names = [one.name for cell in cells for one in activations_of(cell).values()]
        known = (*layout.activations, *([] if isinstance(spec.cell, RNN) else ["sigmoid"]))
        lacks += [f"{name} activation here" for name in names if name not in known]
    if lacks:
        reasons = ", and no ".join(dict.fromkeys(lacks))
        raise ValueError(f"{layout.title} cannot keep this net's maths: it has no {reasons}")


def _of_stack(spec: Spec) -> Iterator[str]:
    at_end = spec.merge_at == "end" and spec.directions == 2 and spec.num_layers > 1
    rates = spec.zoneout if isinstance(spec.zoneout, tuple) else (spec.zoneout,)
    used = {
        "skip": spec.input_mode == "skip",
        "reverse": spec.direction == "reverse",
        "reverse_attention": isinstance(spec.cell, AUGRU) and spec.direction != "forward",
        "sum": spec.merge == "sum",
        "merge_at_end": at_end,
        "merge_at_end_widths": at_end and not one_input_width(spec),
        "zoneout": any(rates),
    }
    yield from filter(used.__getitem__, used)
    first: Any = cells_of(spec)[0]
    second: Any = cells_of(spec)[-1]
    if second != first:
        alike = type(second) is type(first) and replace(first, **activations_of(second)) == second
        yield "reverse_activations" if alike else "reverse_cell"


def _of_cell(cell: Any, spec: Spec) -> Iterator[str]:
    used = {"gate_clip": cell.gate_clip is not None, "uneven_gate_clip": _uneven(cell.gate_clip)}
    if not isinstance(cell, RNN):
        used["gate_activation"] = cell.gate_activation != "sigmoid"
        used["candidate_activation"] = cell.candidate_activation != "tanh"
    if isinstance(cell, GRU | AUGRU):
        used |= {f"reset_{cell.reset}": True, "attention": isinstance(cell, AUGRU)}
    if isinstance(cell, LSTM):
        used |= {
            "peepholes": cell.peepholes,
            "projection": cell.proj_size > 0,
            "wide_projection": cell.proj_size >= spec.hidden_size,
            cell.coupling: cell.coupling != "none",
            "forget_bias": cell.forget_bias != 0,
            "output_activation": cell.output_activation != cell.candidate_activation,
            "read_cell_clip": cell.read_cell_clip is not None,
            "stored_cell_clip": cell.stored_cell_clip is not None,
            "proj_clip": cell.proj_clip is not None,
            "uneven_state_clip": _uneven(cell.stored_cell_clip) or _uneven(cell.proj_clip),
        }
    yield from filter(used.__getitem__, used)


def _uneven(clip: Any) -> bool:
    return isinstance(clip, tuple)
