"""Random tensors for a node, and the same node run by ONNX Runtime or by OpenVINO."""

import math
import re

import numpy as np

from foreign import random_arrays


def shape_of(port, sizes):
    def term(text):
        return math.prod(int(sizes.get(part, part)) for part in re.findall(r"\d+|[A-Z]", text))

    return tuple(sum(map(term, axis.split("+"))) for axis in port.shape.split())


def random_tensors(node, sizes, leave_out=(), seed=0, dtype=np.float32):
    """`sizes` gives each letter of the ports' shapes. Lengths are from 1 to T, in no order."""
    sizes = {"D": 1 + (node.settings.get("direction") == "bidirectional"), "A": 1} | sizes
    ports = [port for port in node.inputs if port.name not in leave_out]
    tensors = random_arrays({port.name: shape_of(port, sizes) for port in ports}, seed, dtype)
    for port in ports:
        if port.role == "lengths":
            lengths = np.random.default_rng(seed).integers(1, max(sizes["T"], 1) + 1, sizes["N"])
            tensors[port.name] = lengths.clip(max=sizes["T"]).astype(np.int32)
    return tensors


def onnx_runtime(name, attributes, tensors):
    import onnxruntime
    from onnx import helper

    order = ["X", "W", "R", "B", "sequence_lens", "initial_h"]
    order += ["initial_c", "P"] if name == "LSTM" else []
    outputs = ["Y", "Y_h", *(["Y_c"] if name == "LSTM" else [])]
    node = helper.make_node(name, [n if n in tensors else "" for n in order], outputs, **attributes)
    graph = helper.make_graph(
        [node],
        "peer",
        [
            helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
            for n, a in tensors.items()
        ],
        list(map(helper.make_empty_tensor_value_info, outputs)),
    )
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 14)])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return dict(zip(outputs, session.run(None, tensors), strict=True))


def openvino(name, opset, attributes, tensors, outputs):
    """`tensors` is in port order. The operator is read from IR text, as internal ones must be."""
    import openvino as ov

    def ports(arrays, first=0):
        dims = ["".join(f"<dim>{size}</dim>" for size in array.shape) for array in arrays]
        return "".join(
            f'<port id="{first + k}" precision="FP32">{text}</port>' for k, text in enumerate(dims)
        )

    def spelled(value):
        return ",".join(map(str, value)) if isinstance(value, list) else str(value).lower()

    constants = ["W", "R", "B", "P", *(["sequence_lengths"] if "A" in tensors else [])]
    layers, edges, blob, count = [], [], b"", len(tensors)
    for k, (tensor, array) in enumerate(tensors.items()):
        kind = "Const" if tensor in constants else "Parameter"
        data = f'element_type="{array.dtype.kind}32" shape="{spelled(list(array.shape))}"'
        if kind == "Const":
            data += f' offset="{len(blob)}" size="{array.nbytes}"'
            blob += array.tobytes()
        body = f"<data {data}/><output>{ports([array])}</output>"
        layers.append((kind, "opset1", body))
        edges.append((k, 0, count, k))
    data = " ".join(f'{key}="{spelled(value)}"' for key, value in attributes.items())
    ends = (
        f"<input>{ports(tensors.values())}</input><output>{ports(outputs.values(), count)}</output>"
    )
    layers.append((name, opset, f"<data {data}/>{ends}"))
    for k, array in enumerate(outputs.values()):
        edges.append((count, count + k, len(layers), 0))
        layers.append(("Result", "opset1", f"<input>{ports([array])}</input>"))
    text = '<net name="peer" version="11"><layers>'
    for k, (kind, version, body) in enumerate(layers):
        text += f'<layer id="{k}" name="n{k}" type="{kind}" version="{version}">{body}</layer>'
    text += "</layers><edges>"
    for edge in edges:
        text += '<edge from-layer="{}" from-port="{}" to-layer="{}" to-port="{}"/>'.format(*edge)
    core = ov.Core()
    core.get_property("CPU", "FULL_DEVICE_NAME")  # loads the plugin, and its internal operators
    model = core.read_model((text + "</edges></net>").encode(), blob)
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
    data = [array for tensor, array in tensors.items() if tensor not in constants]
    return dict(
        zip(outputs, core.compile_model(model, "CPU", settings)(data).to_tuple(), strict=True)
    )
