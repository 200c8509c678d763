"""The `onnx.backend` interface, for models of RNN, GRU and LSTM nodes and constants."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend.base import BackendRep, namedtupledict

from recurra.loading.onnx import constants
from recurra.loading.onnx.graphs import OnnxGraph, OnnxModel, OnnxNode, Source
from recurra.stack.schedule import Array

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]
Inputs = Mapping[str, Any] | Sequence[Any] | Array


def supports_device(device: str) -> bool:
    return device.partition(":")[0] == "CPU"


def is_compatible(model: onnx.ModelProto | Source, device: str = "CPU", **kwargs: Any) -> bool:
    _refuse_options(kwargs)
    return supports_device(device) and not _foreign_nodes(_read(model).graph)


def prepare(model: onnx.ModelProto | Source, device: str = "CPU", **kwargs: Any) -> PreparedModel:
    """Compiles a model. Constant weights are packed now, and the others in each run."""
    _refuse_options(kwargs)
    if not supports_device(device):
        raise ValueError(f"device must be 'CPU', got {device!r}")
    graph = _read(model).graph
    if foreign := _foreign_nodes(graph):
        raise ValueError(
            f"this back end runs only RNN, GRU and LSTM, not the {foreign[0].op_type} node "
            f"{foreign[0].label!r}; recurra.onnx.InferenceSession runs whole models"
        )
    return PreparedModel(graph)


def run_model(
    model: onnx.ModelProto | Source, inputs: Inputs, device: str = "CPU", **kwargs: Any
) -> tuple[Array, ...]:
    return prepare(model, device, **kwargs).run(inputs)


def run_node(
    node: onnx.NodeProto,
    inputs: Inputs,
    device: str = "CPU",
    outputs_info: Any = None,
    **kwargs: Any,
) -> tuple[Array, ...]:
    """`inputs` has an array for each input that the node names. Takes `opset_version=`."""
    named, results = (
        [onnx.helper.make_empty_tensor_value_info(name) for name in names if name]
        for names in (node.input, node.output)
    )
    version = kwargs.pop("opset_version", onnx.defs.onnx_opset_version())
    opset = onnx.helper.make_opsetid("", version)
    graph = onnx.helper.make_graph([node], "node", named, results)
    return run_model(onnx.helper.make_model(graph, opset_imports=[opset]), inputs, device, **kwargs)


class PreparedModel(BackendRep):
    def __init__(self, graph: OnnxGraph) -> None:
        nodes = [node for node in graph.nodes if node.is_recurrent]
        self._inputs, self._outputs = graph.inputs, graph.outputs
        self._required = [name for name in graph.inputs if name not in graph.initializers]
        made = {"", *self._required, *(name for node in nodes for name in node.outputs)}
        used = {*graph.outputs, *(name for node in nodes for name in node.inputs)}
        self._constants = {name: constants.value(graph, name) for name in used - made}
        self._nodes = [_PreparedNode(node, self._constants) for node in nodes]
        self._result = namedtupledict("Outputs", self._outputs)

    def run(self, inputs: Inputs, **kwargs: Any) -> tuple[Array, ...]:
        """`inputs` go by name, or in the order of the model's. So do the results."""
        _refuse_options(kwargs)
        if not isinstance(inputs, Mapping):
            given = [inputs] if isinstance(inputs, np.ndarray) else list(inputs)
            names = self._inputs if len(given) == len(self._inputs) else self._required
            if len(given) != len(names):
                raise ValueError(f"got {len(given)} inputs; expected {len(names)}: {names}")
            inputs = dict(zip(names, given, strict=True))
        if unknown := [name for name in inputs if name not in self._inputs]:
            raise ValueError(f"the model has no inputs {unknown}; it has {self._inputs}")
        if missing := [name for name in self._required if name not in inputs]:
            raise ValueError(f"the inputs {missing} are missing")
        values = self._constants | dict(inputs)
        for node in self._nodes:
            values |= node.run(values)
        return self._result(*(values[name] for name in self._outputs))


class _PreparedNode:
    def __init__(self, node: OnnxNode, known: Mapping[str, Array]) -> None:
        self._operator = operator = node.operator
        self._inputs, self._outputs = node.named_inputs(), node.named_outputs()
        ports = [p.name for p in operator.inputs if p.role == "weight" and p.name in self._inputs]
        self._weights = {port: known.get(self._inputs[port]) for port in ports}
        fixed = all(array is not None for array in self._weights.values())
        self._prepared = operator.prepare(self._weights) if fixed else None

    def run(self, values: Mapping[str, Any]) -> dict[str, Array]:
        if late := [name for name in self._inputs.values() if name not in values]:
            raise ValueError(f"the nodes are out of order: {late} are used before they are made")
        tensors = {port: values[name] for port, name in self._inputs.items()}
        if self._prepared and all(tensors[p] is array for p, array in self._weights.items()):
            data = {port: array for port, array in tensors.items() if port not in self._weights}
            results = self._prepared.run(data)
        else:
            results = self._operator.run(tensors)
        return {name: results[port] for port, name in self._outputs.items()}


def _refuse_options(options: Mapping[str, Any]) -> None:
    """Refuses any option but the tolerances that ONNX's test runner passes along."""
    if unknown := [name for name in options if name not in ("rtol", "atol")]:
        raise TypeError(
            f"this back end has no option {unknown[0]!r}; see recurra.onnx.InferenceSession"
        )


def _read(model: onnx.ModelProto | Source) -> OnnxModel:
    return OnnxModel(model.SerializeToString() if isinstance(model, onnx.ModelProto) else model)


def _foreign_nodes(graph: OnnxGraph) -> list[OnnxNode]:
    """The nodes that this back end cannot run: neither recurrent nor constant."""
    varying, foreign = {name for name in graph.inputs if graph.can_be_fed(name)}, []
    for node in graph.nodes:
        ours = node.is_recurrent and not node.domain
        if not ours and (node.is_recurrent or node.subgraphs or varying & {*node.inputs}):
            foreign.append(node)
        if ours or varying & {*node.inputs}:
            varying.update(filter(None, node.outputs))
    return foreign
