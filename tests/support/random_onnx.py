"""Seeded random ONNX graphs, of the operators that streaming models are made of."""

import math

import numpy as np

from whole_models import Graph


def random_model(seed, operators=10):
    """A model, and a feed for it."""
    builder = _Builder(seed)
    for _ in range(operators):
        builder.grow()
    g = builder.g
    used = {name for node in g.nodes for name in node.input}
    last = [name for name, _ in builder.values if name not in used and name not in g.feed]
    return g.model(*last), g.feed


class _Builder:
    """Each `_add_` method takes a value of three axes, and gives another, with its shape."""

    def __init__(self, seed):
        self.g = Graph(seed)
        self.random = self.g.random
        shapes = [(self.number(1, 2), self.number(1, 9), self.number(1, 19)) for _ in range(2)]
        self.values = [(self.g.input(f"x{k}", *shape), shape) for k, shape in enumerate(shapes)]

    def number(self, least, most):
        return int(self.random.integers(least, most + 1))

    def pick(self, *options):
        return options[self.number(0, len(options) - 1)]

    def grow(self):
        x, shape = self.pick(*self.values, *self.values[-1:] * 6)
        kinds = [name for name in dir(self) if name.startswith("_add_")]
        kind = self.pick(*kinds) if math.prod(shape) < 2000 else "_add_slice"
        y, shape = getattr(self, kind)(x, shape)
        self.values.append((y, tuple(shape)))

    def _add_unary(self, x, shape):
        names = "Tanh Sigmoid Relu Neg Abs Elu LeakyRelu Softplus HardSwish Erf Softmax Softsign"
        return getattr(self.g, self.pick(*names.split()))(x), shape

    def _add_binary(self, x, shape):
        fitting = [
            y for y, own in self.values if all(a in (1, b) for a, b in zip(own, shape, strict=True))
        ]
        other = self.pick(*fitting, self.g.weight(*(self.pick(1, n) for n in shape)))
        return getattr(self.g, self.pick("Add", "Sub", "Mul", "Max", "PRelu"))(x, other), shape

    def _add_transpose(self, x, shape):
        order = self.random.permutation(3).tolist()
        return self.g.Transpose(x, perm=order), [shape[k] for k in order]

    def _add_reshape(self, x, shape):
        size, new = math.prod(shape), []
        for _ in range(2):
            new.append(self.pick(*(n for n in range(1, 25) if size % n == 0)))
            size //= new[-1]
        return self.g.Reshape(x, [*new, -1]), [*new, size]

    def _add_slice(self, x, shape):
        axis = int(np.argmax(shape)) if math.prod(shape) > 500 else self.number(0, 2)
        step, start = self.pick(1, 1, 2, 3, -1, -2), self.number(0, shape[axis] - 1)
        end = self.number(start + 1, shape[axis] + 1) if step > 0 else -1000
        length = len(range(shape[axis])[start:end:step])
        return self.g.Slice(x, [start], [end], [axis], [step]), _with(shape, axis, length)

    def _add_concat(self, x, shape):
        axis = self.number(0, 2)
        fitting = [v for v in self.values if _with(v[1], axis, 1) == _with(shape, axis, 1)]
        other, own = self.pick(*fitting, (self.g.weight(*shape), shape))
        return self.g.Concat(other, x, axis=axis), _with(shape, axis, own[axis] + shape[axis])

    def _add_pad(self, x, shape):
        mode = self.pick("constant", "reflect", "edge")
        pads = [self.number(0, min(n - 1, 2)) for n in shape * 2]
        return self.g.Pad(x, pads, mode=mode), [n + sum(pads[k::3]) for k, n in enumerate(shape)]

    def _add_gather(self, x, shape):
        axis = self.number(0, 2)
        index = self.random.integers(-shape[axis], shape[axis], self.pick(1, 3, 7, 130))
        return self.g.Gather(x, index, axis=axis), _with(shape, axis, len(index))

    def _add_scatter(self, x, shape):
        rows = self.random.permutation(shape[1])[: self.number(1, shape[1])]
        index = np.stack([np.full_like(rows, self.number(0, shape[0] - 1)), rows], 1)
        updates = self.g.Tanh(self.g.GatherND(x, index[::-1].copy()))
        return self.g.ScatterND(x, index, updates), shape

    def _add_reduction(self, x, shape):
        axis, name = self.number(0, 2), self.pick("Mean", "Max", "Min", "L2", "Sum", "LogSumExp")
        return getattr(self.g, f"Reduce{name}")(x, [axis]), _with(shape, axis, 1)

    def _add_normalization(self, x, shape):
        g = self.g
        if self.pick(True, False):
            return g.LayerNormalization(
                x, g.weight(shape[2]), g.weight(shape[2]), epsilon=0.1
            ), shape
        statistics = [g.weight(shape[1]) for _ in range(3)]
        return g.BatchNormalization(x, *statistics, self.random.uniform(0.5, 2, shape[1])), shape

    def _add_product(self, x, shape):
        if self.number(0, 3) == 0:
            y = self.g.Einsum(x, self.g.Tanh(x), equation="bik,bjk->bij")
            return y, (*shape[:2], shape[1])
        columns = self.number(1, 40)
        weight = self.g.weight(shape[2], columns, scale=shape[2] ** -0.5)
        return self.g.MatMul(x, weight), (*shape[:2], columns)

    def _add_convolution(self, x, shape):
        """Along one axis, or along two, if the batch stands in for the channels."""
        g, planar, transposed = self.g, self.pick(0, 1), self.pick(0, 0, 1)
        channels, *lengths = shape[1 - planar :]
        group = self.pick(*(n for n in (1, 1, 2, 3, channels) if channels % n == 0))
        outputs, sizes = group * self.number(1, 5), []
        taps, strides, dilations = ([self.number(1, n) for _ in lengths] for n in (4, 3, 2))
        pads = [self.number(0, 2) for _ in lengths * 2]
        for k, length in enumerate(lengths):
            span, padding = (taps[k] - 1) * dilations[k] + 1, sum(pads[k :: len(lengths)])
            grown = (length - 1) * strides[k] + span - padding
            sizes.append(grown if transposed else (length + padding - span) // strides[k] + 1)
        if min(sizes) < 1:
            return self._add_unary(x, shape)
        filters = (channels, outputs // group) if transposed else (outputs, channels // group)
        weight = g.weight(*filters, *taps, scale=(channels // group * math.prod(taps)) ** -0.5)
        settings = {"group": group, "strides": strides, "dilations": dilations, "pads": pads}
        convolve = g.ConvTranspose if transposed else g.Conv
        y = convolve(g.Unsqueeze(x, [0]) if planar else x, weight, g.weight(outputs), **settings)
        return (
            (g.Squeeze(y, [0]), (outputs, *sizes)) if planar else (y, (shape[0], outputs, *sizes))
        )

    def _add_pooling(self, x, shape):
        taps, stride = self.number(1, min(shape[2], 3)), self.number(1, 2)
        pool, before = (
            getattr(self.g, self.pick("MaxPool", "AveragePool")),
            self.number(0, taps - 1),
        )
        y = pool(x, kernel_shape=[taps], strides=[stride], pads=[before, 0])
        return y, (*shape[:2], (shape[2] + before - taps) // stride + 1)

    def _add_recurrent(self, x, shape):
        g, (steps, batch, width), hidden = self.g, shape, self.pick(1, 3, 4, 8, 17)
        name, gates = self.pick(("RNN", 1), ("GRU", 3), ("LSTM", 4))
        direction = self.pick("forward", "reverse", "bidirectional")
        count, rows = 1 + (direction == "bidirectional"), gates * hidden
        weights = [g.weight(count, rows, n, scale=n**-0.5) for n in (width, hidden)]
        lengths = self.pick("", "", self.random.integers(0, steps + 1, batch, np.int32))
        further = [
            g.weight(count, 2 * rows),
            lengths,
            self.pick("", g.weight(count, batch, hidden)),
        ]
        settings = {"hidden_size": hidden, "direction": direction} | self.pick({}, {"clip": 0.7})
        if name == "GRU":
            settings["linear_before_reset"] = self.pick(0, 1)
        if name == "LSTM":
            further += ["", self.pick("", g.weight(count, 3 * hidden))]
            settings["input_forget"] = self.pick(0, 0, 1)
        y, h = getattr(g, name)(x, *weights, *further, outputs=2, **settings)
        if self.number(0, 2) == 0:
            return h, (count, batch, hidden)
        y = g.Reshape(g.Transpose(y, perm=[0, 2, 1, 3]), [0, 0, -1])
        return y, (steps, batch, count * hidden)

    def _add_scan(self, x, shape):
        """Its body also reads a value from outside."""
        g, body = self.g, Graph(0, f"scan{len(self.values)}_")
        state, now = (body.input(f"{name}{len(self.values)}", *shape[1:]) for name in "st")
        outer = g.ReduceMean(x, [0], keepdims=0)
        new = body.Tanh(body.Add(body.Mul(state, outer), now))
        settings = {f"scan_{side}_directions": [self.pick(0, 1)] for side in ("input", "output")}
        graph = body.graph(new, body.Sub(new, state))
        return g.Scan(outer, x, body=graph, num_scan_inputs=1, outputs=2, **settings)[1], shape


def _with(shape, axis, length):
    return (*shape[:axis], length, *shape[axis + 1 :])
