import pytest


@pytest.fixture(params=["nnx", "linen"])
def api(request):
    return request.param
