"""Steps with axes, on the reference back end, against PyTorch's loop and its autograd."""

import pytest

from random_steps import check
from recurra.backends.reference.scan import ReferenceScan


@pytest.mark.parametrize("seed", range(40))
def test_a_random_step_and_its_derivative(seed):
    check(ReferenceScan, seed, most=200)
