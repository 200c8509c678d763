"""Seeded random specs, arguments and memory layouts against the NumPy oracles."""

import numpy as np
import pytest

import oracles
from nets import (
    SHIPPED,
    WIDTH,
    assert_close,
    assert_same_bits,
    random_input,
    random_net,
    random_state,
    run_checked,
)


def strided(array, random):
    """The same values, lying in memory in some other way."""
    if not array.ndim:
        return array
    order, strides = random.permutation(array.ndim), random.choice([1, 1, -1, 2, -3], array.ndim)
    store = np.full([abs(strides[k]) * array.shape[k] for k in order], 77, array.dtype)
    view = store.transpose(np.argsort(order))[tuple(slice(None, None, s) for s in strides)]
    view[...] = array
    return view


def random_options(random):
    direction = str(random.choice(["forward", "reverse", "bidirectional"]))
    return {
        "num_layers": random.integers(1, 4),
        "direction": direction,
        "layout": str(random.choice(["time_major", "batch_major", "packed"])),
        "merge": "sum" if direction == "bidirectional" and random.random() < 0.5 else "concat",
    }


def check_random_call(net, random):
    spec = net.spec
    steps, batch = random.choice([1, 2, 5, 12]), random.choice([1, 2, 3, 5, 8, 13, 19])
    x = random_input(net, steps, batch, seed=random)
    state = random_state(net, batch, random) if random.random() < 0.6 else None
    reset = random.random((steps, batch)) < 0.2 if random.random() < 0.4 else None
    lengths = None
    if spec.layout == "packed":
        lengths = np.sort(random.integers(0, steps + 1, batch))[::-1]
    elif random.random() < 0.6:
        lengths = strided(random.integers(0, steps + 1, batch, dtype=np.int32), random)
    y, final = oracles.run(spec, net.weights, x, state, lengths=lengths, reset=reset)

    def laid_out(array):
        if spec.layout == "packed":
            return strided(array[np.arange(steps)[:, None] < lengths], random)
        return strided(array.swapaxes(0, 1) if spec.layout == "batch_major" else array, random)

    x, state = laid_out(x), state and tuple(strided(array, random) for array in state)
    before = x.copy(), tuple(array.copy() for array in state or ())
    out = laid_out(np.full(y.shape, np.nan, spec.dtype)) if random.random() < 0.5 else None
    reset = None if reset is None else laid_out(reset)
    result = net(x, state, lengths=lengths, reset=reset, out=out)
    assert_close(result, (laid_out(y), final))
    assert out is None or result[0] is out
    assert_same_bits((x, state or ()), before)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", SHIPPED)
def test_stacks_layouts_and_strides(name, dtype, backend):
    random = np.random.default_rng([*name.encode(), *dtype.encode()])
    for _ in range(6):
        net = random_net(SHIPPED[name], backend, dtype=dtype, **random_options(random))
        for _ in range(3):
            check_random_call(net, random)


@pytest.mark.parametrize(
    "seed", [*range(24), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(24, 84))]
)
def test_sizes_and_biases(seed, backend):
    random = np.random.default_rng(seed)
    cell = list(SHIPPED.values())[seed % len(SHIPPED)]
    net = random_net(
        cell,
        backend,
        input_size=random.choice([1, 3, 8, 47, 64, 257]),
        hidden_size=random.choice([1, 4, 7, 16, 33, 47, 257]),
        bias=str(random.choice(["both", "input", "recurrent", "none"])),
        dtype=str(random.choice(["float32", "float64"])),
        **random_options(random),
    )
    for _ in range(3):
        check_random_call(net, random)


@pytest.mark.parametrize(("input_size", "hidden_size"), [(1, 1), (257, 47), (47, 257)])
@pytest.mark.parametrize("name", ["lstm", "gru-before"])
def test_awkward_sizes_over_many_steps_and_rows(name, input_size, hidden_size, backend):
    net = random_net(SHIPPED[name], backend, input_size, hidden_size)
    for steps, batch in (257, 1), (47, 5), (2, 257):
        run_checked(net, random_input(net, steps, batch), random_state(net, batch))


@pytest.mark.parametrize("layout", ["time_major", "batch_major"])
def test_unbatched_input_is_one_row(cell, layout, backend):
    net = random_net(cell, backend, layout=layout, direction="bidirectional")
    x, state, reset = random_input(net, 6, 1), random_state(net, 1), np.arange(6)[:, None] == 2
    y, final = oracles.run(net.spec, net.weights, x, state, lengths=[5], reset=reset)
    result = net(x[:, 0], tuple(a[:, 0] for a in state), lengths=5, reset=reset[:, 0])
    assert_close(result, (y[:, 0], tuple(a[:, 0] for a in final)))


@pytest.mark.parametrize("layout", ["time_major", "batch_major"])
@pytest.mark.parametrize("direction", ["forward", "bidirectional"])
def test_calls_of_one_shape_do_not_affect_each_other(cell, direction, layout, backend):
    random, results, expected = np.random.default_rng(0), [], []
    net = random_net(cell, backend, num_layers=2, direction=direction, layout=layout)
    axes = (1, 0, 2) if layout == "batch_major" else (0, 1, 2)
    for k in range(8):
        x = random_input(net, 3, 2, seed=random)
        state = random_state(net, 2, random) if k % 2 else ()
        y, final = oracles.run(net.spec, net.weights, x, state or None)
        expected.append((y.transpose(axes), final))
        x, *state = (strided(a, random) if k & 2 else a.copy() for a in (x.transpose(axes), *state))
        results.append(net(x, tuple(state) or None))
    assert_close(tuple(results), tuple(expected))


@pytest.mark.parametrize("shape", [(1, 4, WIDTH), (5, 1, WIDTH), (5, 4, 1), (1, 1, 1)])
def test_zero_strides(shape, backend):
    net = random_net(SHIPPED["lstm"], backend, num_layers=2)
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    state = (np.broadcast_to(np.float32(0.3), (2, 4, WIDTH)),) * 2
    run_checked(
        net,
        np.broadcast_to(x, (5, 4, WIDTH)),
        state,
        lengths=np.broadcast_to(4, 4),
        reset=np.broadcast_to((np.arange(5) == 2)[:, None], (5, 4)),
    )


def test_arrays_that_are_not_aligned(backend):
    net = random_net(SHIPPED["lstm"], backend)
    records = np.zeros((5, 3), [("flag", "?"), ("x", "f4", WIDTH), ("y", "f4", WIDTH)])
    records["x"] = random_input(net, 5, 3)
    y, _ = run_checked(net, records["x"])
    net(records["x"], out=records["y"])
    assert_same_bits(records["y"], y)
    assert not records["flag"].any()


def test_out_leaves_its_surroundings_alone(cell, backend):
    net = random_net(cell, backend, direction="bidirectional")
    x, canvas = random_input(net, 4, 5), np.full((6, 7, net.spec.output_size + 32), 9, np.float32)
    expected = canvas.copy()
    expected[1:5, 1:6, 16:-16] = net(x, lengths=[4, 0, 2, 4, 1])[0]
    net(x, lengths=[4, 0, 2, 4, 1], out=canvas[1:5, 1:6, 16:-16])
    assert_same_bits(canvas, expected)


@pytest.mark.parametrize("direction", ["forward", "reverse"])
def test_out_may_overlap_the_input(direction, backend):
    net = random_net(SHIPPED["gru"], backend, num_layers=2, direction=direction)
    x = random_input(net, 40, 3)
    expected = net(x)
    assert_same_bits(net(x, out=x[::-1]), expected)
