"""Cells drawn from the whole language: values against plain NumPy, gradients against slopes."""

import pytest

import recurra
from gradients import assert_all_close, assert_matches_finite_differences
from plain_cells import plain_math, run_plainly
from random_cells import random_cell_problem
from recurra.graph.operations import Op
from recurra.stack.schedule import inference

QUICK_SEEDS = range(30)
AROUND_TILES = {"sizes": (7, 8, 9, 15, 16, 17, 24, 25, 33, 47), "batches": (1, 4, 5, 6, 7, 13, 25)}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("backend", "seed"),
    [
        *(("reference", seed) for seed in QUICK_SEEDS),
        *(("cpu", seed) for seed in range(4)),
        *(slow("reference", seed) for seed in range(30, 50)),
        *(slow("cpu", seed) for seed in range(4, 14)),
    ],
)
def test_values_and_gradients(backend, seed):
    problem, recompute = random_cell_problem(seed), [None, 2][seed % 2]
    y, state, _ = problem.forward(backend, recompute=recompute)
    plain_y, plain_state = run_plainly(problem.spec.cell.plain_step, problem)
    assert_all_close(dict(enumerate((y, *state))), dict(enumerate((plain_y, *plain_state))))
    assert_matches_finite_differences(problem, backend, recompute=recompute)


@pytest.mark.parametrize("seed", [100, 101, *map(slow, range(102, 110))])
def test_float32_at_sizes_around_vectors_and_tiles(seed):
    problem = random_cell_problem(seed, dtype="float32", **AROUND_TILES)
    assert_all_close(problem.gradients("cpu"), problem.gradients("reference"), tolerance=1e-4)


def test_the_drawn_cells_cover_the_language():
    schedules = [inference(random_cell_problem(seed).spec) for seed in QUICK_SEEDS]
    drawn = {node.op for s in schedules for one in s.passes for node in one.step.nodes}
    assert drawn >= {op for op in Op if op.is_elementwise} | {Op.PRODUCT, Op.SUM, Op.BROADCAST}
    assert set(vars(plain_math)) == set(recurra.math.__all__) - {"Value"}
