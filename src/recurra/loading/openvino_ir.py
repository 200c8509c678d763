"""An OpenVINO IR's recurrent nodes, found and computed by OpenVINO's own reader."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import openvino

from recurra import ops
from recurra.base.checks import Weights
from recurra.base.limits import require_memory
from recurra.loading.axis_tracking import KINDS, Move, moves_of
from recurra.loading.stacks import MODEL_INPUT, Layer
from recurra.stack.schedule import Array
from recurra.stack.spec import Spec

_RECURRENT = {c + form for c in ("RNN", "GRU", "LSTM", "AUGRU") for form in ("Cell", "Sequence")}
_PASSED = {*KINDS, "Convert", "Identity"}
_COPYING = {*_PASSED, "Broadcast", "Tile", "Slice", "StridedSlice", "Split", "Gather"}


@contextlib.contextmanager
def opened(path: str) -> Iterator[list[Layer]]:
    weights = Path(path).with_suffix(".bin")
    try:
        model = openvino.Core().read_model(path)
    except RuntimeError as error:
        absent = "" if weights.exists() else f" (its weights should be in {weights})"
        raise ValueError(f"OpenVINO cannot read it{absent}: {_reason(error)}") from None
    yield list(_Scope(model).layers())


class _Scope:
    """A model, or the body of an If, Loop or TensorIterator with its inputs' descriptions."""

    def __init__(
        self, model: Any, outer: "_Scope | None" = None, holder: Any = None, inputs: Any = ()
    ) -> None:
        self.model, self.outer = model, outer
        self.place: str = f"{outer.place}{holder.get_friendly_name()}/" if outer else ""
        self.slices = [each for each in inputs if hasattr(each, "stride")]
        self.handed = {
            model.get_parameters()[each.body_parameter_index].output(0): holder.input_value(
                each.input_index
            )
            for each in inputs
            if isinstance(each, openvino.op.util.InvariantInputDescription)
        }

    def layers(self) -> Iterator[Layer]:
        for node in self.model.get_ordered_ops():
            if (kind := node.get_type_name()) in _RECURRENT:
                yield self._layer(node)
            elif kind in ("Loop", "TensorIterator"):
                inputs = node.get_input_descriptions()
                yield from _Scope(node.get_function(), self, node, inputs).layers()
            elif kind == "If":
                for k in range(2):
                    inputs = node.get_input_descriptions(k)
                    yield from _Scope(node.get_function(k), self, node, inputs).layers()

    def _layer(self, node: Any) -> Layer:
        passed, origin = _upstream(node.input_value(0), _PASSED)
        is_sequence = node.get_type_name().endswith("Sequence")
        is_input = is_sequence and not self.outer and _kind(origin) == "Parameter"
        states = node.input_values()[1 : 3 if "LSTM" in node.get_type_name() else 2]
        return Layer(
            name=self.place + node.get_friendly_name(),
            key=node.output(0),
            describe=lambda: self._described(node),
            y_axes="ndtv" if is_sequence else "nv",  # cells never stack: one may follow itself
            origin=MODEL_INPUT if is_input else origin,
            ahead=self._moves(passed[::-1]),
            behind=self._moves(_downstream(node)),
            has_own_state=lambda: any(map(self._is_set, states)),
        )

    def _described(self, node: Any) -> tuple[Spec, Weights]:
        opset = node.get_type_info().version_id.removeprefix("opset")
        found = ops.find("openvino", node.get_type_name(), int(opset) if opset.isdigit() else None)
        operator, arrays = found.node(**node.get_attributes()), {}
        for port, value in zip(operator.inputs, node.input_values(), strict=False):
            if port.role == "weight":
                arrays[port.name] = self._constant(value)
                if arrays[port.name] is None:
                    raise ValueError(f"its weight {port.name} is not a constant")
        spec, weights = operator.describe(arrays)
        if self.slices and node.get_type_name().endswith("Cell"):  # the loop makes it a sequence
            direction = "reverse" if self.slices[0].stride < 0 else "forward"
            layout = "batch_major" if self.slices[0].axis == 1 else "time_major"
            spec = replace(spec, direction=direction, layout=layout)
        return spec, weights

    def _moves(self, nodes: list[Any]) -> list[Move]:
        moves = []
        for node in (node for node in nodes if node.get_type_name() in KINDS):
            given = [self._constant(value) for value in node.input_values()[1:]] or [np.empty(0)]
            argument = None if given[0] is None else tuple(map(int, given[0].ravel()))
            keeps_axes = node.get_attributes().get("keep_dims", True)
            moves += moves_of(node.get_type_name(), argument, keeps_axes)
        return moves

    def _is_set(self, state: Any) -> bool:
        array = self._constant(_upstream(state, _COPYING)[1])
        return array is not None and bool(array.any())

    def _constant(self, value: Any) -> Array | None:
        """Any 16-bit floats come back as float32."""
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


def _upstream(value: Any, through: set[str]) -> tuple[list[Any], Any]:
    """The nodes of given types that a value came through, and the value before them."""
    passed = []
    while _kind(value) in through:
        passed.append(value.get_node())
        value = passed[-1].input_value(0)
    return passed, value


def _downstream(node: Any) -> list[Any]:
    passed: list[Any] = []
    while True:
        users = [port.get_node() for port in node.output(0).get_target_inputs()]
        users = [user for user in users if user.get_type_name() != "ShapeOf"]
        if len(users) != 1 or users[0].get_type_name() not in _PASSED:
            return passed
        passed.append(node := users[0])


def _reason(error: RuntimeError) -> str:
    """Without the lines that only name places in OpenVINO's source."""
    lines = [line for line in str(error).splitlines() if line and " src/" not in line]
    return " ".join(lines) or str(error)
