"""Planning is pure, so any machine's decisions can be checked here."""

import itertools

import pytest

from recurra.backends.cpu import hardware, plan
from recurra.backends.cpu.abi import Split
from recurra.base.quotas import cpu_quota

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
