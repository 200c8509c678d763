"""Cells with axes, each written once for Recurra and for plain NumPy; and problems for them."""

from dataclasses import dataclass, replace
from types import SimpleNamespace

import numpy as np

import oracles
import recurra
import recurra.train
from gradients import Problem
from plain_cells import PlainParameters, plain_math, row
from recurra import Fixed, State


class Both(recurra.Cell):
    """`equations` takes the maths, Recurra's or NumPy's, ahead of a step's arguments."""

    def step(self, p, x, *states, **inputs):
        return self.equations(recurra.math, p, x, *states, **inputs)

    def __repr__(self):
        return type(self).__name__


@dataclass(frozen=True, repr=False)
class Mamba2(Both):
    heads: int = 2
    head_size: int = 3
    state_size: int = 4

    @property
    def states(self):
        channels = self.heads * self.head_size + 2 * self.state_size
        matrices = self.heads, self.head_size, self.state_size
        return State("memory", shape=matrices), State("window", shape=(3, channels))

    def equations(self, m, p, x, memory, window):
        inner, n, heads = self.heads * self.head_size, self.state_size, self.heads
        projected = p.linear("in", x, width=2 * inner + 2 * n + heads, bias=False)
        gate, mixed, dt = projected.split([inner, inner + 2 * n, heads])
        taps = m.concat(window, mixed[None], axis=0)
        u, b, c = m.silu((taps * p.array("conv", taps.shape)).sum(0)).split([inner, n, n])
        dt, u = m.softplus(dt + p.vector("dt", width=heads)), u.reshape(heads, -1)
        decay = m.exp(-dt * m.exp(p.vector("a", width=heads)))
        memory = decay[:, None, None] * memory + m.outer(dt[:, None] * u, b)
        y = (memory @ c + p.array("d", (heads, 1)) * u).reshape(-1) * m.silu(gate)
        return p.linear("out", y / m.sqrt((y * y).mean() + 0.1), bias=False), memory, taps[1:]


@dataclass(frozen=True, repr=False)
class LiquidTimeConstant(Both):
    unfolds: int = 2

    def equations(self, m, p, x, v):
        def synapses(name, source):
            shape = source.width, p.hidden_size
            w, sigma, mu, e = (p.array(f"{name}_{k}", shape) for k in ("w", "sigma", "mu", "e"))
            active = m.softplus(w) * m.sigmoid(sigma * (source[:, None] - mu))
            return (active * e).sum(0), active.sum(0)

        sensed, open_gates = synapses("sensory", x)
        leak, capacity = m.softplus(p.vector("leak")), m.softplus(p.vector("cm")) * self.unfolds
        for _ in range(self.unfolds):
            current, gates = synapses("inter", v)
            top = capacity * v + leak * p.vector("rest") + current + sensed
            v = top / (capacity + leak + gates + open_gates)
        return v


class Decoder(Both):
    """Attends to a fixed memory, feeds back the embedding of its best word, and has 3 outputs."""

    states = (State("h"), State("word", 2, width=1))
    inputs = {"memory": Fixed((4, 3)), "scale": Fixed(1)}  # noqa: RUF012

    def equations(self, m, p, x, h, word, memory, scale):
        keys = m.tanh(p.linear("keys", memory) + p.linear("query", h))
        attention = m.softmax(keys @ p.vector("score") * scale)
        embedded = p.array("embedding", (5, 2))[m.floor(word[0])].reshape(-1)
        h = m.tanh(p.linear("hh", m.concat(x, h, attention @ memory, embedded)))
        logits = p.linear("words", h, width=5)
        return (h, attention, logits - m.logsumexp(logits)), h, logits.argmax()


class Filter(Both):
    """A covariance that starts as the identity, a matrix for an input, and grouped products."""

    states = (State("mean", [0.5, -1, 0], width=3), State("cov", np.eye(3), shape=(3, 3)))
    inputs = {"sensors": (2, 3), "gain": 1}  # noqa: RUF012

    def equations(self, m, p, x, mean, cov, sensors, gain):
        motion = p.array("motion", (3, 3))
        cov = m.tanh(motion @ cov @ motion.T + sensors.T @ sensors * gain)
        groups = m.einsum("gij,gj->ig", p.array("grouped", (2, 2, 3)), sensors @ cov)
        mean = m.tanh(p.linear("w", m.concat(x, mean), width=3) + cov[::-1, 1] * groups.min())
        mixed = m.concat(m.normalize(cov, 0.1).max(0, keepdims=True), mean[None], axis=0)
        return mixed.transpose(1, 0), mean, cov


CELLS = [Mamba2(), LiquidTimeConstant(), Decoder(), Filter()]


def several(y):
    return y if type(y) is tuple else (y,)


class AxesProblem(Problem):
    def loss(self, backend):
        y, state, _ = self.forward(backend)
        pairs = zip((*several(y), *state), (*several(self.dy), *self.dstate), strict=True)
        return sum(np.vdot(value, gradient) for value, gradient in pairs)

    def call(self):
        """The arguments of a net's call."""
        options = {"lengths": self.lengths, "reset": self.reset, "inputs": self.inputs}
        return {"x": self.arrays["x"], "state": self.state, **options}

    def net(self, **options):
        return recurra.Net(self.spec, self.weights, **options)


def shape_of(form):
    return tuple(np.atleast_1d(getattr(form, "shape", form)))


def problem_for(spec, steps=5, batch=3, *, lengths=None, resets=False, state=True):
    """Time-major, with random data."""
    random = np.random.default_rng(0)

    def draw(*shape):
        return random.standard_normal(shape).astype(spec.dtype)

    arrays = {"x": draw(steps, batch, spec.input_size)}
    arrays |= {name: draw(*each.shape) * 0.4 for name, each in spec.parameters.items()}
    for name, form in spec.cell.inputs.items():
        leading = (batch,) if isinstance(form, Fixed) else (steps, batch)
        arrays[f"input:{name}"] = draw(*leading, *shape_of(form))
    rows = spec.num_layers * spec.directions, batch
    for k, shape in enumerate(spec.state_shapes if state else ()):
        arrays[f"state:{k}"] = random.uniform(0.2, 1.9, rows + shape).astype(spec.dtype)
    dstate = tuple(draw(*rows, *shape) for shape in spec.state_shapes)
    reset = random.random((steps, batch)) < 0.3 if resets else None
    problem = AxesProblem(spec, arrays, None, dstate, lengths, reset)
    dy = tuple(draw(min(steps, spec.output_len or steps), batch, n) for n in output_widths(spec))
    return replace(problem, dy=dy if len(dy) > 1 else dy[0])


def output_widths(spec):
    widths = {Decoder: [spec.hidden_size, 4, 5], Filter: [6]}.get(type(spec.cell))
    copies = spec.directions if spec.merge == "concat" else 1
    return [copies * width for width in widths or [spec.hidden_size]]


def run_plainly(problem):
    """Each output and then each final state, from the cell's own Python on NumPy arrays."""
    spec, x = problem.spec, problem.arrays["x"]
    shapes = [[n or spec.hidden_size for n in s.shape or [s.width]] for s in spec.cell.states]

    def step(cell, weights, x, *states, **inputs):
        p = PlainParameters(weights, spec.hidden_size)
        given = [row(state).reshape(shape) for state, shape in zip(states, shapes, strict=True)]
        inputs = {name: row(value) for name, value in inputs.items()}
        results = several(cell.equations(plain_math, p, row(x), *given, **inputs))
        output = several(results[0])[int(weights.get("wanted", 0))]
        return np.ravel(output), [np.ravel(np.asarray(new)) for new in results[-len(states) :]]

    inputs = {
        name: np.broadcast_to(array, (*x.shape[:2], *shape_of(spec.cell.inputs[name])))
        for name, array in (problem.inputs or {}).items()
    }
    state = problem.state and [array.reshape(*array.shape[:2], -1) for array in problem.state]
    options = {"lengths": problem.lengths, "reset": problem.reset, "inputs": inputs, "step": step}
    outputs, last = [], f"wanted_l{spec.num_layers - 1}"
    for k, width in enumerate(output_widths(spec)):
        one = SimpleNamespace(**vars(spec) | {"output_size": width})
        weights = problem.weights | {last: k, f"{last}_reverse": k}
        y, final = oracles.run(one, weights, x, state, **options)
        outputs.append(y)
    return [*outputs, *(a.reshape(*a.shape[:2], *s) for a, s in zip(final, shapes, strict=True))]
