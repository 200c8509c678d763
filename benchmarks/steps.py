"""Step functions through `recurra.torch.scan`, against a PyTorch loop and a compiled JAX scan.

    python benchmarks/steps.py [STEP ...] [--threads 1]

Each step is written once, with `m` for either library's functions. A product that needs no state is
left outside it, as a careful user would leave it. Training finds the gradient of every array. The
last row compares a scan over `nn.LSTMCell` with Recurra's built-in layer.
"""

import argparse
import functools
import os
from types import SimpleNamespace

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map

import recurra.torch
from recurra.base.timing import in_turns

random = np.random.default_rng(0)


def gaussian(*shape, spread=1.0):
    return random.normal(0, spread, shape).astype(np.float32)


def between(low, high, *shape):
    return random.uniform(low, high, shape).astype(np.float32)


def weight(rows, columns):
    return gaussian(rows, columns, spread=0.7 / rows**0.5)


def spiking():
    """Leaky neurons with soft spikes, 256 units, 200 x 32"""

    def step(m, w, state, current):
        voltage, spikes = state
        voltage = 0.9 * voltage * (1 - spikes) + current + spikes @ w
        spikes = m.sigmoid(4 * (voltage - 1))
        return (voltage, spikes), spikes

    init = gaussian(32, 256), between(0, 1, 32, 256)
    return step, weight(256, 256), init, gaussian(200, 32, 256)


def liquid():
    """A liquid time-constant cell, 32 units, 4 unfolds, 50 x 32"""

    def step(m, w, v, x):
        middle, slope, strength, reversal = w
        for _ in range(4):
            synapses = strength * m.sigmoid(slope * (v[:, :, None] - middle))
            v = (v + x + (synapses * reversal).sum(1)) / (2 + synapses.sum(1))
        return v, v

    w = gaussian(32, 32), between(1, 3, 32, 32), between(0, 0.3, 32, 32), gaussian(32, 32)
    return step, w, gaussian(32, 32), gaussian(50, 32, 32)


def selective():
    """Mamba's selective scan, 1536 x 16, 512 x 1"""

    def step(m, rates, h, x):
        signal, dt, write, read = x
        h = h * m.exp(rates * dt[:, :, None]) + (signal * dt)[:, :, None] * write[:, None, :]
        return h, m.einsum("bcn,bn->bc", h, read)

    xs = gaussian(512, 1, 1536), between(0, 0.1, 512, 1, 1536), *gaussian(2, 512, 1, 16)
    return step, between(-16, -1, 1536, 16), gaussian(1, 1536, 16), xs


def delta():
    """The gated delta rule, 16 x 128 x 128, 256 x 1"""

    def step(m, _, memory, x):
        query, key, value, keep = x
        memory = memory * keep[:, :, None, None]
        error = value - m.einsum("bhkv,bhk->bhv", memory, key)
        memory = memory + m.einsum("bhk,bhv->bhkv", key, error)
        return memory, m.einsum("bhkv,bhk->bhv", memory, query)

    xs = *gaussian(3, 256, 1, 16, 128, spread=0.08), between(0.8, 1, 256, 1, 16)
    return step, (), gaussian(1, 16, 128, 128, spread=0.1), xs


def kalman():
    """A Kalman filter with 4 states, 200 x 64"""

    def step(m, w, belief, seen):
        (motion, sensor, noise), (mean, covariance) = w, belief
        mean = mean @ motion
        covariance = m.einsum("ji,bjk->bik", motion, covariance) @ motion + noise
        cross = covariance @ sensor
        gain = cross / (cross @ sensor + 1)[:, None]
        mean = mean + gain * (seen - mean @ sensor)[:, None]
        return (mean, covariance - gain[:, :, None] * cross[:, None, :]), mean

    unit = np.eye(4, dtype=np.float32)
    init = gaussian(64, 4), np.tile(unit, (64, 1, 1))
    return step, (weight(4, 4), gaussian(4), unit / 10), init, gaussian(200, 64)


def catchment():
    """A rainfall-runoff model of three stores, 730 x 100"""

    def step(m, w, stores, weather):
        (capacity, shape, fast, slow), (soil, upper, lower), (rain, heat) = w, stores, weather
        recharge = rain * m.sigmoid(shape * m.log(soil / capacity + 0.001))
        soil = soil + rain - recharge - heat * m.tanh(soil / capacity)
        seepage = 0.1 * m.tanh(upper)
        quick, base = fast * (upper + recharge), slow * (lower + seepage)
        return (soil, upper + recharge - quick - seepage, lower + seepage - base), quick + base

    w = between(5, 9, 100), between(1, 2, 100), between(0.1, 0.3, 100), between(0.01, 0.1, 100)
    return step, w, tuple(between(1, 2, 3, 100)), (between(0, 2, 730, 100), between(0, 1, 730, 100))


def wide():
    """A plain RNN of 1,024 units, 20 x 64"""

    def step(m, w, h, x):
        h = m.tanh(x + h @ w)
        return h, h

    return step, weight(1024, 1024), gaussian(64, 1024), gaussian(20, 64, 1024)


STEPS = {f.__name__: f for f in (spiking, liquid, selective, delta, kalman, catchment, wide)}


def on_torch(backend, problem, training):
    step, *arrays = problem
    w, init, xs = tensors = tree_map(lambda a: torch.tensor(a, requires_grad=training), arrays)

    def run():
        with torch.set_grad_enabled(training):
            ys = recurra.torch.scan(functools.partial(step, torch, w), init, xs, backend=backend)[1]
        return torch.autograd.grad(ys, tree_leaves(tensors), ys.detach()) if training else [ys]

    return run


def on_jax(problem, training):
    import jax

    step, *arrays = problem
    m = SimpleNamespace(**vars(jax.numpy), sigmoid=jax.nn.sigmoid)

    def outputs(arrays):
        return jax.lax.scan(functools.partial(step, m, arrays[0]), *arrays[1:])[1]

    compiled = jax.jit(jax.grad(lambda a: (outputs(a) ** 2).sum() / 2) if training else outputs)
    arrays = jax.tree.map(jax.numpy.asarray, arrays)
    return lambda: jax.tree.leaves(jax.block_until_ready(compiled(arrays)))


def compared(problem, training):
    calls = {backend: on_torch(backend, problem, training) for backend in ("cpu", "loop")}
    calls["jax"] = on_jax(problem, training)
    for ours, theirs in zip(calls["cpu"](), calls["jax"](), strict=True):
        np.testing.assert_allclose(ours, theirs, 0, 1e-3 * np.abs(theirs).max())
    times = in_turns(calls, 0.3)
    gains = (f"{times[peer] / times['cpu']:.1f}x" for peer in ("loop", "jax"))
    return f"{times['cpu'] * 1e3:.1f}", *gains


def traced_over_built_in(training):
    cell, layer = torch.nn.LSTMCell(128, 128), recurra.torch.LSTM(128, 128)
    xs, zeros = torch.randn(100, 32, 128), torch.zeros(32, 128)

    def step(state, x):
        state = cell(x, state)
        return state, state[0]

    def timed(outputs):
        with torch.set_grad_enabled(training):
            ys = outputs()
        return training and ys.backward(ys.detach())

    traced = functools.partial(timed, lambda: recurra.torch.scan(step, (zeros, zeros), xs)[1])
    times = in_turns({"traced": traced, "built-in": lambda: timed(lambda: layer(xs)[0])}, 0.5)
    return times["traced"] / times["built-in"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("steps", nargs="*", metavar="STEP", help=f"any of {', '.join(STEPS)}")
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    if unknown := set(arguments.steps) - set(STEPS):
        parser.error(f"no such step: {', '.join(sorted(unknown))}")
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: arguments.threads])  # for JAX
    torch.set_num_threads(arguments.threads)
    columns = "Step; steps x rows", "Inference, ms", "Loop", "JAX", "Training, ms", "Loop", "JAX"
    print("|", " | ".join(columns), "|\n" + "|---" * len(columns) + "|")
    for make in map(STEPS.get, arguments.steps or STEPS):
        problem = make()
        cells = make.__doc__, *compared(problem, False), *compared(problem, True)
        print("|", " | ".join(cells), "|", flush=True)
    ratios = map(traced_over_built_in, (False, True))
    print("\nA traced LSTM takes {:.2f} and {:.2f} times the built-in one's time.".format(*ratios))


if __name__ == "__main__":
    main()
