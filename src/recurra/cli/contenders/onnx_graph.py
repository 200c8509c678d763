"""A job as an ONNX model with fixed shapes."""

from typing import NamedTuple

import numpy as np
from onnx import ValueInfoProto, helper, numpy_helper

from recurra.cli.job import Job
from recurra.cli.workloads import GRU, LSTM, RNN, Task
from recurra.schedule import Array

_GATE_ORDER = {RNN: [0], GRU: [1, 0, 2], LSTM: [0, 3, 1, 2]}  # ONNX's, by PyTorch's positions


class Graph(NamedTuple):
    """Its inputs are `data`, then a stream's `states`; its outputs `y`, then the next states."""

    model: bytes
    data: dict[str, Array]
    states: dict[str, Array]


def build(job: Job) -> Graph:
    spec, cell = job.spec, job.workload.cell
    data: dict[str, Array] = {"x": job.x}
    if job.lengths is not None:
        data["lengths"] = job.lengths.astype(np.int32)
    options = {"hidden_size": spec.hidden_size, "direction": spec.direction}
    if cell is GRU:
        options["linear_before_reset"] = 1

    def gathered(stem: str, suffixes: list[str]) -> Array:
        array = np.stack([job.weights[stem + suffix] for suffix in suffixes])
        by_gate = array.reshape(len(suffixes), len(_GATE_ORDER[cell]), -1)
        return by_gate[:, _GATE_ORDER[cell]].reshape(array.shape)

    constants, nodes, source = {"y_shape": np.array(job.dy.shape, np.int64)}, [], "x"
    states: dict[str, Array] = {}
    for k, suffixes in enumerate(job.suffixes):
        weights = {
            f"input_weights{k}": gathered("weight_ih", suffixes),
            f"state_weights{k}": gathered("weight_hh", suffixes),
            f"biases{k}": np.hstack([gathered("bias_ih", suffixes), gathered("bias_hh", suffixes)]),
        }
        constants |= weights
        carried = [f"{state.name}{k}" for state in spec.cell.states if job.task is Task.STREAM]
        states |= {name: np.zeros_like(job.dy) for name in carried}
        inputs = [source, *weights, "lengths" if "lengths" in data else "", *carried]
        outputs = [source := f"swept{k}", *(f"next_{name}" for name in carried)]
        nodes.append(helper.make_node(cell.upper(), inputs, outputs))
        nodes[-1].attribute.extend(helper.make_attribute(*option) for option in options.items())
        if spec.directions == 2:  # from [steps, directions, batch, hidden]
            nodes.append(helper.make_node("Transpose", [source], [f"side{k}"], perm=[0, 2, 1, 3]))
            source = f"side{k}"
        result = "y" if k == spec.num_layers - 1 else f"layer{k}"
        nodes.append(helper.make_node("Reshape", [source, "y_shape"], [result]))
        source = result

    results = {"y": job.dy} | {f"next_{name}": array for name, array in states.items()}
    tensors = [numpy_helper.from_array(array, name) for name, array in constants.items()]
    graph = helper.make_graph(nodes, "bench", _ports(data | states), _ports(results), tensors)
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 14)])
    return Graph(model.SerializeToString(), data, states)


def _ports(arrays: dict[str, Array]) -> list[ValueInfoProto]:
    return [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
        for name, a in arrays.items()
    ]
