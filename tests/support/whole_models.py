"""ONNX models for the tests of whole compilation, and a plain way to run a translated one."""

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper

from onnx_graphs import options, value
from recurra.backends.cpu.scan.frame_program import FrameProgram
from recurra.backends.reference.scan import ReferenceScan
from recurra.backends.scan_interface import Sweep
from recurra.graph.operations import Op
from recurra.loading.onnx.graphs import OnnxModel
from recurra.loading.onnx.whole.model import WholeModel
from recurra.loading.onnx.whole.translate import specialised


def translation(model, feed):
    return specialised(WholeModel(OnnxModel(model)), feed, 1 << 30)


def on_reference(translated, feed):
    """Runs a frame's stages one by one, in NumPy."""
    frame, weights = translated[:2]
    buffers = weights | {one.buffer: feed[one.name].astype(np.float32) for one in frame.inputs}
    for recurrence, steps in frame.stages:
        leading = {Op.INPUT: (steps, 1), Op.VECTOR: ()}
        arrays = {
            name: buffers[name].reshape(*leading.get(node.op, (1,)), node.width)
            for name, node in recurrence.leaves.items()
        }
        buffers |= ReferenceScan(recurrence, "float32").forward(Sweep(steps, 1), arrays)[0]
    return [buffers[one.buffer].reshape(one.shape).astype(one.dtype) for one in frame.outputs]


def compiled(translated, feed):
    frame, weights = translated[:2]
    fixed = {name: feed[name] for name in feed.keys() - {one.name for one in frame.inputs}}
    program = FrameProgram(frame, weights, fixed)
    return program.run(program.dense(feed))


def on_stock(model, feed):
    level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    settings = options(graph_optimization_level=level)
    return onnxruntime.InferenceSession(model, settings).run(None, feed)


def assert_same(got, expected, tolerance=2e-5):
    """Within `tolerance` of each output's largest element."""
    assert [(a.shape, a.dtype) for a in got] == [(a.shape, a.dtype) for a in expected]
    for one, other in zip(got, expected, strict=True):
        scale = np.abs(other[np.isfinite(other)].astype(float)).max(initial=1)
        np.testing.assert_allclose(one.astype(float), other.astype(float), 0, tolerance * scale)


class Graph:
    """Builds a graph: `g.Add(x, g.weight(3))` adds a node, and gives the name of its output."""

    def __init__(self, seed=0, prefix=""):
        self.random, self._prefix = np.random.default_rng(seed), prefix
        self.nodes, self.constants, self.inputs, self.feed = [], [], [], {}

    def __getattr__(self, op_type):
        def add(*inputs, outputs=1, **attributes):
            names = [f"{self._prefix}n{len(self.nodes)}_{k}" for k in range(outputs)]
            given = [one if isinstance(one, str) else self.constant(one) for one in inputs]
            self.nodes.append(helper.make_node(op_type, given, names, **attributes))
            return names if outputs > 1 else names[0]

        return add

    def constant(self, array):
        array, name = np.asarray(array), f"{self._prefix}c{len(self.constants)}"
        array = array.astype(np.float32) if array.dtype == float else array
        self.constants.append(numpy_helper.from_array(array, name))
        return name

    def weight(self, *shape, scale=0.5):
        return self.constant(self.random.uniform(-scale, scale, shape))

    def input(self, name, *shape, array=None, declared=None):
        array = self.random.standard_normal(shape, np.float32) if array is None else array
        self.inputs.append(value(name, array.dtype, declared or array.shape))
        self.feed[name] = array
        return name

    def graph(self, *outputs, **named):
        self.nodes += (helper.make_node("Identity", [y], [name]) for name, y in named.items())
        results = [helper.make_empty_tensor_value_info(name) for name in (*outputs, *named)]
        return helper.make_graph(self.nodes, "graph", self.inputs, results, self.constants)

    def model(self, *outputs, opset=19, **named):
        opsets = [helper.make_opsetid("", opset)]
        graph = self.graph(*outputs, **named)
        return helper.make_model(graph, opset_imports=opsets, ir_version=9).SerializeToString()


def streaming_model(batch=1, hidden=12):
    """Like a small denoiser: a convolution over a cache, an LSTM step and a mask."""
    g = Graph()
    x = g.input("x", batch, 1, 10, declared=["batch", 1, 10])
    cache = g.input("cache", batch, 2, 10, declared=["batch", 2, 10])
    h, c = (g.input(name, 1, batch, hidden, declared=[1, "batch", hidden]) for name in "hc")
    window = g.Concat(cache, x, axis=1)
    features = g.Relu(g.Conv(window, g.weight(4, 3, 3), g.weight(4), pads=[1, 1], strides=[2]))
    weights = g.weight(1, 4 * hidden, 20), g.weight(1, 4 * hidden, hidden), g.weight(1, 8 * hidden)
    step = g.Reshape(features, [1, -1, 20])
    _, new_h, new_c = g.LSTM(step, *weights, "", h, c, hidden_size=hidden, outputs=3)
    mask = g.Sigmoid(g.MatMul(g.Transpose(new_h, perm=[1, 0, 2]), g.weight(hidden, 10)))
    states = {"cache_out": g.Slice(window, [1], [3], [1]), "h_out": new_h, "c_out": new_c}
    return g.model(y=g.Mul(x, mask), **states), g.feed


STREAMING_STATES = {"cache_out": "cache", "h_out": "h", "c_out": "c"}


def decoder_model():
    """A token in and the likeliest next one out, with a float state and a count of the steps."""
    g = Graph()
    token, h = g.input("token", array=np.array([3])), g.input("h", 1, 8)
    count = g.input("count", array=np.array([0], np.int32))
    new = g.Tanh(g.Add(g.Gather(g.weight(11, 8, scale=2), token), g.MatMul(h, g.weight(8, 8))))
    best = g.ArgMax(g.MatMul(new, g.weight(8, 11)), axis=1, keepdims=0)
    later = g.Add(count, np.array(1, np.int32))
    return g.model(next=best, ends=g.Equal(best, 4), h_out=new, count_out=later), g.feed


def frame_by_frame(run, feeds, states, names):
    """The outputs that are no states, for each feed. Those `names` are all the outputs."""
    carried, kept = {}, []
    for feed in feeds:
        results = dict(zip(names, run(feed | carried), strict=True))
        carried = {x: results.pop(y) for y, x in states.items()}
        kept += results.values()
    return kept


def keras_loop(steps=9, batch=2, hidden=6):
    """A recurrent layer as tf2onnx writes it: two counters, and the sequence passed through."""
    g, body = Graph(), Graph(1, "body_")
    x, w, u = (
        g.input("x", steps, batch, 5),
        g.weight(5, hidden),
        g.weight(hidden, hidden, scale=hidden**-0.5),
    )
    zero = np.array(0, np.int32)
    count = body.input("count", array=np.array(0))
    body.input("going", array=np.array(True))
    time, h = body.input("time", array=zero), body.input("h", batch, hidden)
    sequence = body.input("sequence", steps, batch, 5)
    now = body.Squeeze(body.Gather(sequence, body.Unsqueeze(time, [0])), [0])
    new = body.Tanh(body.Add(body.MatMul(now, w), body.MatMul(h, u)))
    later = body.Add(time, zero + 1)
    going = body.And(body.Less(later, zero + steps), body.Less(count, 2**31 - 1))
    graph = body.graph(going, later, new, body.Identity(sequence), body.Identity(new))
    first = np.zeros((batch, hidden))
    time, h, _, y = g.Loop(2**63 - 1, True, zero, first, x, body=graph, outputs=4)
    return g.model(y, g.Mul(h, g.Cast(time, to=1))), g.feed
