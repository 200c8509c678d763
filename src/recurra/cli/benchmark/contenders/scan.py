"""JAX: a compiled scan, with the input's share of each step hoisted out of it."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import sigmoid, standardize

from recurra.cli.benchmark.job import BenchmarkJob, Run
from recurra.cli.benchmark.workloads import GRU, LSTM, RNN, CellName, Task

Weights = dict[str, Any]


def compiled(job: BenchmarkJob) -> Run:
    x, dy, weights = jax.device_put((job.x, job.dy, job.weights), jax.devices("cpu")[0])
    zeros = tuple(np.zeros((x.shape[1], width), np.float32) for width in job.spec.state_sizes)
    states = jax.device_put({s: zeros for layer in job.suffixes for s in layer}, x.device)

    @jax.jit  # type: ignore[untyped-decorator]
    def gradients(x: Any, weights: Weights, dy: Any) -> list[Any]:
        _, pull_back = jax.vjp(lambda x, w: _stack(job, w, x, states)[0], x, weights)
        dx, by_name = pull_back(dy)
        return [dx, *map(by_name.get, job.weights)]

    if job.task is Task.TRAIN:
        return lambda: list(jax.block_until_ready(gradients(x, weights, dy)))
    forward, streaming = jax.jit(functools.partial(_stack, job, weights)), job.task is Task.STREAM

    def infer() -> list[Any]:
        y, finals = forward(x, states)
        if streaming:
            states.update(finals)
        return [y.block_until_ready()]

    return infer


def _stack(job: BenchmarkJob, weights: Weights, x: Any, states: Weights) -> tuple[Any, Weights]:
    cell, finals = job.workload.cell, {}
    live = None if job.lengths is None else np.arange(len(x))[:, None, None] < job.lengths[:, None]
    for layer in job.suffixes:
        outputs = []
        for direction, suffix in enumerate(layer):
            own = {name.removesuffix(suffix): weight for name, weight in weights.items()}
            step, frames = functools.partial(_masked, cell, own), (_project(own, "ih", x), live)
            finals[suffix], y = jax.lax.scan(step, states[suffix], frames, reverse=direction == 1)
            outputs.append(y)
        x = jnp.concatenate(outputs, axis=2)
    return x, finals


def _masked(cell: CellName, own: Weights, state: Any, frame: Any) -> tuple[Any, Any]:
    projected, live = frame
    new = _step(cell, own, projected, *state)
    if live is None:
        return new, new[0]
    return jax.tree.map(functools.partial(jnp.where, live), new, state), jnp.where(live, new[0], 0)


def _step(cell: CellName, own: Weights, now: Any, h: Any, c: Any = None) -> tuple[Any, ...]:
    past = _project(own, "hh", h)
    if cell is RNN:
        return (jnp.tanh(now + past),)
    if cell is GRU:
        split = 2 * h.shape[1]
        r, z = jnp.split(sigmoid(now[:, :split] + past[:, :split]), 2, axis=1)
        return (z * h + (1 - z) * jnp.tanh(now[:, split:] + r * past[:, split:]),)
    i, f, g, o = jnp.split(now + past, 4, axis=1)
    c = c * sigmoid(f) + jnp.tanh(g) * sigmoid(i)
    return jnp.tanh(c if cell is LSTM else _norm(own, "c", c)) * sigmoid(o), c


def _project(own: Weights, name: str, value: Any) -> Any:
    product = value @ own[f"weight_{name}"].T
    return _norm(own, name, product) if f"gain_{name}" in own else product + own[f"bias_{name}"]


def _norm(own: Weights, name: str, value: Any) -> Any:
    return standardize(value, epsilon=1e-5) * own[f"gain_{name}"] + own[f"bias_{name}"]
