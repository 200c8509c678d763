"""Steps with axes as machine code, against PyTorch's loop in float64, and against guard pages."""

import functools
import math
import random

import numpy as np
import pytest

from guards import Guard
from levels import LEVELS
from random_steps import check
from recurra.backends.cpu.scan import launch
from recurra.backends.cpu.scan.program import CpuScan
from recurra.backends.reference.scan import ReferenceScan
from recurra.backends.scan_interface import GuardFailed, Sweep
from recurra.base.threads import Threads
from recurra.graph.axes.einsum import Subscripts
from recurra.graph.axes.functions import contract, matmul, take
from recurra.graph.axes.recurrence import Named, Recurrence, Update, leaf
from recurra.graph.axes.shaped import Shaped
from recurra.graph.operations import Op

SIZES = 200, 700, 12, 9000  # the most elements of a value: the third puts rows in a vector's lanes


@pytest.mark.parametrize(
    "seed", [*range(11), 95, 228, *(pytest.param(s, marks=pytest.mark.slow) for s in range(11, 80))]
)
def test_a_random_step_and_its_derivative(seed, monkeypatch):
    monkeypatch.setattr(launch, "_THREAD_CYCLES", 1)
    level = ("avx2", "avx512", "sse2", "neon", "avx2")[seed % 5]
    program = functools.partial(CpuScan, one_step=seed % 7 == 6, hardware=LEVELS[level])
    dtype = "float64" if seed % 3 == 0 else "float32"
    with Guard(random.Random(seed)).active():
        check(program, seed, dtype, SIZES[seed % 4], threads=Threads(1 + seed % 3))


def value(op, name, *shape):
    return Shaped(leaf(op, name, shape), shape)


def delta_rule(heads, size):
    """With a normaliser and an output that lack the state's columns, so that tiles repeat them."""
    state, norm = value(Op.STATE, "s", heads, size, size), value(Op.STATE, "n", heads, size)
    k, v = (value(Op.INPUT, name, heads, size) for name in "kv")
    change = v.apply("sub", contract(k, state, Subscripts("hk", "hkv", "hv")))
    new = state.apply("mul", 0.9).apply("add", contract(k, change, Subscripts("hk", "hv", "hkv")))
    total = norm.apply("mul", value(Op.VECTOR, "decay", size)).apply("add", k)
    scale = contract(total, k, Subscripts("hk", "hk", "h")).apply("tanh")
    y = contract(
        contract(k, new, Subscripts("hk", "hkv", "hv")), scale, Subscripts("hv", "h", "hv")
    )
    updates = Update(state.node, new.node), Update(norm.node, total.node)
    return Recurrence(updates, (Named("y", y.node), Named("scale", scale.node)))


def arrays_for(recurrence, steps, rows, dtype="float64"):
    rng, leading = np.random.default_rng(0), {Op.INPUT: (steps, rows), Op.VECTOR: ()}
    return {
        name: 0.08 * rng.standard_normal((*leading.get(node.op, (rows,)), node.width), dtype)
        for name, node in recurrence.leaves.items()
    }


def trained(program, sweep, arrays, threads=(1, 1)):
    results, tape = program.forward(sweep, arrays, Threads(threads[0]))
    gradients = {name: np.cos(3 * result) for name, result in results.items()}
    return results, program.backward(sweep, arrays, tape, gradients, Threads(threads[1]))


@pytest.mark.parametrize("lengths", [None, [37, 0, 20]])
def test_tiles_and_threads_give_the_whole_steps_results(lengths, monkeypatch):
    step = delta_rule(2, 96)
    program = CpuScan(step, "float64", frozenset(step.leaves))
    assert len(program.plan.tiling.counts) == 2 and program.plan.copies("n") > 1
    sweep = Sweep(40, 3, lengths and np.array(lengths), reverse=bool(lengths))
    arrays = arrays_for(step, 40, 3)
    expected = trained(ReferenceScan(step, "float64", frozenset(step.leaves)), sweep, arrays)
    alone = trained(program, sweep, arrays)
    monkeypatch.setattr(launch, "_PIECE_CYCLES", 1)  # as in a long call
    with Guard(random.Random(0)).active():
        together = trained(program, sweep, arrays, threads=(3, 5))
    for name, result in alone[0].items():
        np.testing.assert_array_equal(together[0][name], result)
    for got in alone, together:
        for own, right in zip(got, expected, strict=True):
            for name in right:
                np.testing.assert_allclose(own[name], right[name], 1e-9, 1e-11, err_msg=name)


def test_training_keeps_a_sixteenth_of_large_states():
    step = delta_rule(8, 128)
    shapes = CpuScan(step, "float32", frozenset(step.leaves)).tape_shapes(Sweep(4096, 1))
    assert 4 * sum(map(math.prod, shapes)) < 200 << 20  # every state would be 2 GiB


@pytest.mark.parametrize("index", [-1, 5, 0.5, math.nan, math.inf, 2.0**40])
@pytest.mark.parametrize("width", [1, 40])
def test_an_index_outside_its_table_is_reported_and_never_followed(index, width):
    state = value(Op.STATE, "s", width)
    new = state.apply("add", take(value(Op.VECTOR, "table", 5, width), value(Op.INPUT, "i")))
    step = Recurrence((Update(state.node, new.node),), ())
    program, arrays = CpuScan(step, "float32"), arrays_for(step, 3, 2, "float32")
    arrays["i"][:] = [[4], [0]]
    arrays["i"][2, 1] = index
    with Guard(random.Random(0)).active():
        results, _ = program.forward(Sweep(3, 2, np.array([3, 2])), arrays)  # it lies in padding
        with pytest.raises(GuardFailed):
            program.forward(Sweep(3, 2), arrays)
    table = arrays["table"].reshape(5, width)
    np.testing.assert_allclose(results["s"], arrays["s"] + [3 * table[4], 2 * table[0]], 1e-5)


@pytest.mark.parametrize("level", ["avx2", "avx512"])
@pytest.mark.parametrize(("inputs", "hidden"), [(70, 113), (3, 16)])
def test_products_of_every_height(level, inputs, hidden):
    h, x = value(Op.STATE, "h", hidden), value(Op.INPUT, "x", inputs)
    weights = value(Op.VECTOR, "w", hidden, inputs + hidden).permute([1, 0])
    early = matmul(x, weights.slice(0, range(inputs)))
    new = early.apply("add", matmul(h, weights.slice(0, range(inputs, inputs + hidden))))
    new = new.apply("tanh")
    y = matmul(new, value(Op.VECTOR, "head", hidden, 9))
    step = Recurrence((Update(h.node, new.node),), (Named("y", y.node),))
    program = CpuScan(step, "float64", frozenset(step.leaves), hardware=LEVELS[level])
    sweep, arrays = Sweep(19, 19, np.arange(19, 0, -1)), arrays_for(step, 19, 19)
    expected = trained(ReferenceScan(step, "float64", frozenset(step.leaves)), sweep, arrays)
    with Guard(random.Random(0)).active():
        got = trained(program, sweep, arrays, threads=(1, 2))
    for own, right in zip(got, expected, strict=True):
        for name in right:
            np.testing.assert_allclose(own[name], right[name], 1e-9, 1e-11, err_msg=name)
