import pytest
from fake_cuda import use_fake_cuda


@pytest.fixture(params=["fake", pytest.param("real", marks=pytest.mark.cuda)])
def gpu(request):
    """Run a test on the fake device, and on a real GPU if there is one."""
    if request.param == "real":
        yield
        return
    with use_fake_cuda():
        yield


@pytest.fixture
def fake_cuda():
    with use_fake_cuda() as device:
        yield device
