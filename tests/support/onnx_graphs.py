"""Small ONNX models around one recurrent node."""

from dataclasses import dataclass, field

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper

import onnx_oracle

INPUTS = ["X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P"]
OUTPUTS = ["Y", "Y_h", "Y_c"]
WEIGHTS = ("W", "R", "B", "P")
GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


@dataclass
class Case:
    op_type: str = "LSTM"
    attributes: dict = field(default_factory=dict)
    absent: tuple = ("sequence_lens", "P")
    dtype: type = np.float32
    input_size: int = 5
    hidden_size: int = 6
    opset: int = 14

    def __post_init__(self):
        self.attributes = {"hidden_size": self.hidden_size} | self.attributes
        lstm = self.op_type == "LSTM"
        self.inputs = [name if name not in self.absent else "" for name in INPUTS[: 6 + 2 * lstm]]
        self.outputs = [name if name not in self.absent else "" for name in OUTPUTS[: 2 + lstm]]
        self.directions = 1 + (self.attributes.get("direction") == "bidirectional")
        width, rows = self.hidden_size, GATES[self.op_type] * self.hidden_size
        shapes = {"W": (rows, self.input_size), "R": (rows, width), "B": (2 * rows,)}
        shapes = {n: (self.directions, *s) for n, s in (shapes | {"P": (3 * width,)}).items()}
        self.weights = self._random(shapes, width**-0.5, 0)

    def feed(self, steps=5, batch=3, seed=1):
        order = -1 if self.attributes.get("layout") else 1
        state = (*(self.directions, batch)[::order], self.hidden_size)
        shapes = {"X": (*(steps, batch)[::order], self.input_size)}
        feed = self._random(shapes | {"initial_h": state, "initial_c": state}, 1, seed)
        if "sequence_lens" in self.inputs:
            feed["sequence_lens"] = np.random.default_rng(seed).integers(
                0, steps + 1, batch, np.int32
            )
        return feed

    def expected(self, feed):
        results = onnx_oracle.run(self.op_type, self.attributes, self.weights | feed)
        return [array for array, name in zip(results, self.outputs, strict=True) if name]

    def node(self, name="node"):
        return helper.make_node(self.op_type, self.inputs, self.outputs, name, **self.attributes)

    def model(self, nodes=None, constants=None, inputs=None, outputs=None):
        """No input has a declared shape, so ONNX Runtime lets any through to the node."""
        constants = self.weights if constants is None else constants
        inputs = self.feed() if inputs is None else inputs
        outputs = outputs or filter(None, self.outputs)
        graph = helper.make_graph(
            nodes or [self.node()],
            "graph",
            [value(name, array.dtype) for name, array in inputs.items()],
            [value(name, self.dtype) for name in outputs],
            [numpy_helper.from_array(array, name) for name, array in constants.items()],
        )
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def _random(self, shapes, scale, seed):
        random = np.random.default_rng(seed)
        return {
            name: random.uniform(-scale, scale, shape).astype(self.dtype)
            for name, shape in shapes.items()
            if name in self.inputs
        }


def value(name, dtype=np.float32, shape=None):
    return helper.make_tensor_value_info(
        name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape
    )


def options(threads=1, **settings):
    result = onnxruntime.SessionOptions()
    result.intra_op_num_threads, result.log_severity_level = threads, 4
    result.add_session_config_entry("session.intra_op.allow_spinning", "0")
    for name, setting in settings.items():
        setattr(result, name, setting)
    return result


def stock(model, threads=1):
    return onnxruntime.InferenceSession(_source(model), options(threads))


def ours(model, threads=1, weight_dtype=None, **settings):
    """A session that has taken every recurrent node."""
    from recurra.onnx import InferenceSession

    session = InferenceSession(
        _source(model), options(threads, **settings), weight_dtype=weight_dtype
    )
    assert {report.reason for report in session.explain()} == {""}
    return session


def assert_agree(got, expected, tolerance=1e-5):
    assert [array.shape for array in got] == [array.shape for array in expected]
    for one, other in zip(got, expected, strict=True):
        np.testing.assert_allclose(one.astype(float), other.astype(float), tolerance, tolerance)


def _source(model):
    return model.SerializeToString() if hasattr(model, "SerializeToString") else model
