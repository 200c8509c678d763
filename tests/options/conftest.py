import pytest


@pytest.fixture(params=["reference", "cpu"])
def backend(request):
    return request.param
