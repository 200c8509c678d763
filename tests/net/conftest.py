import pytest

import nets
import recurra


@pytest.fixture(params=nets.SHIPPED)
def cell(request):
    return nets.SHIPPED[request.param]


@pytest.fixture
def set_threads():
    before = recurra.get_num_threads()
    yield recurra.set_num_threads
    recurra.set_num_threads(before)
