"""Cells drawn at random from every operation of the language, and problems for them."""

import random
from dataclasses import dataclass

import recurra
from gradients import random_problem
from plain_cells import plain_math

# Each takes the maths (Recurra's or NumPy's) and values. Operands are kept within each function's
# domain, and thresholds are odd numbers, so that rounding never decides a comparison.
ELEMENTWISE = [
    lambda m, a, b, c: a + b,
    lambda m, a, b, c: a - b,
    lambda m, a, b, c: 0.3 - a,
    lambda m, a, b, c: -a + (+b),
    lambda m, a, b, c: m.tanh(a) * b,
    lambda m, a, b, c: a / (1.5 + b * b),
    lambda m, a, b, c: 2 / (1 + abs(a)),
    lambda m, a, b, c: m.tanh(a) ** 3 + m.atan(2 * b),
    lambda m, a, b, c: (1 + a**2) ** -0.7,
    lambda m, a, b, c: m.minimum(a, b),
    lambda m, a, b, c: m.maximum(a, b) + m.maximum(0.113, c),
    lambda m, a, b, c: m.where(a < b + 0.137, b, c),
    lambda m, a, b, c: m.where((a >= 0.071) & ~(b > 0.213), c, 0.5),
    lambda m, a, b, c: m.where((a <= -0.171) | (b > 0.313), -1, c),
    lambda m, a, b, c: ((a > 0.019) == (b > 0.023)) * c,
    lambda m, a, b, c: ((a > 0.019) != (b > 0.023)) * 0.5 + c,
    lambda m, a, b, c: m.clip(a, -0.417, 0.613),
    lambda m, a, b, c: m.sqrt(a * a + 0.5),
    lambda m, a, b, c: m.exp(-a * a) * m.erf(b + 1),
    lambda m, a, b, c: m.expm1(m.tanh(a)),
    lambda m, a, b, c: m.log(a * a + 0.5),
    lambda m, a, b, c: m.log1p(a * a),
    lambda m, a, b, c: m.sigmoid(a) * b + (1 - m.sigmoid(a)) * c,
    lambda m, a, b, c: m.sin(3 * a) * m.cos(b),
    lambda m, a, b, c: m.relu(a) + m.floor(b + 0.371) * 0.25,
    lambda m, a, b, c: m.leaky_relu(a),
    lambda m, a, b, c: m.elu(a),
    lambda m, a, b, c: m.softplus(a),
    lambda m, a, b, c: m.log_sigmoid(a),
    lambda m, a, b, c: m.softsign(a),
    lambda m, a, b, c: m.silu(a),
    lambda m, a, b, c: m.gelu(a),
    lambda m, a, b, c: m.hard_sigmoid(3.1 * a),
    lambda m, a, b, c: m.normalize(a, 0.1),
    lambda m, a, b, c: a.mean(),
    lambda m, a, b, c: m.tanh(a.sum() * a.width**-0.5) * b,
]


@dataclass(frozen=True)
class RandomCell(recurra.Cell):
    seed: int
    declared: tuple
    further: tuple  # (name, width) of each further input
    output_width: int | None  # None: the first state is the output

    @property
    def states(self):
        return self.declared

    @property
    def inputs(self):
        return dict(self.further)

    def step(self, p, x, *states, **inputs):
        return _Drawing(self, recurra.math, p).step(x, states, inputs)

    def plain_step(self, p, x, *states, **inputs):
        return _Drawing(self, plain_math, p).step(x, states, inputs)


class _Drawing:
    """One run of a random cell. Its choices depend only on the seed and on widths."""

    def __init__(self, cell, math, p):
        self.cell, self.math, self.p = cell, math, p
        self.random = random.Random(cell.seed)
        self.values, self.unused = [], []

    def step(self, x, states, inputs):
        self.keep(x, *states, *inputs.values())
        moves = [self.elementwise] * 5 + [self.linear] * 3 + [self.split, self.concat, self.vector]
        for _ in range(self.random.randint(2, 14)):
            self.keep(*self.random.choice(moves)())
        widths = [state.width for state in states]
        widths = [self.cell.output_width, *widths] if self.cell.output_width else widths
        results = [self.fitted(self.take(), width) for width in widths]
        while self.unused and self.random.random() < 0.9:  # now and then a value is left unused
            k = self.random.randrange(len(results))
            results[k] = results[k] + self.fitted(self.take(), widths[k])
        results = [self.math.tanh(r) if self.random.random() < 0.8 else r for r in results]
        for k, state in enumerate(states, len(results) - len(states)):
            odd = self.random.random()
            if odd < 0.2:  # a state that is kept, is the same in every unit, or takes another's
                twin = self.random.choice([s for s in states if s.width == state.width])
                results[k] = state if odd < 0.04 else results[k].mean() if odd < 0.1 else twin
        return tuple(results)

    def keep(self, *values):
        self.unused += range(len(self.values), len(self.values) + len(values))
        self.values += values

    def take(self, fits=lambda value: True):
        """A value that fits, by preference one that nothing has used yet."""
        fitting = [k for k, value in enumerate(self.values) if fits(value)]
        fresh = [k for k in fitting if k in self.unused]
        k = self.random.choice(fresh if fresh and self.random.random() < 0.8 else fitting)
        self.unused = [other for other in self.unused if other != k]
        return self.values[k]

    def name(self, kind, *shape):
        """One of two names for each shape, so that weights are often shared."""
        return "_".join(map(str, (kind, *shape, self.random.randrange(2))))

    def product(self, value, width, gates=1):
        name, bias = self.name("m", gates * width, value.width), self.random.random() < 0.7
        scale = min(1, (self.p.hidden_size / value.width) ** 0.5)
        return self.p.linear(name, value, gates, width=width, bias=bias) * scale

    def fitted(self, value, width):
        return value if value.width == width else self.product(value, width)

    def elementwise(self):
        a = self.take()
        b, c = (self.take(lambda value: value.width in (a.width, 1)) for _ in range(2))
        return [self.random.choice(ELEMENTWISE)(self.math, a, b, c)]

    def linear(self):
        width = self.random.choice([self.p.hidden_size] * 3 + [1, self.values[0].width])
        gates = self.random.randint(1, 3)
        result = self.product(self.take(), width, gates)
        if self.random.random() < 0.4:
            result = result + self.product(self.take(), width, gates)
        if self.random.random() < 0.2:
            result = self.math.normalize(result, 0.1)
        return result.split(gates)

    def split(self):
        value = self.take()
        return value.split(self.random.choice([n for n in (2, 3) if value.width % n == 0] or [1]))

    def concat(self):
        return [self.math.concat(*(self.take() for _ in range(self.random.randint(1, 3))))]

    def vector(self):
        value = self.take()
        width = self.random.choice([value.width, value.width, 1])
        vector = self.p.vector(self.name("v", width), width=width)
        offset = self.p.bias(self.name("b", width), width=width)
        return self.random.choice([[value * vector + offset], [value - offset, vector]])


def random_cell_problem(seed, sizes=(1, 2, 3, 4, 6, 9), batches=(1, 2, 3), dtype="float64"):
    """A random cell in a random time-major stack, with random data."""
    draw = random.Random(f"problem {seed}")
    hidden = draw.choice(sizes)
    states = tuple(
        recurra.State(f"s{k}", draw.choice([0, 0, 0.5]), draw.choice([None, None, 1, 2 * hidden]))
        for k in range(draw.randint(1, 3))
    )
    further = tuple((name, draw.choice([1, hidden])) for name in "ab"[: draw.choice([0, 0, 1, 2])])
    cell = RandomCell(seed, states, further, draw.choice([None, None, hidden, draw.choice(sizes)]))
    direction = draw.choice(["forward", "reverse", "bidirectional"])
    spec = recurra.Spec(
        cell,
        draw.choice(sizes),
        hidden,
        draw.choice([1, 1, 2, 3]),
        direction=direction,
        merge=draw.choice(["concat", "sum"]) if direction == "bidirectional" else "concat",
        bias=draw.choice(["both", "both", "none"]),
        dtype=dtype,
    )
    steps, batch = draw.randint(1, 5), draw.choice(batches)
    lengths = draw.choice([None, [draw.randint(0, steps) for _ in range(batch)]])
    resets, state = draw.random() < 0.4, draw.random() < 0.8
    return random_problem(
        spec, steps, batch, seed=seed, lengths=lengths, resets=resets, state=state
    )
