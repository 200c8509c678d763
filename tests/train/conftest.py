import pytest

import recurra
from gradients import BACKENDS


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture
def set_threads():
    before = recurra.get_num_threads()
    yield recurra.set_num_threads
    recurra.set_num_threads(before)
