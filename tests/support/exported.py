"""Runs exported nets from C, natively or in an emulator, and compares them with the oracle."""

import dataclasses

import numpy as np

import nets
import oracles
import recurra
from random_cells import random_cell_problem
from recurra.export import c_library, library
from toolchains import SOURCES, TOOLCHAINS, build, execute


def run(net, folder, x, state=None, inputs=None, *, target=None, cpu=None):
    """`(y, state)` of the exported `net` in the folder, shaped as the net's for a batch of one row.

    Step calls, if there are any, must give the same bits as the sequence call. An input with no
    axis of steps is fixed.
    """
    spec, arrays, steps = net.spec, [x, *(inputs or {}).values()], len(x)
    kept, numbered = min(spec.output_len or steps, steps), list(enumerate(arrays))
    macros = {
        "NUMBER": {"float32": "float", "float64": "double"}[spec.dtype],
        "FRESH": int(state is None),
        "STEPS": steps,
        "KEPT": kept,
        "INPUTS": ", ".join(f"*a{k} = (NUMBER *)given({a.nbytes})" for k, a in numbered),
        "ARGUMENTS(t)": ", ".join(f"a{k} + t * {a.shape[-1] * (a.ndim == 3)}" for k, a in numbered),
    }
    data = b"".join(array.tobytes() for array in (*(state or ()), *arrays))
    passes = spec.num_layers * spec.directions
    results = 2 * (passes * sum(spec.state_sizes) + (kept + 1) * spec.output_size)
    macros["ROOM"] = len(data) + 8 * results + 4096
    flags = ["-std=c99", "-I.", *(f"-D{name}={text}" for name, text in macros.items())]
    code, *_ = library.paths(folder, "net", target)
    sources = SOURCES / "harness.c", *TOOLCHAINS[target].system, code
    (folder / "input").write_bytes(data)
    execute(build(folder, *sources, target=target, flags=flags), target, cpu)
    output = np.fromfile(folder / "output", spec.dtype)
    whole, *stepped = output.reshape(1 + (spec.direction == "forward"), -1)
    for other in stepped:
        np.testing.assert_array_equal(other, whole)
    shapes = [(kept, 1, spec.output_size), *((passes, 1, width) for width in spec.state_sizes)]
    parts = np.split(whole, np.cumsum([np.prod(shape) for shape in shapes])[:-1])
    y, *final = (part.reshape(shape) for part, shape in zip(parts, shapes, strict=True))
    return y, tuple(final)


class _Quantizing:
    """A matrix that rounds its operand to 8 bits."""

    def __init__(self, matrix):
        self.matrix = matrix

    def __matmul__(self, vector):
        scale = np.abs(vector).max() / 127
        return self.matrix @ (np.rint(vector / scale) * scale)


def check(net, folder, *, target=None, isa=None, cpu=None):
    """Exports the net, and compares two whole blocks and three more steps with the oracle's.

    With int8, a rounding that falls the other way changes all later steps. So the sequence is held
    to the error of quantizing, and one step of the one layer to an oracle that quantizes as well.
    """
    c_library(net, folder, target=target, isa=isa)
    spec, x, state = net.spec, nets.random_input(net, 19, 1), nets.random_state(net, 1)
    result, rounds = run(net, folder, x, state, target=target, cpu=cpu), spec.weight_dtype == "int8"
    nets.assert_close(result, oracles.run(spec, net.weights, x, state), 4 / 127 if rounds else None)
    if rounds:

        def step(cell, w, *values):
            quantizing = w | {"weight_hh": _Quantizing(w["weight_hh"])}
            return oracles.STEPS[type(cell).__name__](cell, quantizing, *values)

        expected = oracles.run(spec, net.weights, x[:1], state, step=step)
        got = run(net, folder, x[:1], state, target=target, cpu=cpu)
        nets.assert_close(got, expected, 2 * spec.input_size**0.5 / 32767)  # x has 16 bits
    return x, state, result


def check_random_cell(seed, folder, *, target, isa=None, cpu=None):
    problem = random_cell_problem(seed, sizes=(1, 3, 8, 17), dtype=("float32", "float64")[seed % 2])
    spec = dataclasses.replace(problem.spec, layout="time_major")
    net = recurra.Net(spec, problem.weights, backend="reference")
    c_library(net, folder, target=target, isa=isa)
    x, random = nets.random_input(net, 10, 1), np.random.default_rng(seed)
    widths = spec.cell.inputs.items()
    inputs = {name: random.random((10, 1, width)).astype(spec.dtype) for name, width in widths}
    got = run(net, folder, x, None, inputs, target=target, cpu=cpu)
    nets.assert_close(got, net(x, inputs=inputs))
