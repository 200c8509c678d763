"""The stress run's random specs and calls, in every precision.

Each result is compared with the reference back end. Where rounding could decide a comparison inside
the cell, it is compared, bit for bit, with a second run on zeroed scratch memory instead.
"""

import contextlib
import random
from dataclasses import replace
from unittest import mock

import numpy as np

import nets
import recurra
from guards import Guard, strided
from levels import LEVELS, MATRIX_LEVELS
from random_cells import random_cell_problem
from recurra import cells
from recurra.backends.cpu import plan, program
from recurra.base.limits import dtype_named

SIZES = (1, 2, 3, 4, 5, 7, 8, 9, 12, 15, 16, 17, 20, 25, 31, 33, 48, 65)
SMOOTH = [cells.RNN(), cells.GRU(), cells.GRU(reset="before"), cells.AUGRU(), cells.MinGRU()]
SMOOTH += [cells.LSTM(), cells.LSTM(peepholes=True, proj_size=5)]
OTHERS = [*nets.SHIPPED.values(), cells.LSTM(gate_clip=0.7, coupling="forget_from_input")]
PRECISIONS = [{"dtype": name} for name in ("float32", "float64", "float64", "float16", "bfloat16")]
PRECISIONS += [{"weight_dtype": name} for name in ("float16", "bfloat16", "int8")]
TOLERANCE = {"float64": 1e-7, "float32": 1e-4, "float16": 4e-3, "bfloat16": 3e-2, "int8": 1e-1}


def random_spec(draw):
    if draw.random() < 0.4:
        spec = random_cell_problem(draw.getrandbits(32), SIZES[:-3], dtype="float32").spec
    else:
        cell, hidden = draw.choice(draw.choice([SMOOTH, OTHERS])), draw.choice([*SIZES, 131])
        direction = draw.choice(["forward", "forward", "reverse", "bidirectional"])
        spec = recurra.Spec(
            cell, draw.choice(SIZES), hidden, draw.randint(1, 3), direction=direction
        )
    options = [
        {"layout": draw.choice(["batch_major", "packed"])},
        {"bias": draw.choice(["input", "recurrent", "none"])},
        {"merge": "sum"},
        {"merge_at": "end"},
        {"input_mode": "skip", "input_size": spec.hidden_size},
        {"fill": draw.choice([-2.5, np.nan])},
        {"output_len": draw.randint(1, 4)},
        {"dropout": 0.3, "input_dropout": 0.2},
        {"zoneout": 0.25},
    ]
    for option in (option for option in options if draw.random() < 0.3):
        with contextlib.suppress(ValueError):  # it does not go with the rest
            spec = replace(spec, **option)
    return replace(spec, **draw.choice(PRECISIONS))


def random_call(draw, spec):
    rng, dtype = np.random.default_rng(draw.getrandbits(32)), dtype_named(spec.dtype)
    steps, batch = draw.randint(0, 5), draw.randint(0, 15)
    if (odd := draw.random()) < 0.04:  # past a chunk of steps, or a group of rows
        steps, batch = (draw.randint(30, 110), draw.randint(1, 3))[:: 1 if odd < 0.01 else -1]
    leading = (batch, steps) if spec.layout == "batch_major" else (steps, batch)
    lengths = rng.integers(0, steps + 1, batch) if draw.random() < 0.6 else None
    if spec.layout == "packed":
        lengths = np.sort(rng.integers(0, steps + 1, batch))[::-1]
        leading = (int(lengths.sum()),)

    def data(*shape, low=-1):
        array = strided(draw, rng.uniform(low, 1, shape).astype(dtype))
        array.flags.writeable = False
        return array

    rows = spec.num_layers * spec.directions, batch
    state = tuple(data(*rows, width, low=0.2) for width in spec.state_sizes)
    return {
        "x": data(*leading, spec.input_size),
        "state": state if draw.random() < 0.6 else None,
        "lengths": lengths,
        "reset": strided(draw, rng.random(leading) < 0.2) if draw.random() < 0.3 else None,
        "inputs": {n: data(*leading, w) for n, w in spec.cell.inputs.items()} or None,
    }


def infer(net, call, seed, _):
    y, state = net(**call)
    if seed % 3 == 0:
        y, state = net(**call, out=strided(random.Random(seed), np.zeros_like(y)))
    return [y, *state]


def stream(net, call, *_):
    x, inputs, major = call["x"], call["inputs"], net.spec.layout == "batch_major"
    own = net.stream(x.shape[not major])

    def frame(array, step):
        return array[:, step] if major else array[step]

    ys = [
        own.step(frame(x, t), inputs=inputs and {n: frame(a, t) for n, a in inputs.items()})
        for t in range(min(x.shape[major], 3))
    ]
    return [*ys, *own.state]


def train(net, call, seed, choice):
    recompute = 2 if seed % 4 == 0 and call["x"].size < 3000 else None
    y, state, tape = recurra.train.forward(
        net.spec, net.weights, **call, seed=seed, recompute=recompute, **choice
    )
    dy = np.random.default_rng(seed).uniform(-1, 1, y.shape).astype(y.dtype)
    dx, dstate, dinputs = tape.backward_data(strided(random.Random(seed), dy), state)
    return [y, *state, dx, *dstate, *(dinputs or {}).values(), *tape.backward_weights().values()]


def run_spec(seed, cases, counts):
    draw = random.Random(seed)
    spec, level = random_spec(draw), draw.choice(list(LEVELS))
    tolerance = TOLERANCE["int8" if spec.weight_dtype == "int8" else spec.dtype]
    run_calls(draw, spec, level, tolerance, seed, cases, counts)


def run_bfloat16_products(seed, cases, counts):
    draw = random.Random(seed)
    spec, level = random_spec(draw), draw.choice(list(MATRIX_LEVELS))
    precisions = {"amx": ["medium", "high"], "amx-six": ["highest"]}.get(level, ["medium"])
    precision = draw.choice(precisions)
    spec = replace(spec, dtype="float32", weight_dtype=None, matmul_precision=precision)
    tolerance = TOLERANCE["bfloat16" if precision == "medium" else "float32"]
    with mock.patch.object(plan, "in_place_records", lambda *_: 0):  # those are never rounded
        run_calls(draw, spec, level, tolerance, seed, cases, counts)


def run_calls(draw, spec, level, tolerance, seed, cases, counts):
    algorithm = draw.choice(["auto"] * 6 + ["standard", "persistent_static", "persistent_static"])
    choice, plain = {"backend": "cpu", "algorithm": algorithm}, {"backend": "reference"}
    print(
        seed,
        level,
        algorithm,
        spec.cell.__class__.__name__,
        spec.dtype,
        spec.weight_dtype,
        flush=True,
    )
    tasks = [infer] * 3 + [train] * (not spec.weight_dtype and draw.random() < 0.6)
    tasks += [stream] * (spec.direction == "forward" and spec.layout != "packed")
    # Small calls are to be divided among threads, and into pieces, as large ones are.
    work = {"_WORK_PER_THREAD": 1, "_WORK_PER_RETURN": draw.choice([1 << 32, 1 << 32, 200_000])}
    guard, hardware = Guard(draw), (MATRIX_LEVELS | LEVELS)[level]
    with (
        mock.patch.multiple(plan, **work),
        mock.patch.object(
            program,
            "host",
            lambda: hardware._replace(l2_bytes=1 << (14 + 7 * (algorithm != "auto"))),
        ),
        guard.active(),
        np.errstate(all="ignore"),
    ):
        weights = nets.random_weights(replace(spec, dtype=spec.compute_dtype), seed)
        net, twin = recurra.Net(spec, weights, **choice), recurra.Net(spec, weights, **plain)
        for _ in range(cases):
            task, call, own = draw.choice(tasks), random_call(draw, spec), draw.getrandbits(32)
            recurra.set_num_threads(draw.choice([1, 1, 1, 2, 3]))
            guard.poison = 0xFF
            got = task(net, call, own, choice)
            if spec.dtype == "float64" or spec.cell in SMOOTH:
                for one, other in zip(got, task(twin, call, own, plain), strict=True):
                    nets.assert_close(one.astype(float), other.astype(float), tolerance)
                counts["against the reference"] += 1
            else:
                guard.poison = 0
                for one, other in zip(got, task(net, call, own, choice), strict=True):
                    np.testing.assert_array_equal(one.astype(float), other.astype(float))
            counts.update(["cases", task.__name__])
    counts.update({"specs": 1, "native calls": guard.calls})
