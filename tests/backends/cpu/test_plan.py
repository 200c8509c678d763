"""Planning is pure, so any machine's decisions can be checked here."""

import itertools

import numpy as np
import pytest

from recurra.backends.cpu import hardware, plan
from recurra.backends.cpu.abi import Split
from recurra.base.system.cgroups import cpu_quota

MACHINE = hardware.Hardware(hardware.ISAS["avx512"], hardware.ISAS["avx512"].target(), 1 << 20)


def lstm(hidden, directions=1, independent=True):
    weights = 8 * hidden * hidden
    sizes = weights, weights // 2, 4 * weights, hidden >= 128, 2 * weights
    return plan.Problem(directions, directions, independent, *sizes)


@pytest.mark.parametrize(
    ("problem", "steps", "batch", "expected"),
    [
        (lstm(20), 1, 1, (1, Split.ROWS, 1)),
        (lstm(64), 1000, 1, (1, Split.ROWS, 1)),
        (lstm(64), 100, 64, (4, Split.ROWS, 4)),
        (lstm(64, 2), 100, 1, (2, Split.PASSES, 1)),
        (lstm(64, 2), 100, 64, (4, Split.PASSES, 2)),
        (lstm(64, 2, independent=False), 100, 64, (4, Split.ROWS, 4)),
        (lstm(128), 100, 4, (4, Split.ROWS, 4)),
        (lstm(256), 100, 4, (4, Split.UNITS, 1)),
        (lstm(256), 100, 8, (4, Split.ROWS, 4)),
        (lstm(512), 100, 1, (4, Split.UNITS, 1)),
        (lstm(512), 100, 256, (4, Split.ROWS, 4)),
    ],
)
def test_the_split_suits_the_problem(problem, steps, batch, expected):
    assert plan.plan(problem, MACHINE, steps, batch, threads=4)[:3] == expected


def test_plans_stay_within_the_threads_rows_and_slices_given():
    sizes = itertools.product([8, 200, 4096], [1, 2], [0, 1, 500], [1, 3, 999], [1, 3, 256])
    for hidden, directions, steps, batch, threads in sizes:
        forward = plan.plan(lstm(hidden, directions), MACHINE, steps, batch, threads)
        assert 1 <= forward.threads <= threads
        assert 1 <= forward.slices <= min(batch, threads)
        backward = plan.plan(
            lstm(hidden, directions, False), MACHINE, steps, batch, 2, forward.slices
        )
        assert backward.slices == forward.slices


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, float("inf")),
        ({"cpu.max": "max 100000\n"}, float("inf")),
        ({"cpu.max": "150000 100000\n"}, 1.5),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, float("inf")),
        ({"cpu/cpu.cfs_quota_us": "200000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 2),
    ],
)
def test_container_quota(tmp_path, files, cores):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert cpu_quota(tmp_path) == cores


def long_call(steps, batch, lengths=None):
    problem = plan.Problem(1, 1, True, 100_000, 50_000, 400_000, False, 200_000)
    isa = hardware.ISAS["avx2"]
    chosen = plan.plan(problem, hardware.Hardware(isa, isa.target()), steps, batch, 1)
    return list(plan.pieces(problem, chosen, steps, batch, lengths))


@pytest.mark.parametrize("seed", range(20))
def test_pieces_cover_the_steps_and_each_is_short_in_both_directions(seed):
    random = np.random.default_rng(seed)
    steps, batch = (int(2 ** random.uniform(0, 17)) for _ in range(2))
    lengths = (steps * random.random(batch) ** (2 * seed)).astype(np.int64)
    live = batch - np.searchsorted(np.sort(lengths), np.arange(steps), "right")
    pieces = long_call(steps, batch, lengths)
    assert [p.start for p in pieces] + [steps] == [0] + [p.stop for p in pieces]
    for start, stop, turns in pieces:
        rows = max(live[start:stop].sum(), live[::-1][start:stop].sum())
        assert rows * 100_000 <= turns * plan._WORK_PER_RETURN


def test_one_long_row_among_many_short_ones_takes_few_pieces():
    lengths = np.array([10_000] + [4] * 9_999)
    assert len(long_call(10_000, 10_000, lengths)) < 30 < len(long_call(10_000, 10_000))
