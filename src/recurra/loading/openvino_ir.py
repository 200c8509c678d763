"""Reads an OpenVINO IR, through OpenVINO, into the graph form that `recurra.load` works on."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import openvino
from openvino.op import util

from recurra import ops
from recurra.base.checks import Weights
from recurra.base.limits import require_memory
from recurra.loading.dataflow import RESHAPES, Dataflow, Edge, RecurrentNode, Vertex, traced_back
from recurra.stack.schedule import Array
from recurra.stack.spec import Spec

_RECURRENT = {c + form for c in ("RNN", "GRU", "LSTM", "AUGRU") for form in ("Cell", "Sequence")}
_ONNX_NAMES = {
    "Broadcast": "Expand",
    "Convert": "Cast",
    "ConvertLike": "CastLike",
    "Multiply": "Mul",
    "ShapeOf": "Shape",
    "VariadicSplit": "Split",
}
_FLOATS = {"f16": "float16", "bf16": "bfloat16", "f32": "float32", "f64": "float64"}


@contextlib.contextmanager
def opened(path: str) -> Iterator[Dataflow]:
    weights = Path(path).with_suffix(".bin")
    try:
        model = openvino.Core().read_model(path)
    except RuntimeError as error:
        absent = "" if weights.exists() else f" (its weights should be in {weights})"
        raise ValueError(f"OpenVINO cannot read it{absent}: {_reason(error)}") from None
    _Scope(model, dataflow := Dataflow())
    yield dataflow


class _Scope:
    """Adds a model to a `Dataflow`, or the body of an If, Loop or TensorIterator (its holder)."""

    def __init__(
        self,
        model: Any,
        dataflow: Dataflow,
        outer: "_Scope | None" = None,
        holder: Any = None,
        branch: tuple[int, ...] = (),
    ) -> None:
        self.model, self.dataflow, self.outer = model, dataflow, outer
        self.place: str = f"{outer.place}{holder.get_friendly_name()}/" if outer else ""
        self.edges: dict[Any, Edge] = {}
        self.handed: dict[Any, Any] = {}  # the outer value of each parameter that never changes
        self.slices: dict[Edge, Any] = {}  # the description of each parameter that is one step
        self.collected: dict[Edge, Any] = {}  # and of each result whose steps are joined
        if outer:
            self._connect(outer, holder, branch)
        nodes = [(node, self._add(node)) for node in model.get_ordered_ops()]
        for node, vertex in nodes:
            if vertex.op_type in _RECURRENT:
                dataflow.recurrent.append(self._recurrent(node, vertex))
            elif vertex.op_type in ("Loop", "TensorIterator"):
                _Scope(node.get_function(), dataflow, self, node)
            elif vertex.op_type == "If":
                for k in range(2):
                    _Scope(node.get_function(k), dataflow, self, node, (k,))

    def edge(self, value: Any) -> Edge:
        if value not in self.edges:
            shape, declared = value.get_partial_shape(), None
            if shape.rank.is_static:
                declared = [size.get_length() if size.is_static else None for size in shape]
            self.edges[value] = Edge(cache(partial(self._constant, value)), declared)
        return self.edges[value]

    def _connect(self, outer: "_Scope", holder: Any, branch: tuple[int, ...]) -> None:
        results = [result.input_value(0) for result in self.model.get_results()]
        for each in holder.get_input_descriptions(*branch):
            parameter = self.model.get_parameters()[each.body_parameter_index].output(0)
            given = holder.input_value(each.input_index)
            if isinstance(each, util.InvariantInputDescription):
                self.handed[parameter], self.edges[parameter] = given, outer.edge(given)
                continue
            (edge := self.edge(parameter)).copies.append(outer.edge(given))
            if isinstance(each, util.MergedInputDescription):
                edge.copies.append(self.edge(results[each.body_value_index]))
            else:
                self.slices[edge] = each
        for each in holder.get_output_descriptions(*branch):
            result = self.edge(results[each.body_value_index])
            outer.edge(holder.output(each.output_index)).copies.append(result)
            if isinstance(each, util.ConcatOutputDescription):
                self.collected[_unshaped(result)] = each

    def _add(self, node: Any) -> Vertex:
        op_type = node.get_type_name()
        inputs: list[Edge | None] = [*map(self.edge, node.input_values())]
        outputs, attributes = [*map(self.edge, node.outputs())], {}
        match op_type:
            case "Parameter":
                outputs.pop().is_input |= not self.outer
            case "Result":
                self.edge(node.input_value(0)).is_output |= not self.outer
                inputs, outputs = [], []
            case "ReadValue":  # a state that is kept from call to call, as a stream keeps it
                outputs[0].copies += filter(None, inputs)
                outputs[0].is_input, inputs, outputs = not inputs, [], []
            case "Assign":
                outputs = []
            case "Convert":
                attributes = {"dtype": _FLOATS.get(node.get_element_type().get_type_name(), "")}
            case "ReduceSum":
                attributes = {"keepdims": node.get_attributes()["keep_dims"]}
            case "Slice":  # ONNX has the axes before the steps
                inputs[3:] = [*inputs[4:], None][0], inputs[3]
        vertex = Vertex(_ONNX_NAMES.get(op_type, op_type), op_type, inputs, outputs, attributes)
        self.dataflow.vertices.append(vertex)
        return vertex

    def _recurrent(self, node: Any, vertex: Vertex) -> RecurrentNode:
        count, attributes = 2 if "LSTM" in vertex.op_type else 1, node.get_attributes()
        x = self.edge(node.input_value(0))
        is_sequence = vertex.op_type.endswith("Sequence")
        found = RecurrentNode(
            name=self.place + node.get_friendly_name(),
            vertex=vertex,
            describe=partial(self._described, node),
            x=x if is_sequence else None,
            x_axes="ntv",
            y_axes="ndtv" if is_sequence else "",
            directions=2 if attributes.get("direction") == "bidirectional" else 1,
            hidden_size=attributes.get("hidden_size"),
            states=vertex.inputs[1 : 1 + count],
            final_states=vertex.outputs[-count:],
            lengths=vertex.input(1 + count) if is_sequence else None,
        )
        return self._looped(node, found, _unshaped(x)) if self.slices and not is_sequence else found

    def _looped(self, node: Any, cell: RecurrentNode, x: Edge) -> RecurrentNode:
        """A cell in a loop over a sequence takes the loop's direction and time axis."""
        steps = self.slices.get(x) or next(iter(self.slices.values()))
        is_reverse, is_batch_major = steps.stride < 0, steps.axis == 1
        span = (-1, 0, -1) if is_reverse else (0, -1, 1)
        ends = [steps, *filter(None, [self.collected.get(cell.final_states[0])])]
        is_plain = all(
            (one.start, one.end, one.stride, one.part_size, one.axis) == (*span, 1, steps.axis)
            for one in ends
        ) and all(
            state and final in map(_unshaped, _unshaped(state).copies)
            for state, final in zip(cell.states, cell.final_states, strict=True)
        )
        options: dict[str, Any] = {
            "direction": "reverse" if is_reverse else "forward",
            "layout": "batch_major" if is_batch_major else "time_major",
        }
        caveat = "lies in a loop that does more than carry its state over each step of a sequence"
        return replace(
            cell,
            describe=partial(self._described, node, **options),
            x=x.copies[0] if x in self.slices else None,
            x_axes="ntv" if is_batch_major else "tnv",
            caveats=[] if is_plain and steps.axis in (0, 1) else [caveat],
        )

    def _described(self, node: Any, **options: Any) -> tuple[Spec, Weights]:
        opset = node.get_type_info().version_id.removeprefix("opset")
        found = ops.find("openvino", node.get_type_name(), int(opset) if opset.isdigit() else None)
        operator, arrays = found.node(**node.get_attributes()), {}
        for port, value in zip(operator.inputs, node.input_values(), strict=False):
            if port.role == "weight":
                arrays[port.name] = self._constant(value)
                if arrays[port.name] is None:
                    raise ValueError(f"its weight {port.name} is not a constant")
        spec, weights = operator.describe(arrays)
        return replace(spec, **options), weights

    def _constant(self, value: Any) -> Array | None:
        """The value, if it follows from constants alone. 16-bit floats come back as float32."""
        sources = _sources(value)
        if not all(source in self.handed for source in sources):
            return None
        known = [self.outer._constant(self.handed[s]) for s in sources if self.outer]
        if any(array is None for array in known):
            return None
        if value.get_element_type() in (openvino.Type.f16, openvino.Type.bf16):
            value = openvino.opset13.convert(value, "f32").output(0)
        if value.get_partial_shape().is_static:
            require_memory("a constant", 8 * int(np.prod(list(value.get_shape()), dtype=object)))
        try:
            body = openvino.Model([value], [source.get_node() for source in sources])
            given = [
                openvino.Tensor(np.array(array, source.get_element_type().to_dtype()))
                for source, array in zip(sources, known, strict=True)
            ]
            results = [openvino.Tensor(value.get_element_type(), [0])]
            return np.array(results[0].data) if body.evaluate(results, given) else None
        except RuntimeError as error:
            raise ValueError(f"OpenVINO cannot compute a constant: {_reason(error)}") from None


def _kind(value: Any) -> str:
    return str(value.get_node().get_type_name())


def _sources(value: Any) -> list[Any]:
    """The inputs and variables that a value depends on."""
    seen, pending = {value: None}, [value]
    while pending:
        fresh = [one for one in pending.pop().get_node().input_values() if one not in seen]
        seen |= dict.fromkeys(fresh)
        pending += fresh
    return [one for one in seen if _kind(one) in ("Parameter", "ReadValue")]


def _unshaped(edge: Edge) -> Edge:
    return traced_back(edge, lambda vertex: vertex.kind in RESHAPES)[0]


def _reason(error: RuntimeError) -> str:
    """Without the lines that only name places in OpenVINO's source."""
    lines = [line for line in str(error).splitlines() if line and " src/" not in line]
    return " ".join(lines) or str(error)
