import functools

import pytest
import torch

from recurra.backends.dispatch.scan import scan_program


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


@pytest.fixture
def float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture
def scan_on_numpy(monkeypatch):
    """`scan` translates as ever, but runs its graph on the reference, which compiles nothing."""
    on_numpy = functools.partial(scan_program, backend="reference")
    monkeypatch.setattr("recurra.torch.scanning.function.scan_program", on_numpy)
