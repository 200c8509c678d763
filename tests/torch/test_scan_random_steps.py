"""Random step functions against the Python loop, in float64."""

import pytest
import torch

from random_torch_steps import RandomStep
from scan_oracle import check

pytestmark = pytest.mark.usefixtures("float64")


def check_seed(seed):
    torch.manual_seed(seed)
    step = RandomStep(seed, batch=1 + seed % 4, mixes_rows=seed % 3 == 0)
    check(step, step.init, step.xs, step.weights.values(), reverse=seed % 5 == 0, tolerance=1e-8)


@pytest.mark.parametrize("seed", range(8))
def test_the_graph(seed, scan_on_numpy):
    check_seed(seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8, 300))
def test_more_graphs(seed, scan_on_numpy):
    check_seed(seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(40))
def test_the_machine_code(seed):
    check_seed(seed)
