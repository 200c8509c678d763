import pytest
import torch


@pytest.fixture(autouse=True)
def seeded_on_one_thread():
    before = torch.get_num_threads()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def two_threads(seeded_on_one_thread):
    torch.set_num_threads(2)


@pytest.fixture
def unreported():
    """A fallback is reported once for each kind of layer, so forget the earlier tests' reports."""
    from recurra.torch import cells
    from recurra.torch.execution import choice, stack

    stack.stack_of.cache_clear()
    cells._ask.cache_clear()
    choice._log_once.cache_clear()
