"""A recurrent node that Recurra takes: the node that stands in for it, and its kernel."""

from __future__ import annotations

import ctypes
import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from onnxruntime import GraphOptimizationLevel

from recurra.backends.cpu.native_program import NativeProgram
from recurra.backends.cpu.runtime.process import runtime
from recurra.base.checks import HALVES
from recurra.base.system.portable import address_of
from recurra.graph.step import Y
from recurra.graph.trace import X
from recurra.loading.onnx import constants, quantized, schema
from recurra.loading.onnx.graphs import OnnxNode
from recurra.onnx.runtime import compute, rewriting
from recurra.onnx.runtime.rewriting import OPERATORS, STATES
from recurra.stack import schedule, weight_dtypes
from recurra.stack.schedule import Array, Schedule, final_port, initial_port
from recurra.stack.spec import Spec

_DATA = ("X", "sequence_lens", *STATES)
_REARRANGEMENTS = ("Squeeze", "Unsqueeze", "Transpose", "Reshape", "Identity")
_MOST_REARRANGEMENTS = 8
_tickets = itertools.count(1)


class Replacement:
    """Raises ValueError or TypeError, with the reason, for a node that must stay as it is."""

    def __init__(
        self, node: OnnxNode, threads: int, weight_dtype: str | None, options: Any
    ) -> None:
        """`options` are the caller's own `SessionOptions`, or None."""
        self.node, self._threads, self._weight_dtype = node, threads, weight_dtype
        self.ticket = next(_tickets)  # by which the node that stands in finds its way back here
        self.spec: Spec | None = None  # once ONNX Runtime has asked for the kernel
        self.failure = ""  # why there is no kernel
        self.refuses_precision = False  # the cause is the `weight_dtype` that was asked for
        self.memory: list[Any] = []  # all that the kernel points to
        self._quantized = node.op_type == quantized.OP_TYPE
        hidden_size = node.operator["hidden_size"] or 0
        if self._quantized and (reason := quantized.obstacle(hidden_size, weight_dtype)):
            raise ValueError(reason)
        self._inputs, _ = node.named_inputs(), node.named_outputs()
        self._weights = [port for port in self._inputs if port not in _DATA]
        self._may_be_overridden = options is not None  # they do not tell of add_initializer
        self._ingredients: list[str] = []  # further inputs, whose values ONNX Runtime may know
        for port in self._weights:
            try:
                steps = constants.recipe(node.graph, self._inputs[port]).nodes
            except constants.NotConstant as error:
                raise ValueError(f"its {port} is not constant: it {error}") from None
            if self._may_be_overridden and not _are_folded(steps, options):
                self._ingredients += (name for step in steps for name in step.inputs if name)
        type = constants.element_type(node.graph, self._inputs["W"])
        self._dtype = "float32" if self._quantized else schema.DTYPES.get(type, "")
        self.compute_dtype = "float32" if self._dtype in HALVES else self._dtype
        if self.compute_dtype not in OPERATORS:
            raise ValueError(f"its W has the ONNX type {type}")

    def stand_in(self) -> bytes:
        dtypes = self._dtype, self.compute_dtype
        return rewriting.stand_in(self.node, self.ticket, *dtypes, self._ingredients)

    def output_shapes(self, x: Sequence[int | str]) -> list[list[int | str]]:
        """The outputs' shapes. Unknown sizes get names, or they would be taken for -1."""
        unknown = functools.partial(rewriting.private_name, self.ticket)
        sizes = x[:2] if len(x) == 3 else ("", "")
        leading = [unknown(axis) if size == "" else size for axis, size in enumerate(sizes)]
        shapes = self.node.operator.infer_shapes({"X": (*leading, None)}).values()
        return [[unknown("H") if size is None else size for size in shape] for shape in shapes]

    def kernel(self, folded: Callable[[int], Array | None], api: int) -> int:
        """The address of a `compute.NodeKernel`. `folded(k)` is input k, if it is known."""
        places = {port: k for k, port in enumerate(self._inputs)}
        wanted = {self._inputs[port]: places[port] for port in self._weights}
        wanted |= {name: k for k, name in enumerate(self._ingredients, len(places))}
        known = {name: array for name, k in wanted.items() if (array := folded(k)) is not None}
        arrays = {port: self._weight(port, known) for port in self._weights}
        arrays = quantized.dequantized(arrays) if self._quantized else arrays
        spec, weights = self.node.operator.describe(arrays)
        spec = self._with_weight_dtype(spec, weights)
        layer = int(self._quantized or _follows_recurrent_node(self.node))
        program = NativeProgram(_schedule(spec, layer), weights, self._threads)
        states = [
            compute.StateSlots.encode(
                input=places.get(port, 0),
                initial_slot=program.slots[initial_port(state.name)],
                final_slot=program.slots[final_port(state.name)],
            )
            for port, state in zip(STATES, spec.states, strict=False)
        ]
        y_slots = np.array([program.slots[_y_port(k)] for k in range(spec.directions)], np.int64)
        self.spec = spec
        self.memory.append(program)
        kernel = compute.NodeKernel.encode(
            api=api,
            run_job=runtime().job_address,
            format=address_of(ctypes.pythonapi.PyOS_snprintf),
            program=program.address,
            element_type=schema.ELEMENT_TYPES[self.compute_dtype],
            itemsize=np.dtype(self.compute_dtype).itemsize,
            input_size=spec.input_size,
            hidden_size=spec.hidden_size,
            directions=spec.directions,
            batch_major=spec.layout == "batch_major",
            lengths_input=places.get("sequence_lens", 0),
            x_slot=program.slots[X],
            y_slots=self._keep(y_slots.tobytes()),
            state_count=len(states),
            states=self._keep(b"".join(states)),
        )
        return self._keep(kernel)

    def _weight(self, port: str, known: Mapping[str, Array]) -> Array:
        """The value that ONNX Runtime would use, computed from the constants that it holds."""
        graph, name = self.node.graph, self._inputs[port]
        if name in known:
            return known[name]
        if self._may_be_overridden and constants.recipe(graph, name, known=known).initializers:
            raise ValueError(
                f"its {port} is computed at run time from initializers that the session's "
                "options may replace"
            )
        return constants.value(graph, name, known)

    def _with_weight_dtype(self, spec: Spec, weights: dict[str, Array]) -> Spec:
        """The `weight_dtype` that was asked for; a 16-bit or int8 node keeps its own otherwise."""
        if spec.dtype != self._dtype:
            raise TypeError(f"its W is {spec.dtype}, but seemed to be {self._dtype}")
        asked = None if self._quantized else self._weight_dtype
        own = "int8" if self._quantized else self._dtype if self._dtype in HALVES else None
        try:
            spec = dataclasses.replace(spec, weight_dtype=asked or own)
            weight_dtypes.check(spec, weights)
        except ValueError:
            self.refuses_precision = bool(asked)
            raise
        return spec

    def _keep(self, record: bytes) -> int:
        self.memory.append(array := np.frombuffer(record, np.uint64))
        return array.ctypes.data


def _are_folded(nodes: Sequence[OnnxNode], options: Any) -> bool:
    """Whether ONNX Runtime is expected to compute these nodes once, as it makes the session."""
    is_optimised = options.graph_optimization_level != GraphOptimizationLevel.ORT_DISABLE_ALL
    return is_optimised and all(node.op_type != "DequantizeLinear" for node in nodes)


def _follows_recurrent_node(node: OnnxNode) -> bool:
    """Whether X is the output of one, rearranged."""
    for _ in range(_MOST_REARRANGEMENTS):
        if not (source := node.graph.producers.get([*node.inputs, ""][0])):
            return False
        if source.op_type not in _REARRANGEMENTS:
            return source.is_recurrent
        node = source
    return False


def _y_port(direction: int) -> str:
    return f"{Y}:{direction}"


@functools.lru_cache(maxsize=64)
def _schedule(spec: Spec, layer: int) -> Schedule:
    """ONNX gives the directions an axis of their own, so here each has its own buffer.

    With int8 weights, only layer 0 keeps 16 bits for its input.
    """
    whole, passes = schedule.inference(spec), []
    for one in whole.passes:
        window = one.windows[Y]._replace(buffer=_y_port(one.index), offset=0)
        passes.append(dataclasses.replace(one, layer=layer, windows={**one.windows, Y: window}))
    return dataclasses.replace(whole, passes=tuple(passes))
