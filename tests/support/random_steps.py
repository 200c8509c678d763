"""Seeded random recurrences with axes, each with PyTorch's float64 loop as its oracle.

A step is a list of instructions. Each is run twice: on PyTorch's tensors for one row, and on
`Shaped` values.
"""

import math
import random

import numpy as np
import torch

from recurra.backends.scan_interface import Sweep
from recurra.graph.axes import formulas, functions
from recurra.graph.axes.recurrence import Named, Recurrence, Update, leaf
from recurra.graph.axes.shaped import Shaped, concat, scattered
from recurra.graph.operations import Op

LENGTHS = (1, 2, 3, 4, 5, 8, 9, 16, 17, 24, 40)
UNARY = {
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "sin": torch.sin,
    "erf": torch.erf,
    "atan": torch.atan,
    "neg": torch.neg,
}
BINARY = {"add": torch.add, "sub": torch.sub, "mul": torch.mul}


class RandomStep:
    def __init__(self, seed, most=700):
        self.random, self.most = random.Random(seed), most
        self.leaves, self.values, self.rules = {}, [], []
        shape = self.shape()
        shapes = [shape] + [self.like(shape) for _ in range(self.random.randrange(3))]
        self.states = [self.leaf(Op.STATE, shape) for shape in shapes]
        self.leaf(Op.INPUT, self.like(shape))
        for _ in range(self.random.randrange(2, 12)):
            self.grow()
        self.news = [self.updated(state) for state in self.states]
        self.outputs = [self.pick() for _ in range(self.random.randrange(1, 3))]
        pairs = [
            (self.values[s], self.values[n]) for s, n in zip(self.states, self.news, strict=True)
        ]
        self.recurrence = Recurrence(
            tuple(Update(old.node, new.as_node(old.shape)) for old, new in pairs),
            tuple(Named(f"y{k}", self.values[y].node) for k, y in enumerate(self.outputs)),
        )

    def shape(self):
        while True:
            shape = tuple(self.random.choices(LENGTHS, k=self.random.randrange(4)))
            if math.prod(shape) <= self.most:
                return shape

    def like(self, shape):
        """One that broadcasts to `shape`."""
        return tuple(n if self.random.random() < 0.75 else 1 for n in shape)

    def add(self, value, rule, *operands):
        self.values.append(value)
        self.rules.append((rule, operands))
        return len(self.values) - 1

    def leaf(self, op, shape):
        op = op or self.random.choice([Op.INPUT, Op.FIXED, Op.VECTOR])
        name = f"a{len(self.leaves)}"
        self.leaves[name] = op, shape
        return self.add(Shaped(leaf(op, name, shape), shape), name)

    def pick(self):
        count = len(self.values)
        return max(self.random.randrange(count), self.random.randrange(count))

    def partner(self, shape):
        fitting = [
            k
            for k, value in enumerate(self.values)
            if len(value.shape) <= len(shape)
            and all(a in (1, b) for a, b in zip(value.shape[::-1], shape[::-1], strict=False))
        ]
        if fitting and self.random.random() < 0.7:
            return self.random.choice(fitting)
        return self.leaf(None, self.like(shape))

    def binary(self, name, i, j):
        return self.add(self.values[i].apply(name, self.values[j]), BINARY[name], i, j)

    def unary(self, name, i):
        return self.add(self.values[i].apply(name), UNARY[name], i)

    def grow(self):
        i, choice = self.pick(), self.random.choice
        x = self.values[i]
        kind = choice(
            ["unary", "binary", "binary", "outer", "detach", *(self.WAYS * bool(x.shape))]
        )
        if kind == "unary":
            self.unary(choice(list(UNARY)), i)
        elif kind == "binary":
            self.binary(choice(list(BINARY)), i, self.partner(x.shape))
        elif kind == "detach":
            self.binary("mul", i, self.add(x.detach(), torch.detach, i))
        elif kind == "outer":
            if x.node.width * (n := choice(LENGTHS)) <= self.most and len(x.shape) < 3:
                column = self.add(x.reshape((*x.shape, 1)), lambda a: a[..., None], i)
                self.binary("mul", column, self.leaf(None, (n,)))
        else:
            getattr(self, kind)(i, x, self.random.randrange(len(x.shape)))

    WAYS = "product product reduction softmax moved sliced joined looked_up reshaped".split()  # noqa: SIM905

    def product(self, i, x, axis):
        n = self.random.choice(LENGTHS)
        if x.node.width // x.shape[-1] * n > self.most:
            return
        groups = x.shape[:-2] if self.random.random() < 0.5 else ()
        flipped = self.random.random() < 0.5
        op = self.random.choice([Op.VECTOR, Op.VECTOR, None])
        j = self.leaf(op, (*groups, *(x.shape[-1], n)[:: -1 if flipped else 1]))
        if flipped:
            order = [*range(len(groups)), -1, -2]
            j = self.add(self.values[j].permute(order), lambda a: a.mT, j)
        y = self.add(functions.matmul(x, self.values[j]), torch.matmul, i, j)
        scale = 1 / math.sqrt(x.shape[-1])
        self.add(self.values[y].apply("mul", scale), lambda a: a * scale, y)

    def reduction(self, i, x, axis):
        keep = self.random.random() < 0.5
        axes = sorted({axis, self.random.randrange(len(x.shape))})
        value, rule = self.random.choice(
            [
                (x.reduce(Op.AXIS_SUM, axes, keep), torch.sum),
                (x.reduce(Op.AXIS_MAX, axes, keep), torch.amax),
                (formulas.logsumexp(x, axes).reduce(Op.AXIS_SUM, axes, keep), torch.logsumexp),
            ]
        )
        self.unary("atan", self.add(value, lambda a: rule(a, axes, keep), i))

    def softmax(self, i, x, axis):
        self.add(formulas.softmax(x, [axis]), lambda a: a.softmax(axis), i)

    def moved(self, i, x, axis):
        order = self.random.sample(range(len(x.shape)), len(x.shape))
        self.add(x.permute(order), lambda a: a.permute(order), i)

    def sliced(self, i, x, axis):
        start, stop = sorted(self.random.sample(range(x.shape[axis] + 1), 2))
        kept = range(start, stop)[:: self.random.choice([1, 1, 1, 2, -1])]
        self.add(x.slice(axis, kept), lambda a: a.index_select(axis, torch.tensor(kept)), i)

    def joined(self, i, x, axis):
        if 2 * x.node.width > self.most:
            return
        if self.random.random() < 0.3:  # windows that overlap
            n = x.shape[-1]
            shape, rows = (x.node.width // n + n,), x.reshape((x.node.width // n, n))
            at = (torch.arange(rows.shape[0])[:, None] + torch.arange(n)).flatten()
            zeros = torch.zeros(shape, dtype=torch.float64)
            self.add(
                scattered(rows, shape, (1, 1)), lambda a: zeros.index_add(0, at, a.flatten()), i
            )
            return
        j = self.unary("sin", i)
        self.add(concat([x, self.values[j]], axis), lambda a, b: torch.cat([a, b], axis), i, j)

    def looked_up(self, i, x, axis):
        j = self.leaf(self.random.choice([Op.INPUT, Op.FIXED]), x.shape)
        if self.random.random() < 0.5:
            index = functions.argmax(self.values[j], axis, True)
            rule = lambda a, b: a.gather(axis, b.argmax(axis, True))  # noqa: E731
            self.add(functions.take_along(x, index, axis), rule, i, j)
        elif x.node.width // x.shape[axis] * 5 <= self.most:
            table = self.leaf(None, (x.shape[axis], 5))
            value = functions.take(self.values[table], functions.argmax(self.values[j], axis))
            self.add(value, lambda a, b: a[b.argmax(axis)], table, j)

    def reshaped(self, i, x, axis):
        width = x.node.width
        first = self.random.choice([n for n in range(1, width + 1) if width % n == 0])
        shape = self.random.choice([(width,), (first, width // first)])
        self.add(x.reshape(shape), lambda a: a.reshape(shape), i)

    def updated(self, state):
        shape = self.values[state].shape
        same = [k for k in self.states if self.values[k].shape == shape]
        if self.random.random() < 0.15:
            return self.random.choice(same)
        mixed = self.binary(self.random.choice(list(BINARY)), state, self.partner(shape))
        i = self.pick()
        if (x := self.values[i]).shape != shape and self.random.random() < 0.5:
            axes = range(len(x.shape))
            i = self.unary("atan", self.add(x.reduce(Op.AXIS_SUM, axes), torch.sum, i))
        if self.values[i].shape in (shape, ()):
            mixed = self.binary("add", mixed, i)
        return self.unary("tanh", mixed)

    def call(self, dtype):
        """A sweep, its arrays, and gradients for its results."""
        rng = np.random.default_rng(self.random.randrange(2**32))
        steps, rows = self.random.choice([(0, 2), (2, 0), (1, 1), (3, 7), (5, 2), (2, 37), (37, 3)])
        lengths = rng.integers(0, steps + 1, rows) if self.random.random() < 0.4 else None
        sweep = Sweep(steps, rows, lengths, self.random.random() < 0.3)
        leading = {Op.INPUT: (steps, rows), Op.VECTOR: ()}

        def normal(*shape):
            return (0.7 * rng.standard_normal(shape)).astype(dtype)

        arrays = {
            name: normal(*leading.get(op, (rows,)), math.prod(shape))
            for name, (op, shape) in self.leaves.items()
        }
        for name, (op, _) in self.leaves.items():
            if op is Op.INPUT and lengths is not None:
                arrays[name][np.arange(steps)[:, None] >= lengths] = np.nan
        gradients = {name: normal(steps, rows, y.width) for name, y in self.recurrence.outputs}
        gradients |= {
            self.rules[s][0]: normal(rows, self.values[s].node.width) for s in self.states
        }
        return sweep, arrays, gradients

    def expected(self, sweep, arrays, gradients):
        """The results, and the gradient of every leaf."""
        given = {
            n: torch.tensor(a, dtype=torch.float64, requires_grad=True) for n, a in arrays.items()
        }
        results = {name: np.zeros(g.shape) for name, g in gradients.items()}
        terms = [0 * tensor.nan_to_num().sum() for tensor in given.values()]

        def deliver(name, where, value):
            results[name][where] = value.detach().flatten().numpy()
            terms.append((value.flatten() * torch.tensor(gradients[name][where])).sum())

        for row in range(sweep.rows):
            state = {self.rules[s][0]: given[self.rules[s][0]][row] for s in self.states}
            steps = range(sweep.steps if sweep.lengths is None else sweep.lengths[row])
            for t in steps[::-1] if sweep.reverse else steps:
                values = []
                for rule, operands in self.rules:
                    if callable(rule):
                        values.append(rule(*(values[k] for k in operands)))
                        continue
                    op, shape = self.leaves[rule]
                    where = {Op.INPUT: (t, row), Op.VECTOR: ...}.get(op, row)
                    values.append(
                        (state[rule] if rule in state else given[rule][where]).reshape(shape)
                    )
                state = dict(zip(state, (values[k] for k in self.news), strict=True))
                for k, y in enumerate(self.outputs):
                    deliver(f"y{k}", (t, row), values[y])
            for name, value in state.items():
                deliver(name, row, value)
        sum(terms).backward()
        return results, {name: tensor.grad.numpy() for name, tensor in given.items()}


def check(make_program, seed, dtype="float64", most=700, prepare=lambda array: array, threads=None):
    """`make_program` is a `ScanProgram`'s class. `prepare` may move each array elsewhere."""
    step = RandomStep(seed, most)
    used = step.recurrence.leaves
    wanted = frozenset(name for name in used if step.random.random() < 0.8)
    program = make_program(step.recurrence, dtype, wanted)
    tolerance = 1e-9 if dtype == "float64" else 2e-4
    for _ in range(2):
        sweep, arrays, gradients = step.call(dtype)
        results, derivatives = step.expected(sweep, arrays, gradients)
        arrays, gradients = ({n: prepare(a) for n, a in d.items()} for d in (arrays, gradients))
        got, tape = program.forward(sweep, arrays, threads)
        back = program.backward(sweep, arrays, tape, gradients, threads)
        assert got.keys() == results.keys()
        assert back.keys() == wanted | {name for name in results if name in used}
        for own, expected in (got, results), (back, derivatives):
            for name, value in own.items():
                scale = max(np.abs(expected[name]).max(initial=0), 1)
                np.testing.assert_allclose(
                    value, expected[name], 0, tolerance * scale, err_msg=name
                )
