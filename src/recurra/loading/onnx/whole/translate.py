"""Walks an ONNX graph, and gives the `Frame` that computes it."""

from __future__ import annotations

import functools
import inspect
from collections import ChainMap
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from recurra.base.checks import Array
from recurra.graph.axes.frame import Argument, Frame, staged
from recurra.graph.axes.recurrence import Named
from recurra.graph.nodes import Shape
from recurra.graph.operations import Op
from recurra.loading.onnx import schema
from recurra.loading.onnx.graphs import OnnxGraph, OnnxNode
from recurra.loading.onnx.whole import (  # noqa: F401  # each fills its part of the table
    arithmetic,
    control,
    movement,
    products,
    recurrent,
    reductions,
    resize,
    windows,
)
from recurra.loading.onnx.whole.model import WholeModel
from recurra.loading.onnx.whole.table import OPERATORS, NodeCall
from recurra.loading.onnx.whole.tensor import (
    ELEMENT_WORK,
    NotCompilable,
    NotConstant,
    Tensor,
    Trace,
    check_size,
)
from recurra.loading.onnx.wire import Message

Scope = MutableMapping[str, Any]
_MOST_FIXED_ELEMENTS = 8  # of an integer input that may be fixed; enough for a shape
_FLAGS = {  # attributes for which runtimes differ on what any other value means
    *("allowzero", "ceil_mode", "count_include_pad", "exclusive", "fmod", "keepdims", "new_axis"),
    *("noop_with_empty_axes", "reverse", "select_last_index", "transA", "transB", "upper"),
}


class TensorType(NamedTuple):
    shape: Shape
    dtype: np.dtype[Any]


class Translation(NamedTuple):
    frame: Frame
    weights: dict[str, Array]
    work: int  # of a frame, in multiply-adds
    operators: int  # the nodes that ONNX Runtime would run in a frame, constants aside
    layer_work: int  # the part of the work that is in recurrent nodes of several steps
    branch_work: int  # the part that ONNX Runtime may skip, at an If on the data


class NeedsValues(NotCompilable):
    """The model would compile further if these integer inputs were fixed."""

    def __init__(self, message: str, names: Sequence[str]) -> None:
        super().__init__(message)
        self.names = names


def translated(
    model: WholeModel,
    inputs: Mapping[str, TensorType | Array],
    max_work: int,
    weight_dtype: str | None = None,
) -> Translation:
    """The model for inputs of the given types, or fixed at the given values."""
    walk, arguments = _Walk(Trace(weight_dtype), model, max_work), []
    trace, scope = walk.trace, ChainMap[str, Any]()
    for name, given in inputs.items():
        try:
            if not isinstance(given, TensorType):
                scope[name] = trace.constant(given)
                continue
            check_size(given.shape)
            if 0 in given.shape:
                raise ValueError("it is empty")
            buffer, scope[name] = trace.variable(Op.INPUT, *given)
        except ValueError as error:
            raise NotCompilable(f"the input {name!r}: {error}") from None
        arguments.append(Argument(name, buffer, given.shape, given.dtype.name))
        if given.dtype.kind in "biu" and scope[name].size <= _MOST_FIXED_ELEMENTS:
            trace.integer_inputs[buffer] = name
    with np.errstate(all="ignore"):
        values = walk.graph(model.graph, scope)
    results, outputs = [], []
    for name, y in zip(model.graph.outputs, values, strict=True):
        try:
            if not isinstance(y, Tensor) or not y.size:
                raise ValueError("it is empty, or a sequence")
            outputs.append(Named(trace.name(), trace.computed(y.value, y.dtype).value.node))
        except ValueError as error:
            raise NotCompilable(f"the output {name!r}: {error}") from None
        results.append(Argument(name, outputs[-1].name, y.shape, y.dtype.name))
        trace.work += ELEMENT_WORK * y.size
    stages = staged(outputs, list(dict.fromkeys(trace.guards)), trace.loops)
    used = {name for stage in stages for name in stage.recurrence.leaves}
    weights = {name: array for name, array in trace.weights.items() if name in used}
    frame = Frame(tuple(arguments), tuple(results), stages)
    return Translation(
        frame, weights, trace.work, trace.operators, trace.layer_work, trace.branch_work
    )


def specialised(
    model: WholeModel, feed: Mapping[str, Array], max_work: int, weight_dtype: str | None = None
) -> Translation:
    """The model for a feed's shapes. An integer input is fixed only if the structure needs it."""
    inputs: dict[str, TensorType | Array] = {
        name: TensorType(array.shape, array.dtype) if array.size else array
        for name, array in feed.items()
    }
    while True:
        try:
            return translated(model, inputs, max_work, weight_dtype)
        except NeedsValues as error:
            inputs |= {name: feed[name] for name in error.names}


_signature: Callable[[Any], inspect.Signature] = functools.cache(inspect.signature)


class _Walk:
    def __init__(self, trace: Trace, model: WholeModel, max_work: int) -> None:
        self.trace, self._model, self._max_work = trace, model, max_work

    def graph(self, graph: OnnxGraph, scope: Scope) -> list[Any]:
        for name, tensor in graph.initializers.items():
            if name not in graph.inputs or name not in scope:
                try:
                    scope[name] = self.trace.constant(self._model.array(tensor))
                except ValueError as error:
                    raise NotCompilable(f"the initializer {name!r}: {error}") from None
        for node in _in_order(graph):
            try:
                self._node(node, scope)
            except NotCompilable:
                raise
            except (ValueError, TypeError, LookupError, ArithmeticError, AttributeError) as error:
                message = f"{node.op_type} {graph.place + node.label!r}: {error}"
                if isinstance(error, NotConstant) and (
                    names := self.trace.integer_inputs_of(error.tensor)
                ):
                    raise NeedsValues(message, names) from None
                raise NotCompilable(message) from error
        if missing := [name for name in graph.outputs if name not in scope]:
            raise NotCompilable(f"nothing computes the output {missing[0]!r}")
        return [scope[name] for name in graph.outputs]

    def _node(self, node: OnnxNode, scope: Scope) -> None:
        if node.domain or not (function := OPERATORS.get(node.op_type)):
            raise ValueError("Recurra does not compile this operator")
        if missing := [name for name in node.inputs if name and name not in scope]:
            raise ValueError(f"nothing computes its input {missing[0]!r}")
        if node.op_type != "Constant":
            self.trace.count_node()
        parameters, options = _signature(function).parameters, self._attributes(node)
        if unknown := [
            name for name in options if name not in parameters and "attributes" not in parameters
        ]:
            raise ValueError(f"Recurra does not compile its attribute {unknown[0]!r}")
        if odd := sorted(name for name in _FLAGS & options.keys() if options[name] not in (0, 1)):
            raise ValueError(f"its attribute {odd[0]!r} is neither 0 nor 1")
        if "node" in parameters:
            run = functools.partial(self._subgraph, scope)
            options["node"] = NodeCall(node, self.trace, self._model.opset, run)
        given = function(*(scope[name] if name else None for name in node.inputs), **options)
        results = given if isinstance(given, tuple) else (given,)
        if any(node.outputs[len(results) :]):
            raise ValueError(f"Recurra does not compile its output {len(results) + 1}")
        scope.update(zip(node.outputs, results, strict=False))
        self.trace.operators += any(getattr(y, "constant", None) is None for y in results)
        if self.trace.work > self._max_work:
            raise NotCompilable(f"a call's work is over {self._max_work:,} multiply-adds")

    def _subgraph(self, outer: Scope, graph: OnnxGraph, inputs: Sequence[Any]) -> list[Any]:
        return self.graph(graph, ChainMap(dict(zip(graph.inputs, inputs, strict=True)), outer))

    def _attributes(self, node: OnnxNode) -> dict[str, Any]:
        graphs = {graph.message.parent: graph for graph in node.subgraphs}

        def value(given: Any) -> Any:
            if not isinstance(given, Message):
                return given
            tensors = given.messages(schema.AttributeField.TENSOR)
            return self._model.array(tensors[0]) if tensors else graphs.get(given)

        return {name: value(given) for name, given in node.attributes.items()}


def _reads(node: OnnxNode) -> list[str]:
    """Its inputs, and all that its subgraphs may take from outside."""
    inner = (name for g in node.subgraphs for one in g.nodes for name in _reads(one))
    return [*node.inputs, *inner, *(name for graph in node.subgraphs for name in graph.outputs)]


def _in_order(graph: OnnxGraph) -> list[OnnxNode]:
    """The nodes that the outputs need, each after its operands: a file need not be sorted."""
    done: dict[OnnxNode, None] = {}
    started, producers = set(), graph.producers
    pending = [producers[name] for name in reversed(graph.outputs) if name in producers]
    while pending:
        if (node := pending[-1]) in started:
            done[pending.pop()] = None
        else:
            started.add(node)
            sources = (producers.get(name) for name in reversed(_reads(node)))
            pending += (source for source in sources if source and source not in started)
    return list(done)
