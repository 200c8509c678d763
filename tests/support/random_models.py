"""Seeded ONNX models: recurrent nodes, with plain or odd things before, between and after them."""

import random

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from onnx_graphs import GATES

WIDTH = 4  # of every vector, so that many wrong arrangements have the right shape


class RandomModel:
    """From `x` to `y`. `is_plain` says whether a net can equal it, by its construction."""

    def __init__(self, seed):
        self.draw, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.nodes, self.constants, self.is_plain = [], [], True
        draw = self.draw
        self.steps, self.rows = draw.choice([(3, 2), (3, 3), (4, 4), (4, 1), (1, 3), (2, 4)])
        self.is_static, is_batch_major = draw.random() < 0.5, draw.random() < 0.5
        self.op_type, self.directions = draw.choice(list(GATES)), draw.choice([1, 1, 2])
        self.is_summed, self.is_reverse = draw.random() < 0.3, draw.random() < 0.2
        self.depth, self.finals = draw.choice([1, 2, 2, 3]), []
        order = -1 if is_batch_major else 1
        self.x = self.uniform(*(self.steps, self.rows)[::order], WIDTH)
        value, width = self.swapped("x") if is_batch_major else "x", WIDTH
        for k in range(self.depth):
            value, width = self.layer(self.detour(value, width), width, f"layer{k}")
        value = self.detour(value, width)
        self.nodes.append(
            helper.make_node("Identity", [self.swapped(value) if is_batch_major else value], ["y"])
        )
        shape = self.x.shape if self.is_static else [*("steps", "rows")[::order], WIDTH]
        x = helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)
        y = helper.make_tensor_value_info("y", TensorProto.FLOAT, [None] * 3)
        graph = helper.make_graph(self.nodes, "random", [x], [y], self.constants)
        opsets = [helper.make_opsetid("", 15)]
        self.proto = helper.make_model(graph, opset_imports=opsets, ir_version=8)

    def is_odd(self, chance=0.1):
        self.is_plain &= not (odd := self.draw.random() < chance)
        return odd

    def uniform(self, *shape):
        return self.numbers.uniform(-0.8, 0.8, shape).astype(np.float32)

    def node(self, op_type, *inputs, **attributes):
        names = [one if isinstance(one, str) else self.constant(one) for one in inputs]
        self.nodes.append(helper.make_node(op_type, names, [f"v{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def constant(self, array):
        self.constants.append(numpy_helper.from_array(np.array(array), f"c{len(self.constants)}"))
        return self.constants[-1].name

    def size(self, value, axis):
        shape = self.node("Shape", value)
        if self.draw.random() < 0.5:
            return self.node("Slice", shape, [axis], [axis + 1])
        return self.node("Unsqueeze", self.node("Gather", shape, axis), [0])

    def reshaped(self, value, like, axes, width):
        """To two of the sizes of `like`, and a width."""
        sizes = [self.size(like, axis) for axis in axes]
        return self.node("Reshape", value, self.node("Concat", *sizes, [width], axis=0))

    def swapped(self, value):
        if self.is_static and 1 in (self.steps, self.rows) and self.draw.random() < 0.5:
            return self.reshaped(value, value, (1, 0), -1)
        return self.node("Transpose", value, perm=[1, 0, 2])

    def detour(self, value, width):
        """Nodes that keep the shape [steps, rows, width], and if they are plain the values too."""
        node, same = self.node, lambda other: self.reshaped(other, value, (0, 1), width)
        plain = [
            lambda: value,
            lambda: same(node("Reshape", value, [-1, width])),
            lambda: same(node("Flatten", value, axis=1)),
            lambda: self.swapped(self.swapped(value)),
            lambda: node("Squeeze", node("Unsqueeze", value, [1]), [-3]),
            lambda: node("Cast", node("Cast", value, to=TensorProto.DOUBLE), to=TensorProto.FLOAT),
        ]
        odd = [
            lambda: same(node("Transpose", value, perm=[1, 0, 2])),
            lambda: same(node("Transpose", value, perm=[0, 2, 1])),
            lambda: same(node("Transpose", value)),
            lambda: node("Transpose", self.reshaped(value, value, (1, 0), width), perm=[1, 0, 2]),
            lambda: same(
                node("Transpose", node("Reshape", value, [0, 0, 2, -1]), perm=[0, 1, 3, 2])
            ),
            lambda: node("Cast", node("Cast", value, to=TensorProto.INT32), to=TensorProto.FLOAT),
            lambda: node("Slice", value, [-1], [-99], [0], [-1]),
            lambda: node("Relu", value),
        ]
        return self.draw.choice(odd if self.is_odd(0.15) else plain)()

    def state(self, x):
        shape = self.node("Concat", [self.directions], self.size(x, 1), [WIDTH], axis=0)
        half = numpy_helper.from_array(np.array([0.5], np.float32))
        plain = [
            lambda: "",
            lambda: self.node("ConstantOfShape", shape),
            lambda: self.node("Expand", np.float32(0), shape),
        ]
        odd = [
            lambda: self.node("ConstantOfShape", shape, value=half),
            lambda: self.node("Expand", self.uniform(WIDTH), shape),
            lambda: self.node("Cos", self.node("ConstantOfShape", shape)),
            lambda: self.node("Expand", self.node("Slice", "x", [0, 0], [1, 1]), shape),
            *[lambda: self.draw.choice(self.finals)] * (3 * bool(self.finals)),
        ]
        return self.draw.choice(odd if self.is_odd() else plain)()

    def lengths(self, x):
        if self.is_odd():
            shorter = self.node("Max", self.node("Sub", self.size(x, 0), [1]), [1])
            given = self.draw.choice(
                [shorter, [1], self.numbers.integers(1, self.steps + 1, self.rows)]
            )
        elif self.draw.random() < 0.7:
            return ""
        else:
            given = self.size(x, 0)
        return self.node("Cast", self.node("Expand", given, self.size(x, 1)), to=TensorProto.INT32)

    def layer(self, x, width, name):
        count, rows = self.directions, GATES[self.op_type] * WIDTH
        shapes = (rows, width), (rows, WIDTH), (2 * rows,)
        weights = [self.constant(self.uniform(count, *shape)) for shape in shapes]
        states = [self.state(x) for _ in range(1 + (self.op_type == "LSTM"))]
        y, finals = f"{name}.y", [f"{name}.{k}" for k in range(len(states))]
        direction = "bidirectional" if count == 2 else "reverse" if self.is_reverse else "forward"
        inputs, options = [x, *weights, self.lengths(x), *states], {"direction": direction}
        self.nodes.append(
            helper.make_node(self.op_type, inputs, [y, *finals], name, hidden_size=WIDTH, **options)
        )
        self.finals += finals
        if count == 1 and self.draw.random() < 0.5:
            return self.node("Squeeze", y, [1]), WIDTH
        if count == 2 and self.is_summed:
            return self.node("ReduceSum", y, [1], keepdims=0), WIDTH
        order = self.draw.choice([[0, 1, 2, 3], [0, 2, 3, 1], [2, 0, 1, 3]])
        beside = self.node("Transpose", y, perm=order if self.is_odd() else [0, 2, 1, 3])
        return self.reshaped(beside, x, (0, 1), -1), count * WIDTH
