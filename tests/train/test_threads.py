"""Gradients on several threads: right, and the same bits at every run."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from gradients import assert_all_close, assert_matches_finite_differences, random_problem
from platforms import needs_posix
from recurra import Spec, cells

SPEC = Spec(cells.GRU(), 96, 96, 2, dropout=0.2, dtype="float64")
# Many rows, few rows and one row are each shared out among threads in their own way.
PROBLEMS = [
    random_problem(SPEC, 30, 29, lengths=[(7 * row) % 31 for row in range(29)], resets=True),
    random_problem(SPEC, 100, 3),
    random_problem(SPEC, 200, 1),
]


@pytest.mark.parametrize("recompute", [None, 16])
@pytest.mark.parametrize("problem", PROBLEMS, ids=["29 rows", "3 rows", "1 row"])
def test_threads_give_right_and_repeatable_gradients(problem, recompute, set_threads):
    expected = problem.gradients("reference")
    for count in (1, 2, 3):
        set_threads(count)
        first = problem.gradients("cpu", recompute=recompute)
        assert_all_close(first, expected)
        for _ in range(3):
            assert_all_close(problem.gradients("cpu", recompute=recompute), first, tolerance=0)


def test_finite_differences_on_two_threads(set_threads):
    set_threads(2)
    assert_matches_finite_differences(random_problem(SPEC, 4, 16), "cpu")


@pytest.mark.parametrize("counts", [(3, 1, 2), (1, 3, 1)])
def test_the_thread_count_may_change_between_the_steps(counts, set_threads):
    problem = PROBLEMS[0]
    set_threads(counts[0])
    tape = problem.forward("cpu")[2]
    set_threads(counts[1])
    dx = tape.backward_data(problem.dy, problem.dstate).x
    set_threads(counts[2])
    found, expected = tape.backward_weights() | {"x": dx}, problem.gradients("reference")
    assert_all_close(found, {name: expected[name] for name in found})


def test_four_threads_train_at_once():
    expected = [problem.gradients("cpu") for problem in PROBLEMS]
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda problem: problem.gradients("cpu"), PROBLEMS * 4)
    for found, alone in zip(results, expected * 4, strict=True):
        assert_all_close(found, alone)


@needs_posix
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_finishes_its_parents_tape(set_threads):
    set_threads(2)
    problem = PROBLEMS[0]
    expected, tape = problem.gradients("cpu"), problem.forward("cpu")[2]
    if not (child := os.fork()):
        status = 1
        try:
            assert_all_close(problem.backward(tape), expected, tolerance=0)
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
