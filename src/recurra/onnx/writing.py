"""A stack of RNN, GRU or LSTM layers as an ONNX model, with a stock node for each layer."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from recurra import __version__
from recurra.base.checks import check_type
from recurra.base.limits import checked_size
from recurra.net.net import Net
from recurra.ops.onnx import attributes_of
from recurra.stack.schedule import Array
from recurra.stack.spec import Spec, moved_to
from recurra.storage.atomic import FilePath, write_files
from recurra.weights import exported

OPSET = 14
MAX_BYTES = (1 << 31) - (1 << 20)  # a protocol buffer ends at 2 GiB


def save(
    net: Net,
    path: FilePath,
    *,
    steps: int | None = None,
    batch: int | None = None,
    lengths: bool = False,
    state: bool = False,
) -> None:
    """Writes a model from `x` to `y`, atomically. Steps and batch stay open unless they are given.

    `lengths` adds an int32 input of that name. `state` adds, for each layer k, the inputs `h_l<k>`
    and `c_l<k>`, each `[directions, batch, hidden]`, and the outputs `next_h_l<k>`, `next_c_l<k>`.
    """
    check_type("net", net, Net)
    for name, flag in ("lengths", lengths), ("state", state):
        if not isinstance(flag, bool):
            raise TypeError(
                f"{name} says whether the model takes it, so it must be True or False; "
                f"got {type(flag).__name__}"
            )
    built = model(net.spec, net.weights, steps=steps, batch=batch, lengths=lengths, state=state)
    write_files([(path, built.SerializeToString())])


def model(
    spec: Spec,
    weights: Mapping[str, Array],
    *,
    steps: int | None = None,
    batch: int | None = None,
    lengths: bool = False,
    state: bool = False,
) -> ModelProto:
    _check(spec, weights)
    plain = replace(spec, merge="concat", num_layers=1, weight_dtype=None, dropout=0)
    op_type, attributes = attributes_of(plain)
    time = "steps" if steps is None else checked_size("steps", steps, 1 << 62)
    rows = "batch" if batch is None else checked_size("batch", batch, 1 << 62)
    leading = [rows, time] if spec.layout == "batch_major" else [time, rows]
    graph = _Graph(spec)
    x = graph.time_major(graph.input("x", [*leading, spec.input_size]))
    if lengths:
        graph.inputs.append(helper.make_tensor_value_info("lengths", TensorProto.INT32, [rows]))
    state_shape = [spec.directions, rows, spec.hidden_size]
    finals: dict[str, str] = {}
    for k in range(spec.num_layers):
        own = graph.weights(k, _layer_weights(plain, spec, weights, k))
        carried = [f"{each.name}_l{k}" for each in spec.states if state]
        initial = [graph.input(name, state_shape) for name in carried]
        inputs = [x, own["W"], own["R"], own.get("B", ""), "lengths" if lengths else "", *initial]
        if "P" in own:
            inputs += [*[""] * (2 - len(initial)), own["P"]]
        y, *final = graph.node(op_type, inputs, 1 + len(carried), f"layer{k}", **attributes)
        finals |= dict(zip(carried, final, strict=True))
        x = graph.merged(y)
    graph.output(graph.time_major(x), "y", [*leading, spec.output_size])
    for name, value in finals.items():
        graph.output(value, f"next_{name}", state_shape)
    return helper.make_model_gen_version(
        helper.make_graph(graph.nodes, "recurra", graph.inputs, graph.outputs, graph.constants),
        opset_imports=[helper.make_opsetid("", OPSET)],
        producer_name="recurra",
        producer_version=__version__,
    )


def _check(spec: Spec, weights: Mapping[str, Array]) -> None:
    absent = {
        "layout='packed'": spec.layout == "packed",
        "fill": spec.fill != 0,
        "output_len": spec.output_len is not None,
        "merge_at='end'": spec.merge_at == "end" and spec.num_layers > 1,
    }
    if lacking := [name for name, is_used in absent.items() if is_used]:
        raise ValueError(f"ONNX's recurrent nodes have no {' and no '.join(lacking)}")
    if (size := sum(array.nbytes for array in weights.values())) > MAX_BYTES:
        raise ValueError(f"the weights take {size:,} bytes, and an ONNX file ends at 2 GiB")


def _layer_weights(plain: Spec, spec: Spec, weights: Mapping[str, Array], k: int) -> dict[str, Any]:
    layer = replace(plain, input_size=spec.output_size if k else spec.input_size)
    own = {name: weights[moved_to(k, name)] for name in layer.parameters}
    return dict(exported(layer, own, "onnx"))


class _Graph:
    """Builds the graph. Inputs and outputs have the spec's dtype, and nodes its compute dtype."""

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self.data_type, self.compute_type = (
            helper.np_dtype_to_tensor_dtype(np.dtype(d)) for d in (spec.dtype, spec.compute_dtype)
        )
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []
        self.inputs: list[ValueInfoProto] = []
        self.outputs: list[ValueInfoProto] = []

    def node(
        self, op_type: str, inputs: list[str], results: int = 1, name: str = "", **attributes: Any
    ) -> list[str]:
        name = name or f"{op_type.lower()}{len(self.nodes)}"
        outputs = [f"{name}.{k}" for k in range(results)]
        while not inputs[-1]:
            inputs = inputs[:-1]
        self.nodes.append(helper.make_node(op_type, inputs, outputs, name, **attributes))
        return outputs

    def weights(self, layer: int, arrays: Mapping[str, Array]) -> dict[str, str]:
        names = {port: f"{port}_l{layer}" for port in arrays}
        self.constants += (numpy_helper.from_array(arrays[p], name) for p, name in names.items())
        return names

    def input(self, name: str, shape: Sequence[int | str]) -> str:
        self.inputs.append(helper.make_tensor_value_info(name, self.data_type, shape))
        return self._cast(name, self.compute_type)

    def output(self, value: str, name: str, shape: Sequence[int | str]) -> None:
        """Renames the value where it is made: an Identity node would cost some runtimes a copy."""
        value = self._cast(value, self.data_type)
        outputs = next(node.output for node in reversed(self.nodes) if value in node.output)
        outputs[list(outputs).index(value)] = name
        self.outputs.append(helper.make_tensor_value_info(name, self.data_type, shape))

    def time_major(self, value: str) -> str:
        """Transposes batch-major data, either way: ONNX Runtime refuses `layout=1`."""
        swapped = self.spec.layout == "batch_major"
        return self.node("Transpose", [value], perm=[1, 0, 2])[0] if swapped else value

    def merged(self, y: str) -> str:
        """From `[steps, directions, batch, hidden]` to `[steps, batch, output]`."""
        if self.spec.directions == 1:
            return self.node("Squeeze", [y, self._integers(1)])[0]
        if self.spec.merge == "sum":
            return self.node("ReduceSum", [y, self._integers(1)], keepdims=0)[0]
        beside = self.node("Transpose", [y], perm=[0, 2, 1, 3])
        return self.node("Reshape", [*beside, self._integers(0, 0, self.spec.output_size)])[0]

    def _integers(self, *values: int) -> str:
        name = f"integers{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.array(values, np.int64), name))
        return name

    def _cast(self, value: str, to: int) -> str:
        differ = self.data_type != self.compute_type
        return self.node("Cast", [value], to=to)[0] if differ else value
